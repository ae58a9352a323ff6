"""The folder that a training run writes to: the model, its metrics, and until the run ends what resuming needs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recurra import storage
from recurra.errors import InputError
from recurra.language.tokenizer import DEFINITION, SPECIAL_IDS, Tokenizer, tokenizer_from_files
from recurra.training import Checkpoints
from recurra.training.hardware import rank, total

KIND = "LanguageTrainingPlan"


class Workspace:
    def __init__(self, folder: storage.PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.metrics = self.folder / "metrics.jsonl"
        self.scratch = self.folder / "recurra-run"  # The plan, the tokenised corpus and the checkpoints.

    @property
    def resumable(self) -> bool:
        return Checkpoints(self.scratch).latest() is not None

    @property
    def finished(self) -> bool:
        """A model is only ever saved after a checkpoint or at the end, and checkpoints go last."""
        return storage.holds_model(self.folder) and not self.resumable

    def check(self, resume: bool) -> None:
        """Refuse a folder in which training would overwrite something."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file; the model needs a folder")
        if self.resumable or self.finished:
            if not resume:
                holding = "a model" if self.finished else "an unfinished run, which --resume continues"
                raise InputError(f"{self.folder} already holds {holding}; nothing was changed, choose another folder")
            return
        names = [storage.CONFIG, storage.WEIGHTS, DEFINITION, SPECIAL_IDS]
        for path in [self.folder / name for name in names] + ([] if self.scratch.exists() else [self.metrics]):
            if path.exists():
                raise InputError(f"training would overwrite {path}; choose another folder")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. Afterwards, leave scratch files only if there is a checkpoint to resume from."""
        existed = self.folder.exists()
        total([0])  # Every process has looked at the folder before the first one changes it.
        if rank():
            yield
            return
        lock = FileLock(self.scratch / "lock", timeout=0)
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is training into {self.folder}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()
            if not self.resumable:
                if not self.finished:
                    self.metrics.unlink(missing_ok=True)
                shutil.rmtree(self.scratch, ignore_errors=True)
                if not existed:
                    with suppress(OSError):
                        self.folder.rmdir()

    def write_plan(self, plan: dict[str, Any], tokenizer: Tokenizer) -> None:
        storage.write(self.scratch / "plan", KIND, plan, {}, tokenizer.files())

    def read_plan(self) -> tuple[dict[str, Any], Tokenizer]:
        saved = storage.read(self.scratch / "plan", KIND)
        return saved.config, tokenizer_from_files(saved.files, 256)  # type: ignore[return-value]
