"""Training a language model on text files."""

import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from recurra import storage
from recurra.errors import InputError
from recurra.language import recipe as recipes
from recurra.language.batches import Batches
from recurra.language.corpus import open_corpus, training_text, write_corpus
from recurra.language.documents import Document, Paths, find_documents
from recurra.language.models import model_from_saved, save_model, tokenizer_of
from recurra.language.scoring import mean_loss, validation_rows
from recurra.language.tokenizer import Tokenizer, load_tokenizer, train_bpe
from recurra.language.workspace import Workspace
from recurra.nn import LanguageModel
from recurra.training import Checkpoints, fit, hardware
from recurra.training.checkpoint import FREE_ON_RESUME

MIN_CHARACTERS = 500
BPE_SIZE = 4096


def train(
    paths: Paths,
    out: storage.PathLike | None = None,
    *,
    model: LanguageModel | None = None,
    tokenizer: Tokenizer | storage.PathLike | None = None,
    held_out: float = 0.1,
    resume: bool = False,
    checkpoint_seconds: float | None = None,
    progress: bool = False,
    **options: Any,
) -> LanguageModel:
    """Train on text files and folders, and return the model with its best weights and its tokenizer.

    Args:
        out: A folder for the model, its metrics.jsonl and checkpoints. Without it nothing is kept on disk.
        model: Train this model, in place, instead of a new one.
        tokenizer: "bytes" (the default), "bpe" or "bpe:SIZE" to learn one, or what `load_tokenizer` opens.
        held_out: The share at the end of each file that is kept for validation.
        resume: Continue the run in `out` if there is one. `options` that are left out keep the values they had.
        checkpoint_seconds: Time between checkpoints: by default a minute for every 50M weights, and at least one.
        options: Fields of `Recipe` and of `recurra.training.Settings`, such as `minutes` or `steps`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    _, settings = recipes.split_options(options)
    if not 0 <= held_out < 1:
        raise InputError(f"held_out must be a share of the text, at least 0 and below 1, got {held_out}")
    if resume and out is None:
        raise InputError("resume needs the folder that the run was writing to")
    if model and (fixed := [name for name in recipes.MODEL_OPTIONS if name in options]):
        raise InputError(f"{fixed[0]} cannot be chosen for a model that exists already")
    if model and model.tokenizer and tokenizer is not None:
        raise InputError("the model has its tokenizer already, and another would make nonsense of its ids")

    def say(message: str) -> None:
        if progress and hardware.rank() == 0:
            print(message, file=sys.stderr, flush=True)

    with ExitStack() as stack:
        stack.enter_context(hardware.process_group(hardware.pick_device(settings.device)))
        if out is None and hardware.world_size() > 1:
            raise InputError("under torchrun, training needs an out folder that all processes can reach")
        space = Workspace(out if out is not None else stack.enter_context(tempfile.TemporaryDirectory()))
        space.check(resume)
        documents = find_documents(paths, skip=space.folder)
        finished, resumable = space.finished, space.resumable
        stack.enter_context(space.claimed())
        if finished:
            say(f"The run in {space.folder} has finished already.")
            return model_from_saved(storage.read(space.folder, "LanguageModel"))
        source: dict[str, Any] = {"text": _checksum(documents), "held_out": held_out, "model": model is not None}
        if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
            source["tokenizer"] = str(tokenizer)
        if not resumable and hardware.rank() == 0:
            _prepare(space, documents, source, options, model, tokenizer)
        hardware.wait_patiently()  # A large corpus takes hours to tokenise.
        plan, chosen = space.read_plan()
        _check_unchanged(plan, source, options)
        model = _initial_model(model, chosen, plan["options"])
        if checkpoint_seconds is None:
            checkpoint_seconds = 60 * max(1, recipes.count_weights(model) / 5e7)
        checkpoints = Checkpoints(space.scratch, checkpoint_seconds, partial(save_model, model, space.folder))
        free = {name: options[name] for name in FREE_ON_RESUME if name in options}
        _fit(model, space, plan["options"] | free, checkpoints if out is not None else None, progress, say)
        if out is not None:
            say(f"Saved in {space.folder}.")
        return model


def _prepare(
    space: Workspace,
    documents: list[Document],
    source: dict[str, Any],
    options: dict[str, Any],
    model: LanguageModel | None,
    tokenizer: Tokenizer | storage.PathLike | None,
) -> None:
    """Tokenise the corpus and settle every option, once for all processes and all later resumptions."""
    held_out = source["held_out"]
    if (characters := sum(document.boundary(held_out) for document in documents)) < MIN_CHARACTERS:
        name = documents[0].path if len(documents) == 1 else "the text"
        raise InputError(
            f"{name} is too short: {characters} characters to train on, and at least {MIN_CHARACTERS} needed"
        )
    if tokenizer is None:
        tokenizer = tokenizer_of(model) if model else "bytes"
    if isinstance(tokenizer, str) and tokenizer.partition(":")[0] == "bpe":
        size = tokenizer.partition(":")[2] or str(BPE_SIZE)
        if not size.isdecimal():
            raise InputError(f"a BPE's size is a whole number, as in bpe:{BPE_SIZE}, got {tokenizer!r}")
        tokenizer = train_bpe(training_text(documents, held_out), int(size))
    elif not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(tokenizer)
    write_corpus(space.scratch, documents, tokenizer, held_out)
    tokens = len(open_corpus(space.scratch, tokenizer).training)
    space.write_plan(
        {"source": source, "options": recipes.plan(options, tokens, tokenizer.vocab_size, model)}, tokenizer
    )


def _check_unchanged(plan: dict[str, Any], source: dict[str, Any], options: dict[str, Any]) -> None:
    causes = {"text": "other text", "held_out": "another held-out share", "model": "another starting model"}
    for name, value in source.items():
        if plan["source"].get(name, "bytes") != value:
            raise InputError(f"cannot resume: the run began with {causes.get(name, 'another tokenizer')}")
    recipe, settings = recipes.split_options(plan["options"])
    for name, value in options.items():
        before = (vars(recipe) | vars(settings))[name]
        if name not in FREE_ON_RESUME and before != (list(value) if isinstance(before, list) else value):
            raise InputError(f"cannot resume: the run began with {name}={before}, not {value}")


def _initial_model(model: LanguageModel | None, tokenizer: Tokenizer, options: dict[str, Any]) -> LanguageModel:
    if model is None:
        recipe, settings = recipes.split_options(options)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            model = recipe.build(tokenizer.vocab_size)
    model.tokenizer = tokenizer
    tokenizer_of(model)
    return model.float()  # Small updates vanish in 16-bit weights.


def _fit(
    model: LanguageModel,
    space: Workspace,
    options: dict[str, Any],
    checkpoints: Checkpoints | None,
    progress: bool,
    say: Callable[[str], None],
) -> None:
    recipe, settings = recipes.split_options(options)
    corpus = open_corpus(space.scratch, model.tokenizer)
    batches = Batches(
        model,
        corpus.training,
        batch_size=recipe.batch_size,
        context=recipe.context,
        accumulate=settings.accumulate,
        seed=settings.seed,
    )
    rows = validation_rows(corpus.held_out, recipe.validation_tokens) if len(corpus.held_out) > 1 else None
    budget = f"{settings.steps:,} steps" if settings.steps else f"{settings.minutes:g} min"
    say(f"Text: {len(corpus.training):,} tokens to train on, {len(corpus.held_out):,} held out.")
    say(f"Model: {type(model.backbone).__name__}, {recipes.count_weights(model):,} weights.")
    say(
        f"Training for {budget} on {hardware.pick_device(settings.device)}: {recipe.batch_size} rows of "
        f"{recipe.context} tokens a step, {settings.optimizer} at {settings.learning_rate:g}."
    )
    history = fit(
        model,
        batches,
        batches.loss,
        settings,
        validate=None if rows is None else partial(mean_loss, ids=rows),
        checkpoints=checkpoints,
        log=space.metrics,
        progress=progress,
        unit="tokens",
        units_per_step=recipe.batch_size * recipe.context,
    )
    if history.best_step == 0:
        say("No step beat the starting weights on the held-out text, so those were kept. Try a lower learning rate.")
    elif history.best_loss is not None:
        say(f"Kept step {history.best_step:,}, with a validation loss of {history.best_loss:.4f} nats a token.")


def _checksum(documents: list[Document]) -> int:
    return zlib.crc32(repr([(document.characters, document.checksum) for document in documents]).encode())
