"""The model and training settings that suit a corpus and a budget."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch

from recurra.errors import InputError
from recurra.nn import GRU, LSTM, LanguageModel, xLSTM
from recurra.nn.xlstm import SIZES
from recurra.training import Settings, pick_device
from recurra.training.hardware import world_size

ARCHITECTURES = ("xlstm", "xlstm-large", "lstm", "gru")
SHAPES = [(64, 2), (96, 3), (128, 4), (192, 4), (256, 4), (256, 8), (384, 8), (512, 12), (768, 24)]  # Width, blocks.
TOKENS_PER_WEIGHT = 6  # The least training that makes a size better than the one below it.
WEIGHTS_PER_CORPUS_TOKEN = 3  # A larger model than this only memorises.
# Rough rates of useful arithmetic, in FLOP/s. Being out by a factor of two moves the choice by at most one size.
AVX512_CORE_RATE, OTHER_CORE_RATE, GPU_RATE = 1.3e11, 6e10, 1e13


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A language model's shape, and how text is fed to it. What is left as None follows from corpus and budget.

    Attributes:
        architecture: "xlstm" (the paper's blocks), "xlstm-large" (those of the 7B model), "lstm" or "gru".
        size: One of the paper's sizes, such as "125M", in place of `dim` and `blocks`.
        dim: The model's width.
        blocks: How many blocks or layers it has.
        ratio: mLSTM to sLSTM blocks, such as "7:1".
        dropout: The dropout rate.
        context: Tokens that the gradient spans. The state is carried further.
        batch_size: Rows in one step, over all processes and accumulated batches together.
        validation_tokens: How much of the held-out text each validation reads, at most.
    """

    architecture: str = "xlstm"
    size: Any = None
    dim: Any = None
    blocks: Any = None
    ratio: str = "1:0"
    dropout: Any = None
    context: Any = None
    batch_size: Any = None
    validation_tokens: Any = None

    def __post_init__(self) -> None:
        for name, choices in {"architecture": ARCHITECTURES, "size": SIZES}.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        for name in ("dim", "blocks", "context", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be at least 1, got {value}")
        if not 0 <= (self.dropout or 0) < 1:
            raise InputError(f"dropout must be at least 0 and below 1, got {self.dropout}")
        if self.size and (self.dim or self.blocks):
            raise InputError("give either size, or dim and blocks")
        if not self.architecture.startswith("xlstm") and (self.size or self.ratio != "1:0"):
            raise InputError(f"size and ratio describe an xLSTM, not the architecture {self.architecture}")

    def build(self, vocab_size: int) -> LanguageModel:
        """A new model. The recipe must be one that `plan` completed."""
        backbone: Any
        try:
            if self.architecture.startswith("xlstm"):
                options = {
                    "variant": "large" if self.architecture == "xlstm-large" else "paper",
                    "dropout": self.dropout,
                }
                if self.size:
                    backbone = xLSTM.from_size(self.size, self.ratio, **options)
                else:
                    backbone = xLSTM.from_ratio(self.dim, self.blocks, self.ratio, **options)
            else:
                layer = LSTM if self.architecture == "lstm" else GRU
                between = self.dropout if self.blocks > 1 else 0.0
                backbone = layer(self.dim, self.dim, self.blocks, batch_first=True, dropout=between)
        except ValueError as error:
            raise InputError(str(error)) from error
        return LanguageModel(vocab_size, backbone, tie_weights=self.ties_weights(vocab_size), dropout=self.dropout)

    def ties_weights(self, vocab_size: int) -> bool:
        """Share the embedding with the head where it would be much of the model. The paper's sizes do not."""
        return vocab_size > 256 and not self.size


RECIPE_OPTIONS = [field.name for field in fields(Recipe)]
MODEL_OPTIONS = [name for name in RECIPE_OPTIONS if name not in ("context", "batch_size", "validation_tokens")]


def split_options(options: dict[str, Any]) -> tuple[Recipe, Settings]:
    """Check a mix of `Recipe` and `Settings` fields, and sort it into the two."""
    settings = {name: value for name, value in options.items() if name not in RECIPE_OPTIONS}
    budget: dict[str, Any] = {} if "steps" in settings else {"minutes": 1.0}
    return Recipe(**{name: options[name] for name in RECIPE_OPTIONS if name in options}), Settings(**budget | settings)


def plan(options: dict[str, Any], corpus_tokens: int, vocab_size: int, model: LanguageModel | None) -> dict[str, Any]:
    """`options` with a default for all that they leave open. Under a step budget, hardware has no say in it."""
    if not options.keys() & {"steps", "minutes"}:
        options = {"minutes": min(max(round(corpus_tokens / 500_000), 1), 10), **options}
    recipe, settings = split_options(options)
    shares = world_size() * settings.accumulate
    if recipe.batch_size and recipe.batch_size % shares:
        raise InputError(f"batch_size must be a multiple of processes × accumulate = {shares}, got {recipe.batch_size}")
    if recipe.context and recipe.context >= corpus_tokens:
        raise InputError(f"a context of {recipe.context:,} needs more than the text's {corpus_tokens:,} tokens")

    def tokens_for(weights: int) -> float:
        if settings.minutes:
            return settings.minutes * 60 * _rate(settings) / (6 * weights)
        return (settings.steps or 0) * math.prod(_batch(recipe, settings.steps or 0, corpus_tokens))

    def weights_of(shape: tuple[int, int]) -> int:
        return 6 * shape[0] ** 2 * shape[1] + vocab_size * shape[0]

    chosen: dict[str, Any] = {}
    if model:
        weights = sum(parameter.numel() for parameter in model.parameters())
    elif recipe.size:
        weights = weights_of(SIZES[recipe.size])
    else:
        affordable = [
            shape
            for shape in SHAPES
            if tokens_for(weights_of(shape)) >= TOKENS_PER_WEIGHT * weights_of(shape)
            and weights_of(shape) <= WEIGHTS_PER_CORPUS_TOKEN * corpus_tokens
        ]
        dim, blocks = (affordable or SHAPES[:1])[-1]
        weights = weights_of((recipe.dim or dim, recipe.blocks or blocks))
        chosen = (
            {"dim": dim, "blocks": blocks} if recipe.architecture.startswith("xlstm") else {"dim": 2 * dim, "blocks": 2}
        )
    tokens = tokens_for(weights)
    epochs = tokens / corpus_tokens
    rows, context = _batch(recipe, settings.steps or math.sqrt(tokens * 2), corpus_tokens)
    if not model:
        chosen["dropout"] = round(min(max(0.05 * math.log2(max(epochs, 1) / 4), 0.0), 0.3), 2)
    return (
        chosen
        | {
            "context": context,
            "batch_size": shares * math.ceil(rows / shares),
            "optimizer": "adamw" if model else "muon",
            "learning_rate": float(f"{(1e-3 if model else 8e-3) * min(1, (5e5 / weights) ** 0.3):.2g}"),
            "weight_decay": 0.1,
            "validations": min(max(round(epochs), 5), 20),
            "max_loss": 3 * math.log(vocab_size),
            "validation_tokens": max(round(tokens / 50), 2**14),
        }
        | options
    )


def _rate(settings: Settings) -> float:
    if pick_device(settings.device).type != "cpu":
        return GPU_RATE * world_size()
    core = AVX512_CORE_RATE if torch.backends.cpu.get_cpu_capability() == "AVX512" else OTHER_CORE_RATE
    return core * 2 * (torch.get_num_threads() / 2) ** 0.7 * world_size()  # Small models gain less from each new core.


def _batch(recipe: Recipe, steps: float, corpus_tokens: int) -> tuple[int, int]:
    """Rows and context. A step holds about half as many tokens as there are steps."""
    tokens = min(2 ** round(math.log2(min(max(steps / 2, 1024), 2**19))), corpus_tokens // 4)
    context = recipe.context or min(max(tokens // 16, 64), 2048, tokens)
    return recipe.batch_size or max(tokens // context, 1), context
