"""What the contract is checked on: small batch-first modules with one call, `module(x, state, lengths=, resets=)`."""

import os
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map

import recurra
from recurra import ops
from tests.contract import oracle

# Triton's interpreter takes milliseconds for each step, so it gets fewer and smaller cases.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Peephole(recurra.Cell):
    """It has unit parameters, and a state that starts away from 0."""

    input_terms = recurrent_terms = 4
    state = {"h": 0.25, "c": -0.5}  # noqa: RUF012
    unit_params = {"peep_i": 0.1, "peep_f": 0.2, "peep_o": 0.3}  # noqa: RUF012

    @staticmethod
    def update(x, r, state, unit):
        i = torch.sigmoid(x[0] + r[0] + unit.peep_i * state.c)
        f = torch.sigmoid(x[1] + r[1] + unit.peep_f * state.c)
        c = f * state.c + i * torch.tanh(x[2] + r[2])
        return torch.sigmoid(x[3] + r[3] + unit.peep_o * c) * torch.tanh(c), c


class MinimalGRU(recurra.Cell):
    """It has no recurrent terms."""

    input_terms = 2

    @staticmethod
    def update(x, r, state, unit):
        z = torch.sigmoid(x[0])
        return ((1 - z) * state.h + z * torch.tanh(x[1]),)


class LayerNormLSTM(recurra.Cell):
    input_terms = recurrent_terms = 4
    state = {"h": 0.0, "c": 0.0}  # noqa: RUF012
    unit_params = {"gain": 1.0, "shift": 0.1}  # noqa: RUF012

    @staticmethod
    def update(x, r, state, unit):
        i, f, g, o = (functional.layer_norm(a + b, a.shape[-1:], eps=0.1) for a, b in zip(x, r, strict=True))
        c = torch.sigmoid(f) * state.c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(functional.layer_norm(c, c.shape[-1:], unit.gain, unit.shift, 0.1)), c


class NormalisedGRU(recurra.Cell):
    """It has an RMS norm, a softmax and a mean."""

    input_terms, recurrent_terms = 2, 2

    @staticmethod
    def update(x, r, state, unit):
        keep = torch.softmax(x[0] + r[0], -1)
        candidate = functional.rms_norm(x[1] + r[1] - r[1].mean(-1, keepdim=True), keep.shape[-1:], eps=0.1)
        return (torch.lerp(candidate, state.h, keep),)


class Rolled(recurra.Cell):
    """A unit reads its neighbour, so it cannot be fused."""

    input_terms, recurrent_terms = 2, 1

    @staticmethod
    def update(x, r, state, unit):
        return (torch.tanh((x[1] + r[0]).roll(1, -1)) * torch.sigmoid(x[0]),)


class ScalarOperation(nn.Module):
    """`ops.slstm`, on an input that holds its terms."""

    batch_first = True

    def __init__(self, heads=2, width=3, forget_gate="sigmoid", clip=None):
        super().__init__()
        self.input_size, self.forget_gate, self.clip = heads * 4 * width, forget_gate, clip
        self.r = nn.Parameter(torch.randn(heads, width, 4, width) * 0.5 * width**-0.5)

    def terms(self, x):
        return x.reshape(*x.shape[:-1], self.r.shape[0], 4, self.r.shape[1])

    def gates(self, x):
        """Views of the input gates and the forget gates."""
        return self.terms(x).unbind(-2)[:2]

    def forward(self, x, state=None, **padding):
        h, state = ops.slstm(
            self.terms(x), self.r, state, forget_gate=self.forget_gate, gradient_clip=self.clip, **padding
        )
        return h.flatten(2), state

    def equation(self, x, state):
        return oracle.slstm(self.terms(x), self.r, state, self.forget_gate, self.clip)


class MatrixOperation(nn.Module):
    """`ops.mlstm`, on strided views of an input that holds q, k, v, i and f side by side."""

    batch_first = True

    def __init__(self, heads=2, keys=3, values=5, forget_gate="sigmoid", input_gate="exp"):
        super().__init__()
        self.heads, self.forget_gate, self.input_gate = heads, forget_gate, input_gate
        self.widths = [heads * keys, heads * keys, heads * values, 2 * heads]
        self.input_size = sum(self.widths)

    def gates(self, x):
        return x[..., -2 * self.heads :].chunk(2, -1)

    def forward(self, x, state=None, **padding):
        q, k, v = (t.view(*t.shape[:2], self.heads, t.shape[2] // self.heads) for t in x.split(self.widths, 2)[:3])
        options = {"forget_gate": self.forget_gate, "input_gate": self.input_gate}
        h, state = ops.mlstm(q, k, v, *self.gates(x), state, **options, **padding)
        return h.flatten(2), state

    def equation(self, x, state):
        return oracle.mlstm(*x.split(self.widths, 1), state, self.forget_gate, self.input_gate)


def layer(kind, input_size=5, hidden_size=6, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Rolled.update cannot be fused")
        return kind(input_size, hidden_size, batch_first=True, **options)


@torch.no_grad()
def network(dim=12, num_blocks=1, **options):
    """With every weight in play: the published initialisation leaves many at 0."""
    module = recurra.xLSTM(dim, num_blocks, **{"num_heads": 2, "inner_dim": 16, "ffn_dim": 10, **options})
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.6 * weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.2)
    return module


def own(cell, **options):
    return partial(layer, partial(recurra.Recurrent, cell), **options)


LAYERS = {
    "RNN": partial(layer, recurra.RNN, num_layers=2),
    "RNN-relu": partial(layer, recurra.RNN, nonlinearity="relu", bias=False),
    "GRU": partial(layer, recurra.GRU),
    "LSTM": partial(layer, recurra.LSTM),
    "LSTM-projected": partial(layer, recurra.LSTM, proj_size=4, num_layers=2),
    "sLSTM": partial(layer, recurra.sLSTM, num_heads=2),
    "sLSTM-exp": partial(layer, recurra.sLSTM, forget_gate="exp"),
    "mLSTM": partial(layer, recurra.mLSTM, num_heads=2, key_size=8),
    "mLSTM-exp": partial(layer, recurra.mLSTM, forget_gate="exp", proj_size=4, num_layers=2),
    "mLSTM-sigmoid": partial(layer, recurra.mLSTM, num_heads=2, input_gate="sigmoid"),
    "peephole": own(Peephole, num_heads=2),
    "minimal-GRU": own(MinimalGRU),
    "layer-norm-LSTM": own(LayerNormLSTM, hidden_size=10, num_heads=2),
    "normalised-GRU": own(NormalisedGRU),
    "unfused": own(Rolled, num_heads=2),
}
NETWORKS = {
    "mLSTM-block": network,
    "mLSTM-block-biased": partial(network, bias=True),
    "sLSTM-block": partial(network, slstm_at=[0]),
    "large-block": partial(network, variant="large", bias=True),
    "peephole-block": partial(network, mixer=lambda dim: recurra.Recurrent(Peephole, dim, 6)),
}
OPERATIONS = {
    "ops.slstm": ScalarOperation,
    "ops.slstm-exp": partial(ScalarOperation, forget_gate="exp"),
    "ops.mlstm": MatrixOperation,
    "ops.mlstm-exp": partial(MatrixOperation, forget_gate="exp"),
    "ops.mlstm-sigmoid": partial(MatrixOperation, input_gate="sigmoid"),
}
MODULES = LAYERS | NETWORKS
SUBJECTS = MODULES | OPERATIONS


def over(subjects, interpreted=("GRU", "sLSTM", "mLSTM", "ops.slstm", "ops.mlstm")):
    """Run a test with each of `subjects` as `make`; in the interpreter, with those that are named.

    None names all but mLSTM with a sigmoid input gate, which is applied before the kernels.
    """
    if interpreted is None:
        interpreted = [name for name in subjects if not name.endswith("-sigmoid")]
    names = [name for name in subjects if not INTERPRETED or name in interpreted]
    return pytest.mark.parametrize("make", [subjects[name] for name in names], ids=names)


def inputs(module, batch=3, steps=5):
    x = torch.randn(batch, steps, module.input_size)
    if hasattr(module, "gates"):  # Forget slowly, so that late steps depend on early ones.
        module.gates(x)[1].mul_(0.2).add_(3 if module.forget_gate == "sigmoid" else -0.1)
    return x


@torch.no_grad()
def warm_state(module, batch=3):
    """A state that the module has reached by itself."""
    with recurra.use_backend("reference"):
        weight = next(module.parameters(), torch.zeros(()))
        return tree_map(torch.clone, module(inputs(module, batch, 4).to(weight.dtype))[1])


def flags(x, *places):
    """Resets for `x`, set at the given (row, step) pairs."""
    resets = torch.zeros(x.shape[:2], dtype=torch.bool)
    for place in places:
        resets[place] = True
    return resets


def padded(x, lengths):
    """`x` with NaN for padding."""
    for row, length in zip(x, lengths, strict=True):
        row[length:] = torch.nan
    return x


def in_pieces(module, sizes):
    """A call of `module` that cuts time into pieces and carries the state."""

    def call(x, state):
        outputs = []
        for piece in x.split(sizes, 1):
            y, state = module(piece, state)
            outputs.append(y)
        return torch.cat(outputs, 1), state

    return call
