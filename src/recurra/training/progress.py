"""What a run shows and logs as it goes."""

import json
import math
import time
from pathlib import Path
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from recurra.errors import InputError
from recurra.storage import PathLike
from recurra.training.hardware import rank
from recurra.training.run import History
from recurra.training.terminal import Messages

REDRAW_SECONDS = 0.25


class Reporter:
    """Adds records to the history and the log, and shows loss and speed on standard error, in the first process."""

    def __init__(self, history: History, log: PathLike | None, visible: bool, unit: str, units_per_step: int) -> None:
        self.history, self.unit, self.units_per_step = history, unit, units_per_step
        self.log = Path(log) if log is not None and rank() == 0 else None
        self.messages = Messages()
        quiet = not visible or rank() > 0
        self.console = Console(file=cast(TextIO, self.messages), quiet=quiet, highlight=False, markup=False)
        self.bar = Progress(
            *(BarColumn(bar_width=16), TaskProgressColumn(), TimeRemainingColumn(compact=True), "{task.description}"),
            console=self.console,
            auto_refresh=False,  # A drawing thread would take the interpreter from the training loop.
            transient=True,
            disable=self.console.quiet or not self.console.is_terminal,
        )
        self.task = self.bar.add_task("starting", total=1.0)
        self.drawn = -math.inf

    def __enter__(self) -> "Reporter":
        self._write(self.history.records, "w")  # On resuming, this drops what came after the checkpoint.
        self.bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def stepped(self, spent: float) -> None:
        if not self.bar.disable and time.monotonic() - self.drawn > REDRAW_SECONDS:
            self.drawn = time.monotonic()
            self.bar.update(self.task, completed=spent, description=self._summary(), refresh=True)

    def record(self, **figures: float | None) -> None:
        history = self.history
        figures = {"step": history.step, "seconds": round(history.seconds, 3), "loss": history.loss, **figures}
        history.records.append({name: x for name, x in figures.items() if x is not None and math.isfinite(x)})
        self._write(history.records[-1:], "a")

    def announce(self, spent: float, validation_loss: float | None) -> None:
        score = "" if validation_loss is None else f"  validation {validation_loss:.4f}"
        self.console.print(f"{min(spent, 1):4.0%}  {self._summary()}{score}", soft_wrap=True)

    def _summary(self) -> str:
        step, seconds = self.history.step, self.history.seconds
        speed = (step - 1) * self.units_per_step / seconds if seconds else 0  # The clock starts after step 1.
        return f"step {step:,}  loss {self.history.loss:.4f}  {speed:,.0f} {self.unit}/s"

    def _write(self, records: list[dict[str, float]], mode: str) -> None:
        if self.log is None:
            return
        try:
            self.log.parent.mkdir(parents=True, exist_ok=True)
            with self.log.open(mode, encoding="utf-8") as file:
                file.writelines(json.dumps(record) + "\n" for record in records)
        except OSError as error:
            raise InputError(f"cannot write {self.log}: {error.strerror}") from error
