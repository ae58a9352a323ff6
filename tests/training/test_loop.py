import copy
import itertools
import json
import math
import os
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from recurra.errors import InputError
from recurra.training import Checkpoints, Diverged, Interrupted, Settings, fit, hardware, loop, pick_device
from recurra.training.optimizer import QUINTICS, gradient_norm, orthogonalize
from recurra.training.terminal import HANGUP

X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
Y = X[:, :2].square()


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24), nn.Tanh(), nn.Dropout(dropout), nn.Linear(24, 2))


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def train(model, *, batches=((X, Y),), loss=squared_error, validate=None, checkpoints=None, log=None, **settings):
    own = settings.pop("optimizer") if isinstance(settings.get("optimizer"), torch.optim.Optimizer) else None
    settings = Settings(device="cpu", **settings)
    return fit(model, batches, loss, settings, optimizer=own, validate=validate, checkpoints=checkpoints, log=log)


def assert_same(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerance or {"rtol": 0, "atol": 0})


def test_equals_torch_adamw_with_groups_clipping_and_schedule():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(5, 16), network())
    theirs, ids = copy.deepcopy(ours), torch.arange(32) % 5
    train(ours, batches=[(ids, Y)], steps=10, learning_rate=0.01, weight_decay=0.5, clip=0.3, warmup=0.2, cooldown=0.5)

    matrices = [theirs[1][0].weight, theirs[1][4].weight]
    rest = [p for p in theirs.parameters() if not any(p is matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": rest, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for share in [0.25, 0.75, 1, 1, 1, 0.9, 0.7, 0.5, 0.3, 0.1]:
        optimizer.zero_grad()
        squared_error(theirs, (ids, Y)).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        optimizer.step()
    assert_same(ours, theirs, rtol=1e-4, atol=1e-6)


def test_muon_steps_along_the_orthogonalized_nesterov_momentum():
    torch.manual_seed(0)
    ours, target = nn.Linear(16, 40, bias=False), torch.randn(32, 40)
    theirs, momentum = copy.deepcopy(ours), 0
    train(ours, batches=[(X, target)], steps=5, optimizer="muon", learning_rate=0.01, warmup=0, cooldown=0, clip=1e9)
    for _ in range(5):
        (gradient,) = torch.autograd.grad(squared_error(theirs, (X, target)), theirs.weight)
        momentum = 0.9 * momentum + gradient
        direction = orthogonalize((gradient + 0.9 * momentum)[None])[0]
        theirs.weight.data = theirs.weight.data * (1 - 0.01 * 0.1) - 0.01 * 0.2 * 40**0.5 * direction
    assert_same(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(16, 16), (17, 70), (90, 20)])
def test_orthogonalize_applies_the_quintics_to_singular_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(1))
    u, s, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    s = s / s.norm(4, dim=1, keepdim=True)
    large = s > 0.02
    for a, b, c in QUINTICS:
        s = a * s + b * s**3 + c * s**5
    assert (s[large] - 1).abs().max() < 0.1
    torch.testing.assert_close(orthogonalize(matrices).double(), u * s[:, None] @ vh, rtol=0, atol=2e-4)
    assert not orthogonalize(0 * matrices).any()


def test_accumulated_halves_equal_the_whole_batch():
    whole, halves = network(), network()
    train(whole, steps=5)
    train(halves, batches=[(X[:16], Y[:16]), (X[16:], Y[16:])], steps=5, accumulate=2)
    assert_same(whole, halves, rtol=1e-4, atol=1e-6)


def test_recomputing_changes_nothing_but_the_number_of_forward_passes():
    calls = []
    stored, recomputed = network(0.2), network(0.2)
    recomputed[0].register_forward_pre_hook(lambda *_: calls.append(1))
    train(stored, steps=4)
    train(recomputed, steps=4, recompute=True)
    assert_same(stored, recomputed)
    assert len(calls) == 8
    assert "forward" not in vars(recomputed)


def test_bfloat16_computes_narrow_and_keeps_wide_weights():
    model, seen = network(), set()
    model[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    history = train(model, steps=40, precision="bfloat16", learning_rate=0.02)
    assert seen == {torch.bfloat16}
    assert model[0].weight.dtype == torch.float32
    assert history.loss < 0.7 * history.first_loss


def test_keeps_the_best_weights_and_stops_when_patience_ends():
    model, scores, snapshots = network(), iter([5, 3, 1, 2, 4, 0]), []

    def validate(model):
        assert not model.training
        assert not torch.is_grad_enabled()
        snapshots.append(copy.deepcopy(model))
        return next(scores)

    history = train(model, validate=validate, steps=20, patience=2)
    assert (history.step, history.best_step, history.best_loss) == (8, 4, 1)
    assert_same(model, snapshots[2])


def test_stops_at_the_target():
    scores = iter([5, 3, 1, 0])
    assert train(network(), validate=lambda _: next(scores), steps=20, target=1).step == 4


def test_the_average_is_kept_and_training_never_sees_it():
    plain, averaged, path = network(), network(), []

    def recording(model, batch):
        path.append(model[0].weight.detach().clone())
        return squared_error(model, batch)

    train(plain, loss=recording, steps=8)
    train(averaged, steps=8, average=1.0)  # A span this long makes it the plain mean.
    torch.testing.assert_close(averaged[0].weight, torch.stack([*path[1:], plain[0].weight]).mean(0))


def test_the_schedule_fits_a_time_budget_that_leaves_out_the_first_step(monkeypatch):
    ticks = itertools.chain([0, 0], itertools.count(1))
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: 1000.0 + next(ticks)))
    history = train(network(), minutes=1, learning_rate=0.01)
    rates = [record["learning_rate"] for record in history.records]
    assert (history.step, history.seconds) == (61, 60)
    assert max(rates) == 0.01
    assert 0 < rates[-1] < 0.0002


@pytest.mark.parametrize("factor", [math.nan, math.inf, 1e6])
def test_divergence_stops_the_run_and_keeps_the_last_good_weights(factor):
    model, calls, good = network(), itertools.count(1), []

    def loss(model, batch):
        good.append(copy.deepcopy(model))
        return squared_error(model, batch) * (factor if next(calls) == 6 else 1)

    with pytest.raises(Diverged, match="step 6, so the weights of step 4"):
        train(model, loss=loss, steps=20, max_loss=10)
    assert_same(model, good[4])


def test_the_seed_decides_and_the_callers_random_state_survives():
    models = [network(0.3) for _ in range(3)]
    before = torch.get_rng_state()
    for model, seed in zip(models, [1, 1, 2], strict=True):
        train(model, steps=3, seed=seed)
    assert torch.equal(before, torch.get_rng_state())
    assert_same(models[0], models[1])
    assert not torch.equal(models[0][0].weight, models[2][0].weight)


def test_frozen_and_unused_parameters_stay_put():
    model = network()
    model[0].requires_grad_(False)
    model.spare_weight = nn.Parameter(torch.ones(20, 20))
    frozen = model[0].weight.clone()
    train(model, steps=3, optimizer="muon")
    assert torch.equal(model[0].weight, frozen)
    assert model.spare_weight.eq(1).all()


class RandomRows:
    """Depends on both its position and the random state, and can signal its own process."""

    def __init__(self, interrupt_at=None, number=None):
        self.served, self.interrupt_at, self.number = 0, interrupt_at, number

    def __iter__(self):
        while True:
            self.served += 1
            if self.served == self.interrupt_at:
                signal.raise_signal(self.number)
            rows = (torch.randint(32, (8,)) + self.served) % 32
            yield X[rows], Y[rows]

    def state_dict(self):
        return {"served": torch.tensor(self.served)}

    def load_state_dict(self, state):
        self.served = int(state["served"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, HANGUP])
def test_a_signal_saves_the_run_and_resuming_is_exact(tmp_path, number):
    options = {"steps": 12, "optimizer": "muon", "average": 0.2, "validate": lambda m: squared_error(m, (X, Y))}
    unbroken, resumed, handler = network(0.2), network(0.2), signal.getsignal(number)
    expected = train(unbroken, batches=RandomRows(), **options)
    options |= {"checkpoints": Checkpoints(tmp_path / "run"), "log": tmp_path / "log"}
    with pytest.raises(Interrupted, match="saved at step 5"):
        train(network(0.2), batches=RandomRows(5, number), **options)
    assert signal.getsignal(number) is handler

    with pytest.raises(InputError, match="began with steps=12, not 13"):
        train(resumed, batches=RandomRows(), **options | {"steps": 13})
    with pytest.raises(InputError, match="another shape"):
        train(nn.Linear(16, 2), batches=RandomRows(), **options)
    train(resumed, batches=RandomRows(), **options)
    assert_same(resumed, unbroken)
    logged = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(r["step"], r["loss"]) for r in logged] == [(r["step"], r["loss"]) for r in expected.records]
    assert not list((tmp_path / "run").iterdir())


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path):
    resource = pytest.importorskip("resource")
    limits, batches, checkpoints = resource.getrlimit(resource.RLIMIT_FSIZE), RandomRows(), Checkpoints(tmp_path, 0)

    def loss(model, batch):
        if batches.served == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # Writes now fail part of the way through.
        return squared_error(model, batch)

    with pytest.raises(InputError, match="cannot save"):
        try:
            train(network(), batches=batches, loss=loss, steps=6, checkpoints=checkpoints)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints.latest().name.endswith("003")
    unbroken, resumed = network(), network()
    train(unbroken, batches=RandomRows(), steps=6)
    train(resumed, batches=RandomRows(), steps=6, checkpoints=checkpoints)
    assert_same(resumed, unbroken)


@pytest.mark.parametrize(
    "settings",
    [{}, {"steps": 1, "minutes": 1}, {"steps": 0}, {"minutes": math.nan}, {"steps": 1, "optimizer": "sgd"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        Settings(**settings)


def test_batches_that_run_out_and_absent_devices_are_errors():
    with pytest.raises(InputError, match="no batches left"):
        train(network(), batches=iter([(X, Y)]), steps=2)
    for name in ("cuda:99", "abacus", "meta"):
        with pytest.raises(InputError, match="not available"):
            pick_device(name)


class Lookup(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 2, sparse=sparse)

    def forward(self, x):
        return self.table((x[:, 0] * 3).long() % 5)


def test_sparse_gradients_train_as_dense_ones_do():
    sparse, dense = Lookup(True), Lookup(False)
    for model in (sparse, dense):
        train(model, steps=5, clip=0.1, accumulate=2)
    assert_same(sparse, dense, rtol=1e-5, atol=1e-7)
    assert not torch.equal(sparse.table.weight, Lookup(True).table.weight)


def test_an_optimiser_of_ones_own_keeps_its_groups_rates_under_the_schedule():
    def sgd(model):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[4].parameters()}]
        return torch.optim.SGD(groups, lr=0.02, momentum=0.9)

    ours, theirs = network(), network()
    train(ours, optimizer=(given := sgd(ours)), steps=4, clip=0.3, warmup=0, cooldown=1)
    optimizer = sgd(theirs)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - (step + 0.5) / 4)
    for _ in range(4):
        optimizer.zero_grad()
        squared_error(theirs, (X, Y)).backward()
        nn.utils.clip_grad_norm_([*theirs[0].parameters(), *theirs[4].parameters()], 0.3)
        optimizer.step()
        schedule.step()
    assert_same(ours, theirs, rtol=1e-4, atol=1e-6)
    assert [group["lr"] for group in given.param_groups] == [0.1, 0.02]
    with pytest.raises(InputError, match="not the model's"):
        train(ours, optimizer=optimizer, steps=1)


@pytest.mark.parametrize(("kind", "sparse"), [(torch.optim.NAdam, False), (torch.optim.SparseAdam, True)])
def test_an_optimiser_of_ones_own_resumes_exactly_and_only_unchanged(tmp_path, kind, sparse):
    def trained(batches, rate=0.1, **options):
        model = Lookup(sparse)
        train(model, optimizer=kind(model.parameters(), rate), batches=batches, steps=8, clip=0.1, **options)
        return model

    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(Interrupted):
        trained(RandomRows(3, signal.SIGTERM), checkpoints=checkpoints)
    with pytest.raises(InputError, match="began with optimizer_groups"):
        trained(RandomRows(), rate=0.2, checkpoints=checkpoints)
    with pytest.raises(InputError, match="began with optimizer_class"):
        train(Lookup(sparse), batches=RandomRows(), steps=8, clip=0.1, checkpoints=checkpoints)
    assert_same(trained(RandomRows(), checkpoints=checkpoints), trained(RandomRows()))


def test_the_norm_of_a_large_gradient_keeps_its_precision():
    grad = torch.rand(20_000_000).add_(1)
    exact = math.sqrt(sum(piece.double().square().sum() for piece in grad.split(10**6)))
    assert gradient_norm([grad]) == pytest.approx(exact, rel=1e-5)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
def test_a_hangup_is_still_ignored_under_nohup(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        history = train(network(), batches=RandomRows(2, signal.SIGHUP), steps=4, checkpoints=Checkpoints(tmp_path))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert history.step == 4


def test_a_closed_pipe_saves_the_run_and_other_lost_output_does_not_stop_it(tmp_path, monkeypatch):
    def train_into(error, checkpoints):
        monkeypatch.setattr("sys.stderr", Mock(encoding="utf-8", isatty=lambda: False, write=Mock(side_effect=error)))
        settings = Settings(steps=20, device="cpu")
        return fit(network(), RandomRows(), squared_error, settings, checkpoints=checkpoints, progress=True)

    with pytest.raises(Interrupted, match="saved at step 3"):
        train_into(BrokenPipeError, Checkpoints(tmp_path))
    assert train_into(OSError, Checkpoints(tmp_path)).step == 20
    assert train_into(BrokenPipeError, None).step == 20


def test_clearing_checkpoints_spares_what_others_put_there(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(Interrupted):
        train(network(), batches=RandomRows(2, signal.SIGTERM), steps=4, checkpoints=checkpoints)
    (notes := checkpoints.latest() / "notes.txt").write_text("mine")
    train(network(), batches=RandomRows(), steps=4, checkpoints=checkpoints)
    assert list(tmp_path.rglob("*")) == [notes.parent, notes]


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_totals_travel_on_a_device_that_the_process_group_serves(monkeypatch, backends, device):
    monkeypatch.setattr(hardware, "dist", Mock(get_world_size=lambda: 2, get_backend_config=lambda: backends))
    monkeypatch.setattr(hardware, "torch", Mock())
    hardware.total([1.0])
    assert hardware.torch.tensor.call_args.kwargs["device"] == device
