"""What a run was asked to do, kept so that resuming can repeat it and can refuse anything else."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from recurra.language.models import weights_checksum
from recurra.language.recipe import split_options
from recurra.language.tokenizer import Tokenizer, identity
from recurra.nn import LanguageModel
from recurra.storage import PathLike, holds_model
from recurra.training.checkpoint import check_unchanged

DIFFERENCES = {
    "text": "other text",
    "held_out": "another held-out share",
    "model": "a new model, not one to fine-tune",
    "weights": "another starting model",
    "tokenizer": "another tokenizer",
}
# Training changes a model in place, so its weights no longer show that a run began with it.
_last_run: WeakKeyDictionary[LanguageModel, tuple[Path, dict[str, Any]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class RunPlan:
    source: dict[str, Any]  # What the run began with, by the keys of DIFFERENCES: large things as checksums.
    options: dict[str, Any]  # The fields of `Recipe` and `Settings`, with every choice settled.
    corpus: dict[str, int] = field(default_factory=dict)  # The checksum of each of its files.
    encoding: str | None = None
    checkpoint_seconds: float | None = None

    def check(self, folder: PathLike, source: dict[str, Any], options: dict[str, Any]) -> None:
        """Refuse to resume with a `source` or `options` that contradict the plan. What they leave out is kept."""
        began, asked = ({DIFFERENCES[name]: value for name, value in part.items()} for part in (self.source, source))
        check_unchanged(folder, began, asked, show_values=False)
        recipe, settings = split_options(self.options)
        check_unchanged(folder, vars(recipe) | vars(settings), options)


def describe_source(
    folder: Path, text: int, held_out: float | None, model: LanguageModel | None, tokenizer: Tokenizer | int | None
) -> dict[str, Any]:
    """What one call says of `RunPlan.source`. `text` is a checksum, and a number as `tokenizer` is a BPE's size."""
    source: dict[str, Any] = {"text": text}
    if held_out is not None:
        source["held_out"] = float(held_out)
    if model:
        trained_in, began = _last_run.get(model, (None, {}))
        if trained_in == folder.resolve() and holds_model(folder):
            return source | {name: began[name] for name in ("model", "weights", "tokenizer") if name in began}
        source |= {"model": True, "weights": weights_checksum(model)}
    if tokenizer is not None:
        source["tokenizer"] = f"bpe:{tokenizer}" if isinstance(tokenizer, int) else identity(tokenizer)
    return source


def note_run(model: LanguageModel, folder: Path, plan: RunPlan) -> None:
    """Let `model` resume the run in `folder` that is about to change it."""
    _last_run[model] = folder.resolve(), plan.source
