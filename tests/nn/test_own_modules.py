"""A Stepper on a user's own module."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import recurra
from recurra import Stepper
from recurra.ops.operation import Operation
from tests.contract.precision import assert_near
from tests.contract.subjects import Peephole


class Tagger(nn.Module):
    """Takes ids and a state."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 6), nn.LayerNorm(6)
        self.lstm, self.head = recurra.LSTM(6, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, ids, state=None):
        x = self.embedding(ids) * 2
        y, state = self.lstm(self.norm(x), state)
        return self.head(functional.gelu(y) + x).log_softmax(-1), state


class Denoiser(nn.Module):
    """Time first, and keeps its states to itself. They start from a learned value and from a cell's own."""

    def __init__(self):
        super().__init__()
        self.first, self.start = recurra.GRU(4, 6), nn.Parameter(torch.randn(1, 1, 6))
        self.second, self.mask = recurra.Recurrent(Peephole, 10, 6), nn.Sequential(nn.Linear(6, 4), nn.Sigmoid())

    def forward(self, x):
        y = self.first(x, self.start.expand(1, x.shape[1], 6))[0]
        return self.mask(self.second(torch.cat([y, x], -1))[0]) * x


class Classifier(nn.Module):
    """Returns only its last step."""

    def __init__(self):
        super().__init__()
        self.widen, self.network, self.head = nn.Linear(4, 8), recurra.xLSTM(8, 2, slstm_at=[1]), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.network(self.widen(x))[0][:, -1])


class Policy(nn.Module):
    """Takes one frame."""

    def __init__(self):
        super().__init__()
        self.cell, self.norm = recurra.LSTMCell(4, 6), nn.BatchNorm1d(6)
        self.norm.running_mean.normal_()

    def forward(self, x, state=None):
        h, c = self.cell(x, state)
        return self.norm(h).softmax(1), (h, c)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gru, self.function, self.gain = recurra.GRU(4, 6, batch_first=True), function, nn.Parameter(torch.rand(6))

    def forward(self, x, state=None):
        y, state = self.gru(x, state)
        return self.function(y * self.gain), state


@torch.no_grad()
def expected_outputs(module, x):
    """(B, T, ...) in float64, by the module's own call."""
    exact, x = copy.deepcopy(module).double().eval(), x.double() if x.is_floating_point() else x
    if isinstance(module, Policy):
        states = [(None, None)]
        for step in x.unbind(1):
            states.append(exact(step, states[-1][1]))
        return torch.stack([y for y, _ in states[1:]], 1)
    if isinstance(module, Classifier):
        return torch.stack([exact(x[:, : t + 1]) for t in range(x.shape[1])], 1)
    return exact(x.transpose(0, 1)).transpose(0, 1) if isinstance(module, Denoiser) else exact(x)[0]


def draw(module, batch, steps=4):
    return torch.randint(11, (batch, steps)) if isinstance(module, Tagger) else torch.randn(batch, steps, 4)


def stepped(stepper, x):
    return torch.stack([stepper(step) for step in x.unbind(1)], 1)


def assert_one_plan(monkeypatch, module, batch=3, **options):
    stepper, x = Stepper(module, batch, **options), draw(module, batch)
    expected, first = expected_outputs(module, x), stepper(x[:, 0])
    monkeypatch.setattr(Operation, "__call__", None)
    assert_near(torch.cat([first[:, None], stepped(stepper, x[:, 1:])], 1), expected)


each_module = pytest.mark.parametrize("make", [Tagger, Denoiser, Classifier, Policy])


@each_module
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("share_weights", [False, True])
def test_it_becomes_one_plan(monkeypatch, make, batch, share_weights):
    assert_one_plan(monkeypatch, make(), batch, share_weights=share_weights)


PLANNED = {
    "norms": nn.Sequential(nn.RMSNorm(6), nn.LayerNorm(6, elementwise_affine=False), nn.Dropout(0.5)),
    "group norm": lambda y: functional.group_norm(y.flatten(0, 1), 2).view(y.shape),
    "by hand": lambda y: functional.normalize((y - y.mean(-1, keepdim=True)) / y.std(-1, keepdim=True), dim=-1),
    "in place": lambda y: functional.relu(y + 0.1, inplace=True).mul_(3),
    "masks": lambda y: torch.where(y > 0, y, y * torch.linspace(0, 1, 6, dtype=y.dtype)),
    "views": lambda y: torch.stack(y.chunk(2, -1), -1).flatten(2)[..., 1:],
    "gated": nn.Sequential(nn.GLU(), nn.PReLU(), nn.Linear(3, 2, bias=False)),
}


@pytest.mark.parametrize("name", PLANNED)
def test_operators_that_are_planned(monkeypatch, name):
    assert_one_plan(monkeypatch, Around(PLANNED[name]))


CALLED = {
    "no kernel": torch.sin,
    "a branch": lambda y: y if (y[..., 0] > 9).any() else -y,
    "a list": lambda y: y + min(y.flatten().tolist()[0], -9),
    "integers": lambda y: y + y.argmax(-1, keepdim=True),
    "a buffer of its own": lambda y: torch.zeros(y.shape, dtype=y.dtype).add_(y),
}


@pytest.mark.parametrize("name", CALLED)
def test_anything_else_is_simply_called(name):
    module = Around(CALLED[name])
    stepper, x = Stepper(module, 3), draw(module, 3)
    assert_near(stepped(stepper, x), expected_outputs(module, x))
    assert stepper._recorded is None


class Counting(recurra.GRU):
    calls = 0

    def forward(self, x, state=None, **padding):
        self.calls += 1
        y, state = super().forward(x, state, **padding)
        return y * 0 + self.calls, state


class Noisy(recurra.GRU):
    def forward(self, x, state=None, **padding):
        y, state = super().forward(x, state, **padding)
        return y * 0 + self.draw(), state


@pytest.mark.parametrize(
    "draw_number", [None, random.random, partial(torch.rand, ())], ids=["count", "python", "torch"]
)
def test_counters_and_random_numbers_are_not_frozen(draw_number):
    module = Counting(4, 4) if draw_number is None else type("Own", (Noisy,), {"draw": staticmethod(draw_number)})(4, 4)
    stepper, x = Stepper(module), torch.zeros(1, 4)
    assert not torch.equal(stepper(x), stepper(x))


@pytest.mark.parametrize("function", [lambda y: y.cumsum(1), lambda y: y - y.mean(1, keepdim=True)])
def test_a_module_that_mixes_steps_by_itself_is_refused(function):
    with pytest.raises(ValueError, match="only recurra's layers may carry anything from step to step"):
        Stepper(Around(function), 3)(torch.zeros(3, 4))


@each_module
def test_prefill_reset_and_copies(make):
    module = make()
    stepper, x = Stepper(module, 3), draw(module, 3, 5)
    expected, restarted = expected_outputs(module, x), expected_outputs(module, x[:, 3:])
    stepper.prefill(x[:, :3].transpose(0, 1) if make is Denoiser else x[:, :3])
    resumed = Stepper(module, 3)
    resumed.state = stepper.state
    for other in (resumed, copy.copy(stepper), pickle.loads(pickle.dumps(stepper))):
        assert_near(stepped(other, x[:, 3:]), expected[:, 3:])
    stepper.reset([1])
    assert_near(stepped(stepper, x[:, 3:]), torch.stack([expected[0, 3:], restarted[1], expected[2, 3:]]))


def test_an_id_out_of_range_is_refused():
    stepper = Stepper(Tagger(), 2)
    with pytest.raises(ValueError, match="between 0 and 10"):
        stepper(torch.tensor([1, 11]))


class StartsFromItsOwnState(nn.Module):
    """It has no default state, and keeps a running sum that a call of no steps would change."""

    def __init__(self):
        super().__init__()
        self.gru, self.start = recurra.GRU(3, 4, batch_first=True), nn.Parameter(torch.randn(1, 1, 4))

    def initial_state(self, batch_size):
        return self.start.expand(1, batch_size, 4), torch.ones(batch_size, 1, 3)

    def forward(self, x, state):
        sums = state[1] + x.cumsum(1)
        y, h = self.gru(sums, state[0])
        return y, (h, sums[:, -1:])


class WarmGRU(recurra.GRU):
    """The `initial_state` that it inherits is not the one that it starts from."""

    def forward(self, x, state=None, lengths=None):
        return super().forward(x, torch.ones(1, len(x), 4) if state is None else state, lengths)


def test_a_stepper_starts_from_the_modules_own_initial_state():
    x, own, warm = torch.randn(2, 5, 3), StartsFromItsOwnState(), WarmGRU(3, 4, batch_first=True)
    for module, expected in [(own, own(x, own.initial_state(2))[0]), (warm, warm(x)[0])]:
        stepper = recurra.Stepper(module, 2)
        for _ in range(2):
            assert_near(torch.stack([stepper(step) for step in x.unbind(1)], 1), expected)
            stepper.reset([True, True])
