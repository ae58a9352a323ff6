"""What a run was asked to do, kept so that resuming can repeat it and can refuse anything else."""

from dataclasses import dataclass, field
from typing import Any

from recurra.language.recipe import split_options
from recurra.storage import PathLike
from recurra.training.checkpoint import check_unchanged

DIFFERENCES = {
    "text": "other text",
    "held_out": "another held-out share",
    "model": "a new model, not one to fine-tune",
    "weights": "another starting model",
    "tokenizer": "another tokenizer",
}


@dataclass(frozen=True)
class Plan:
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
