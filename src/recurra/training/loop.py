"""The training loop."""

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from recurra import storage
from recurra.errors import InputError
from recurra.torch_internals import tree_map_only
from recurra.training import hardware
from recurra.training.checkpoint import Checkpoints, Stateful
from recurra.training.progress import Reporter
from recurra.training.run import History, Run
from recurra.training.settings import Settings
from recurra.training.terminal import CLOSED_PIPE, deferred_signals

RECORDS = 200  # Lines in the metrics log, besides those of validations.
SMOOTHING = 0.05

type Loss = Callable[[Any, Any], Tensor]
type Validate = Callable[[Any], float | Tensor]


class Diverged(InputError):
    """The loss blew up. The model holds its last good weights."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM, SIGHUP or a closed pipe stopped a run, after it was saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name} and saved at step {step:,}")
        self.signal_number = signal_number


def fit(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss,
    settings: Settings,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    validate: Validate | None = None,
    checkpoints: Checkpoints | None = None,
    log: storage.PathLike | None = None,
    progress: bool = False,
    unit: str = "steps",
    units_per_step: int = 1,
) -> History:
    """Train `model`, and leave it in eval mode with its best weights, on the device that trained it.

    Args:
        batches: Any iterable, started again when it ends. Tensors in a batch are moved to the device. Under torchrun
            each process yields its own share. With `checkpoints` it must be `Stateful`.
        loss: `loss(model, batch)` gives the mean loss of a batch.
        optimizer: Your own, in place of the one that `settings` describe. Its groups' rates are the peaks of the
            schedule.
        validate: `validate(model)` gives a number to minimise; it runs in eval mode, without gradients, before the
            first step and as `settings` ask. Under torchrun every process calls it, and the results are averaged.
            Without it the last weights are kept.
        log: A file that gets one JSON line for each record of the history.
        progress: Show a bar, with the speed in `unit` a second.
    """
    device = hardware.pick_device(settings.device)
    if checkpoints and not isinstance(batches, Stateful):
        raise TypeError("to resume from checkpoints, batches need state_dict and load_state_dict")
    with ExitStack() as stack:
        stack.enter_context(hardware.process_group(device))
        run = Run(model, settings, device, optimizer)
        for context in (
            run.seeded(),
            torch.enable_grad(),
            hardware.recomputing(run.replica.module, settings.recompute),
        ):
            stack.enter_context(context)
        signals = stack.enter_context(deferred_signals()) if checkpoints else []
        resumed = checkpoints is not None and run.resume(checkpoints, batches)  # type: ignore[arg-type]
        reporter = stack.enter_context(Reporter(run.history, log, progress, unit, units_per_step))
        loop = _Loop(run, batches, loss, validate, checkpoints, reporter)
        if validate and not resumed:
            loop.judge()
        healthy = loop.train(signals)

        best = run.whole_weights(run.best)
        model.load_state_dict(best)
        model.eval()
        if checkpoints and hardware.rank() == 0:
            checkpoints.finish(best, diverged=not healthy)
    if not healthy:
        advice = "a lower learning rate" if optimizer else f"a learning rate below {settings.learning_rate:g}"
        raise Diverged(
            f"training diverged at step {run.history.step:,}, so the weights of step {run.history.best_step:,} were "
            f"kept; try {advice}"
        )
    return run.history


class _Loop:
    def __init__(
        self,
        run: Run,
        batches: Any,
        loss: Loss,
        validate: Validate | None,
        checkpoints: Checkpoints | None,
        reporter: Reporter,
    ) -> None:
        self.run, self.batches, self.loss, self.validate = run, batches, loss, validate
        self.checkpoints, self.reporter = checkpoints, reporter
        self.settings, self.history = run.settings, run.history
        self.stream = _endlessly(batches)

    def train(self, signals: list[int]) -> bool:
        """Step until the budget is spent or validation says stop; False if the run diverged."""
        settings, history, processes = self.settings, self.history, hardware.world_size()
        self.run.replica.trainer.train()
        self.run.replica.module.zero_grad()  # The caller may have left gradients behind.
        spent, stride = settings.spent(history.step, history.seconds), settings.spent(1, 0.0)
        saved_at, origin = history.seconds, None
        while spent < 1:
            rate = settings.rate(spent + stride / 2)
            loss = self.backward()
            norm = self.run.optimizer.step(rate)
            origin = origin or time.perf_counter() - history.seconds  # The first step compiles, and is not charged.
            if self.reporter.messages.pipe_closed:
                signals.append(CLOSED_PIPE)
            # Every process must take the same turns below, so all use the same loss, clock and signal.
            loss_sum, seconds, signalled = hardware.total([float(loss), time.perf_counter() - origin, len(signals)])
            history.seconds = seconds / processes
            if not self.advance(loss_sum / processes, norm):
                return False
            before, spent = spent, settings.spent(history.step, history.seconds)
            stride = spent - before
            self.run.update_average(stride)

            validating = spent >= 1 or int(spent * settings.validations) > int(before * settings.validations)
            score = self.judge() if validating else None
            self.reporter.stepped(spent)
            if validating or int(spent * RECORDS) > int(before * RECORDS):
                self.reporter.record(learning_rate=rate, gradient_norm=norm, validation_loss=score)
            if validating:
                self.reporter.announce(spent, score)
            if score is not None and not math.isfinite(score):
                return False
            if score is not None and (score <= settings.target or history.stale == settings.patience):
                break
            if self.checkpoints and spent < 1 and (signalled or history.seconds - saved_at >= self.checkpoints.seconds):
                saved_at = history.seconds
                self.run.save(self.checkpoints, self.batches)
                self.publish(self.run.whole_weights(self.run.best if history.best_step else self.run.replica.weights()))
                if signalled:
                    raise Interrupted(signals[0] if signals else signal.SIGTERM, history.step)
        return True

    def backward(self) -> Tensor:
        """Accumulate one step's gradients, and return its loss."""
        replica, device, count = self.run.replica, self.run.device, self.settings.accumulate
        losses = []
        for index in range(count):
            batch = tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), next(self.stream))
            with replica.accumulating(index < count - 1):
                with hardware.autocast(device, self.settings.precision):
                    loss = self.loss(replica.trainer, batch) / count
                loss.backward()
            losses.append(loss.detach().float())
        return sum(losses[1:], losses[0])

    def advance(self, loss: float, gradient_norm: float) -> bool:
        """Count a step; False if it shows that the run has diverged."""
        history = self.history
        history.step += 1
        history.first_loss = loss if history.step == 1 else history.first_loss
        history.loss += (loss - history.loss) * max(SMOOTHING, 1 / history.step)
        return math.isfinite(loss + gradient_norm) and history.loss <= max(
            self.settings.max_loss, 2 * history.first_loss
        )

    def judge(self) -> float | None:
        """Validate, and keep the weights if they are the best so far."""
        with self.run.evaluating() as model:
            if self.validate is None:
                self.run.keep(None)
                return None
            with hardware.autocast(self.run.device, self.settings.precision):
                score = hardware.total([float(self.validate(model))])[0] / hardware.world_size()
            if score < (math.inf if self.history.best_loss is None else self.history.best_loss):
                self.run.keep(score)
            else:
                self.history.stale += 1
            return score

    def publish(self, weights: dict[str, Tensor]) -> None:
        if self.checkpoints and self.checkpoints.publish and hardware.rank() == 0:
            self.checkpoints.publish(weights)


def _endlessly(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise InputError("there are no batches left: pass an endless generator, or something that can start again")
