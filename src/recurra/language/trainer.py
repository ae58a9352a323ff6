"""Training a language model on text files."""

import json
import logging
import tempfile
import traceback
import zlib
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from recurra import storage
from recurra.errors import InputError
from recurra.language import recipe as recipes
from recurra.language.batches import Batches
from recurra.language.corpus import check_corpus, corpus_checksums, open_corpus, training_text, write_corpus
from recurra.language.documents import Document, Paths, find_documents
from recurra.language.models import model_from_saved, note_trained, restore_extras, tokenizer_of
from recurra.language.plans import RunPlan, describe_source, note_run
from recurra.language.scoring import NEGLIGIBLE_LOSS, mean_loss, validation_rows
from recurra.language.tokenizer import (
    END_BYTE,
    ByteTokenizer,
    Tokenizer,
    files_to_save,
    load_tokenizer,
    share_lost,
    train_bpe,
)
from recurra.language.workspace import Workspace
from recurra.nn import LanguageModel
from recurra.nn.description import describe_module
from recurra.training import Checkpoints, fit, hardware
from recurra.training.checkpoint import FREE_ON_RESUME
from recurra.training.terminal import Messages

MIN_CHARACTERS = 500
HELD_OUT = 0.1
BPE_SIZE = 4096
SPELLING_SAMPLE = 10**6  # Characters on which a tokenizer is tried before training.
UNUSABLE_LOSS = 0.25  # A tokenizer that cannot spell this share of the text was made for other text.

logger = logging.getLogger(__name__)


def train(
    paths: Paths,
    out: storage.PathLike | None = None,
    *,
    model: LanguageModel | None = None,
    tokenizer: Tokenizer | storage.PathLike | None = None,
    held_out: float | None = None,
    encoding: str | None = None,
    resume: bool = False,
    checkpoint_seconds: float | None = None,
    progress: bool = False,
    **options: Any,
) -> LanguageModel:
    """Train on text files and folders, and return the model with its best weights and its tokenizer.

    Args:
        out: A folder for the model, its metrics.jsonl and checkpoints. Without it nothing is kept on disk.
        model: Train this model, in place, instead of a new one.
        tokenizer: "bytes" (the default), "bpe" or "bpe:SIZE" to learn one, what `load_tokenizer` opens, or an object.
        held_out: The share at the end of each file that is kept for validation: 0.1 by default.
        encoding: The files' encoding, if it is none of those that are detected.
        resume: Continue the run in `out` if there is one. Arguments that are left out keep the values they had.
        checkpoint_seconds: Time between checkpoints: by default a minute for every 50M weights, and at least one.
        options: Fields of `Recipe` and of `recurra.training.Settings`, such as `minutes` or `steps`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    recipes.split_options(options)
    options = {name: _plain(value) for name, value in options.items()}
    if held_out is not None and not 0 <= held_out < 1:
        raise InputError(f"held_out must be a share of the text, at least 0 and below 1, got {held_out}")
    if checkpoint_seconds is not None and not checkpoint_seconds >= 0:  # Now, before the plan remembers it.
        raise InputError(f"checkpoint_seconds must be at least 0, got {checkpoint_seconds}")
    if resume and out is None:
        raise InputError("resume needs the folder that the run was writing to")
    chosen = _choose_tokenizer(tokenizer, model)
    if model and (fixed := [name for name in recipes.MODEL_OPTIONS if name in options]):
        raise InputError(f"{fixed[0]} cannot be chosen for a model that exists already")
    if out is not None:
        _check_savable(model, chosen)

    with ExitStack() as stack:
        temporary = partial(tempfile.TemporaryDirectory, ignore_cleanup_errors=True)
        space = Workspace(out if out is not None else stack.enter_context(temporary()))
        remembered = space.read_plan()[0].options if resume and space.resumable else {}
        stack.enter_context(hardware.process_group(hardware.pick_device((remembered | options).get("device", "auto"))))
        if out is None and hardware.world_size() > 1:
            raise InputError("under torchrun, training needs an out folder that all processes can reach")
        stack.enter_context(space.claimed())
        earlier = space.earlier_run(resume)
        encoding = encoding or (earlier.plan.encoding if earlier else None)
        documents = find_documents(paths, encoding=encoding)
        text = zlib.crc32(repr([(document.characters, document.checksum) for document in documents]).encode())
        source = describe_source(space.folder, text, held_out, model, chosen)

        if earlier is None:
            plan = RunPlan({"held_out": HELD_OUT, "model": False, "tokenizer": "bytes"} | source, options)
        else:
            earlier.plan.check(space.folder, source, options)
            if earlier.result:
                _say(progress, f"The run in {space.folder} has finished already.")
                return _finished_model(earlier.result, model)
            free = {name: options[name] for name in FREE_ON_RESUME if name in options}
            plan = replace(earlier.plan, options=earlier.plan.options | free)
            model = model or _fine_tuned_model(space, plan)
        plan = replace(plan, encoding=encoding)
        if checkpoint_seconds is not None:
            plan = replace(plan, checkpoint_seconds=_plain(checkpoint_seconds))

        if hardware.rank() == 0:
            ready = _reopen(space, documents, plan) if earlier else _prepare(space, documents, plan, model, chosen)
            space.write_plan(*ready)
        hardware.wait_patiently()  # A large corpus takes hours to tokenise.
        plan, final_tokenizer = space.read_plan() if hardware.rank() else ready
        model = _initial_model(model, final_tokenizer, plan.options)
        note_trained(model, {doc.fingerprint: doc.boundary(plan.source["held_out"]) for doc in documents})
        note_run(model, space.folder, plan)
        try:
            _fit(model, space, plan, None if out is None else _checkpoints(model, space, plan), progress)
        except (InputError, KeyboardInterrupt) as stop:
            # Its frames would keep the corpus mapped, and Windows cannot delete a mapped file.
            traceback.clear_frames(stop.__traceback__)
            raise
        if out is not None:
            _say(progress, f"Saved in {space.folder}.")
        return model


def _plain(value: Any) -> Any:
    """An option as JSON takes it."""
    return str(value) if isinstance(value, torch.device) else json.loads(json.dumps(value, default=lambda x: x.item()))


def _choose_tokenizer(
    given: Tokenizer | storage.PathLike | None, model: LanguageModel | None
) -> Tokenizer | int | None:
    """The tokenizer that was asked for, or the size of a BPE that is yet to be learnt."""
    if given is None:
        return tokenizer_of(model) if model else None
    if model and model.tokenizer and given is not model.tokenizer:
        raise InputError("the model has its tokenizer already, and another would make nonsense of its ids")
    if isinstance(given, str) and given.partition(":")[0] == "bpe":
        size = given.partition(":")[2] or str(BPE_SIZE)
        if not size.isdecimal():
            raise InputError(f"a BPE's size is a whole number, as in bpe:{BPE_SIZE}, got {given!r}")
        return int(size)
    return given if isinstance(given, Tokenizer) else load_tokenizer(given)


def _check_savable(model: LanguageModel | None, tokenizer: Tokenizer | int | None) -> None:
    """Fail before training, and not at its first save."""
    if model:
        describe_module(model)
    if isinstance(tokenizer, Tokenizer):
        files_to_save(tokenizer)


def _prepare(
    space: Workspace,
    documents: list[Document],
    plan: RunPlan,
    model: LanguageModel | None,
    tokenizer: Tokenizer | int | None,
) -> tuple[RunPlan, Tokenizer]:
    """Tokenise the corpus and settle every option, once for all processes and all later resumptions."""
    held_out = plan.source["held_out"]
    if (characters := sum(document.boundary(held_out) for document in documents)) < MIN_CHARACTERS:
        name = documents[0].path if len(documents) == 1 else "the text"
        raise InputError(
            f"{name} is too short: {characters} characters to train on, and at least {MIN_CHARACTERS} needed"
        )
    if isinstance(tokenizer, int):
        tokenizer = train_bpe(training_text(documents, held_out), tokenizer)
    tokenizer = tokenizer or ByteTokenizer()
    if tokenizer.eos_id is None and any(document.has_records for document in documents):
        if type(tokenizer) is not ByteTokenizer:
            raise InputError("records need an end mark, and the tokenizer has none; load_tokenizer takes its eos_id")
        tokenizer = ByteTokenizer(eos_id=END_BYTE)
    lost = share_lost(tokenizer, training_text(documents, held_out, SPELLING_SAMPLE))
    if lost > UNUSABLE_LOSS:
        raise InputError(f"the tokenizer cannot spell {lost:.0%} of the text; bytes and bpe can spell any")
    if lost > NEGLIGIBLE_LOSS:
        logger.warning("The tokenizer cannot spell %.1f%% of the text, so the model will not learn that.", 100 * lost)
    write_corpus(space.scratch, documents, tokenizer, held_out)
    training = open_corpus(space.scratch, tokenizer).training
    options = recipes.plan(plan.options, len(training.ids), tokenizer.vocab_size, model, training.longest_prompted())
    return replace(plan, options=options, corpus=corpus_checksums(space.scratch)), tokenizer


def _reopen(space: Workspace, documents: list[Document], plan: RunPlan) -> tuple[RunPlan, Tokenizer]:
    """Make sure that an unfinished run's corpus is the one that it began with."""
    _, tokenizer = space.read_plan()
    if not all((space.scratch / name).exists() for name in plan.corpus):
        write_corpus(space.scratch, documents, tokenizer, plan.source["held_out"])
    check_corpus(space.scratch, plan.corpus)
    return plan, tokenizer


def _finished_model(saved: storage.Saved, model: LanguageModel | None) -> LanguageModel:
    if model is None:
        return model_from_saved(saved)
    model.float().load_state_dict(saved.tensors)
    restore_extras(model, saved)
    return model.eval()


def _fine_tuned_model(space: Workspace, plan: RunPlan) -> LanguageModel | None:
    """A model for the checkpoint's weights, if the run began with one that this call left out."""
    if not plan.source["model"]:
        return None
    if not (space.resumable and storage.holds_model(space.folder)):
        raise InputError(f"cannot resume: the run in {space.folder} has saved nothing yet; give its starting model")
    return model_from_saved(storage.read(space.folder, "LanguageModel"))


def _initial_model(model: LanguageModel | None, tokenizer: Tokenizer, options: dict[str, Any]) -> LanguageModel:
    if model is None:
        recipe, settings = recipes.split_options(options)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            model = recipe.build(tokenizer.vocab_size)
    model.tokenizer = tokenizer
    tokenizer_of(model)
    return model.float()  # Small updates vanish in 16-bit weights.


def _checkpoints(model: LanguageModel, space: Workspace, plan: RunPlan) -> Checkpoints:
    usual = 60 * max(1, recipes.count_weights(model) / 5e7)
    return space.checkpoints(model, plan, usual if plan.checkpoint_seconds is None else plan.checkpoint_seconds)


def _fit(
    model: LanguageModel, space: Workspace, plan: RunPlan, checkpoints: Checkpoints | None, progress: bool
) -> None:
    recipe, settings = recipes.split_options(plan.options)
    corpus, say = open_corpus(space.scratch, model.tokenizer), partial(_say, progress)
    batches = Batches(
        model,
        corpus.training,
        batch_size=recipe.batch_size,
        context=recipe.context,
        accumulate=settings.accumulate,
        seed=settings.seed,
    )
    rows = validation_rows(corpus.held_out, recipe.validation_tokens) if len(corpus.held_out.ids) > 1 else None
    budget = f"{settings.steps:,} steps" if settings.steps else f"{settings.minutes:g} min"
    say(f"Text: {len(corpus.training.ids):,} tokens to train on, {len(corpus.held_out.ids):,} held out.")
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
        validate=None if rows is None else partial(mean_loss, rows=rows),
        checkpoints=checkpoints,
        log=space.metrics,
        progress=progress,
        unit="tokens",
        units_per_step=recipe.batch_size * recipe.context,
    )
    if history.best_step == 0:
        logger.warning("No step beat the starting weights on the held-out text, so those were kept. Try a lower rate.")
    elif history.best_loss is not None:
        say(f"Kept step {history.best_step:,}, with a validation loss of {history.best_loss:.4f} nats a token.")


def _say(progress: bool, message: str) -> None:
    if progress and hardware.rank() == 0:
        Messages().write(f"{message}\n")
