"""Language modelling: train on text files, generate, and score."""

from recurra.language.context import Context
from recurra.language.generation import generate, stream
from recurra.language.models import model_from_saved, save_model, tokenizer_of
from recurra.language.recipe import Recipe
from recurra.language.scoring import Score, evaluate, log_likelihoods
from recurra.language.tokenizer import ByteTokenizer, SubwordTokenizer, Tokenizer, load_tokenizer, tokenizer_from_files
from recurra.language.trainer import train

__all__ = [
    "ByteTokenizer",
    "Context",
    "Recipe",
    "Score",
    "SubwordTokenizer",
    "Tokenizer",
    "evaluate",
    "generate",
    "load_tokenizer",
    "log_likelihoods",
    "model_from_saved",
    "save_model",
    "stream",
    "tokenizer_from_files",
    "tokenizer_of",
    "train",
]
