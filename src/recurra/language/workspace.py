"""The folder that a training run writes to: the model, its metrics, and until the run ends what resuming needs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from torch import Tensor

from recurra import storage
from recurra.errors import InputError
from recurra.language.models import TRAINING, save_model, training_record
from recurra.language.plans import RunPlan
from recurra.language.tokenizer import DEFINITION, SPECIAL_IDS, Tokenizer, tokenizer_from_files
from recurra.nn import LanguageModel
from recurra.training import Checkpoints, Diverged
from recurra.training.checkpoint import Groups, remove_own
from recurra.training.hardware import rank, total

KIND = "LanguageTrainingPlan"
MODEL_FILES = (storage.CONFIG, storage.WEIGHTS, DEFINITION, SPECIAL_IDS, TRAINING)
CORPUS_FILES = ("training.ids", "held_out.ids", "training.marks", "held_out.marks")


class EarlierRun(NamedTuple):
    plan: RunPlan
    result: storage.Saved | None  # Its model, if it has finished.


class Workspace:
    def __init__(self, folder: storage.PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.metrics = self.folder / "metrics.jsonl"
        self.scratch = self.folder / "recurra-run"  # The plan, the tokenised corpus and the checkpoints.
        self._lock, self._plan = self.scratch / "recurra.lock", self.scratch / "plan"
        self._as_left: dict[Path, object] = {}  # The files that another run would replace, as this one left them.
        self._may_tidy = False

    @property
    def resumable(self) -> bool:
        return Checkpoints(self.scratch).latest() is not None

    def own_paths(self) -> set[Path]:
        """What training and saving have put in the folder, none of which is text to train on or to score."""
        if self._scratch_is_ours() or storage.holds_model(self.folder):
            return {self.metrics, self.scratch, *(self.folder / name for name in MODEL_FILES)}
        return set()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. Afterwards, leave scratch files only if there is a checkpoint to resume from."""
        if rank():
            yield
            return
        existed, lock = self.folder.exists(), FileLock(self._lock, timeout=0)
        if existed and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file; the model needs a folder")
        if self.scratch.exists() and not self._scratch_is_ours() and any(self.scratch.glob("*")):
            raise InputError(f"training would overwrite {self.scratch}; choose another folder")
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is training into {self.folder}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}") from error
        self._note(self._lock, self.folder / storage.WEIGHTS)
        try:
            yield
        finally:
            with suppress(OSError):
                self._tidy()
            lock.release()
            with suppress(OSError):
                self.scratch.rmdir()
            if not existed:
                with suppress(OSError):
                    self.folder.rmdir()

    def earlier_run(self, resume: bool) -> EarlierRun | None:
        """The run that the claimed folder holds, if any. An error if training here would overwrite something."""
        total([0])  # The first process holds the lock before any looks, and all have looked before it writes.
        earlier = self._find_run(resume)
        self._may_tidy = earlier is None or earlier.result is not None
        total([0])
        return earlier

    def write_plan(self, plan: RunPlan, tokenizer: Tokenizer) -> None:
        self._may_tidy = True
        storage.write(self._plan, KIND, asdict(plan), {}, tokenizer.files())

    def read_plan(self) -> tuple[RunPlan, Tokenizer]:
        saved = storage.read(self._plan, KIND)
        return RunPlan(**saved.config), tokenizer_from_files(saved.files, 256)  # type: ignore[return-value]

    def checkpoints(self, model: LanguageModel, plan: RunPlan, seconds: float) -> Checkpoints:
        """Checkpoints that publish `model` here, with its plan and with how the run stands."""
        space = self

        def publish(weights: dict[str, Tensor], outcome: str = "unfinished") -> None:
            self._check_not_overtaken()
            save_model(model, self.folder, weights, run={"plan": asdict(plan), "outcome": outcome})
            self._note(self.folder / storage.WEIGHTS)

        class RunCheckpoints(Checkpoints):
            def write(self, step: int, record: dict[str, Any], shared: Groups, own: Groups) -> None:
                space._check_not_overtaken()
                super().write(step, record, shared, own)

            def finish(self, weights: dict[str, Tensor], diverged: bool) -> None:
                publish(weights, "diverged" if diverged else "finished")
                self.clear()

        return RunCheckpoints(self.scratch, seconds, publish)

    def _find_run(self, resume: bool) -> EarlierRun | None:
        if self.resumable:
            if not resume:
                raise InputError(f"{self.folder} holds an unfinished run; resume it, or choose another folder")
            return EarlierRun(self.read_plan()[0], None)
        if storage.holds_model(self.folder):
            if not resume:
                raise InputError(f"{self.folder} already holds a model; nothing was changed, choose another folder")
            return self._ended_run()
        planned = storage.holds_model(self._plan)  # By a run that was killed before its first checkpoint.
        for path in [self.folder / name for name in MODEL_FILES] + ([] if planned else [self.metrics]):
            if path.exists():
                raise InputError(f"training would overwrite {path}; choose another folder")
        return EarlierRun(self.read_plan()[0], None) if resume and planned else None

    def _ended_run(self) -> EarlierRun:
        saved = storage.read(self.folder, "LanguageModel")
        run = training_record(saved).get("run", {})
        if run.get("outcome") == "finished":
            return EarlierRun(RunPlan(**run["plan"]), saved)
        if run.get("outcome") == "diverged":
            raise Diverged(f"the run in {self.folder} diverged; start again in another folder at a lower learning rate")
        cause = "an unfinished run whose checkpoints are gone" if run else "a model, but no record of its run"
        raise InputError(f"cannot resume: {self.folder} holds {cause}; fine-tune that model into another folder")

    def _scratch_is_ours(self) -> bool:
        return self._lock.exists() or storage.holds_model(self._plan) or self.resumable

    def _note(self, *paths: Path) -> None:
        self._as_left |= {path: self._identity(path) for path in paths}

    def _identity(self, path: Path) -> object:
        """What tells a file from one that replaced it. A run that only tries the lock changes its time."""
        with suppress(FileNotFoundError):
            status = path.stat()
            return status.st_ino if path == self._lock else (status.st_ino, status.st_mtime_ns)
        return None

    def _replaced(self, path: Path) -> bool:
        return self._identity(path) not in (None, self._as_left[path])

    def _check_not_overtaken(self) -> None:
        if any(map(self._replaced, self._as_left)):
            raise InputError(f"something else has written to {self.folder} during this run, and was left as it is")

    def _tidy(self) -> None:
        if self._replaced(self._lock):
            return
        if self._may_tidy and not self.resumable:
            if not storage.holds_model(self.folder):
                self.metrics.unlink(missing_ok=True)
            Checkpoints(self.scratch).clear()
            remove_own(self.scratch, [*CORPUS_FILES, self._plan.name, "lock"])
        storage.delete_held_lock(self._lock)  # While it is held, so that it cannot be the next run's.
