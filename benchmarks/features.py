"""What lengths, resets, dropout, zoneout and a cell of one's own cost."""

from functools import partial

import torch
from torch.nn.functional import layer_norm

import recurra
from benchmarks.measure import Result, check_equal, race, train, with_held_out

# (B, T, D), with inputs as wide as the layer.
SHAPES, HELD_OUT = [(16, 128, 128), (8, 256, 64), (32, 64, 256)], [(5, 200, 48), (20, 80, 160)]


def _training(module, x, **padding):
    return train(lambda x: module(x, **padding)[0], x, parameters=list(module.parameters()))


def padding():
    batch, steps, width = 16, 256, 128
    x, resets = torch.randn(batch, steps, width), torch.rand(batch, steps) < 0.02
    modules = {name: getattr(recurra, name)(width, width, batch_first=True) for name in ("GRU", "LSTM")}
    modules |= {
        name: getattr(recurra, name)(width, width, batch_first=True, num_heads=4) for name in ("sLSTM", "mLSTM")
    }
    modules["xLSTM"] = recurra.xLSTM(width, 2, slstm_at=[1])
    cases = {
        "lengths, hardly any padding": {"lengths": steps - torch.arange(batch) % 4},
        "lengths, half of it padding": {"lengths": torch.linspace(0, steps, batch).long()[torch.randperm(batch)]},
        "resets every 50 steps or so": {"resets": resets},
    }
    for name, module in modules.items():
        times = race(dense=_training(module, x), **{case: _training(module, x, **cases[case]) for case in cases})
        for case in cases:
            yield Result(f"Train with {case}", "the dense call", name, times[case], times["dense"])


class Peephole(recurra.Cell):
    input_terms = recurrent_terms = 4
    state = dict.fromkeys("hc", 0.0)
    unit_params = dict.fromkeys(("peep_i", "peep_f", "peep_o"), 0.1)

    def update(x, r, state, unit):
        i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
        c = (f + unit.peep_f * state.c).sigmoid() * state.c + (i + unit.peep_i * state.c).sigmoid() * g.tanh()
        return (o + unit.peep_o * c).sigmoid() * c.tanh(), c


def _python_loop(layer, x):
    state = Peephole.State(*torch.zeros(2, x.shape[1], layer.hidden_size))
    unit, outputs = Peephole.UnitParams(layer.peep_i_l0, layer.peep_f_l0, layer.peep_o_l0), []
    for terms in torch.nn.functional.linear(x, layer.weight_ih_l0, layer.bias_ih_l0):
        recurrent = torch.nn.functional.linear(state.h, layer.weight_hh_l0, layer.bias_hh_l0)
        state = Peephole.State(*Peephole.update(terms.chunk(4, 1), recurrent.chunk(4, 1), state, unit))
        outputs.append(state.h)
    return torch.stack(outputs)


def own_cell():
    layer, x = recurra.Recurrent(Peephole, 64, 64), torch.randn(256, 8, 64)
    check_equal(layer(x)[0], _python_loop(layer, x))
    loop = train(partial(_python_loop, layer), x, parameters=list(layer.parameters()))
    yield Result(
        "A user's cell, train",
        "its Python loop",
        "peephole LSTM (8, 256, 64)",
        *race(ours=_training(layer, x), loop=loop).values(),
    )


class LayerNormLSTM(recurra.Cell):
    input_terms = recurrent_terms = 4
    state = dict.fromkeys("hc", 0.0)
    unit_params = {"gain": 1.0, "shift": 0.0}  # noqa: RUF012

    def update(x, r, state, unit):
        i, f, g, o = (layer_norm(a + b, a.shape[-1:]) for a, b in zip(x, r, strict=True))
        c = f.sigmoid() * state.c + i.sigmoid() * g.tanh()
        return o.sigmoid() * layer_norm(c, c.shape[-1:], unit.gain, unit.shift).tanh(), c


class LayerNormGRU(recurra.Cell):
    input_terms = recurrent_terms = 3

    def update(x, r, state, unit):
        reset, keep = (layer_norm(x[gate] + r[gate], state.h.shape[-1:]).sigmoid() for gate in (0, 1))
        candidate = layer_norm(x[2] + reset * r[2], state.h.shape[-1:]).tanh()
        return (torch.lerp(candidate, state.h, keep),)


def _beside_plain(name, variants):
    """Training with each variant, which is made from the width, beside the plain layer of this name."""
    for (batch, steps, width), held_out in with_held_out(SHAPES, HELD_OUT):
        x, case = torch.randn(steps, batch, width), f"{name} {(batch, steps, width)}"
        contenders = {work: _training(build(width, width), x) for work, build in variants.items()}
        times = race(plain=_training(getattr(recurra, name)(width, width), x), **contenders)
        for work in variants:
            yield Result(f"Train with {work}", "the plain layer", case, times[work], times["plain"], held_out=held_out)


def norms():
    for name, cell in (("LSTM", LayerNormLSTM), ("GRU", LayerNormGRU)):
        yield from _beside_plain(name, {"layer norms in a user's cell": partial(recurra.Recurrent, cell)})


def noise():
    for name in ("LSTM", "GRU", "sLSTM"):
        layer = getattr(recurra, name)
        variants = {"recurrent dropout": partial(layer, recurrent_dropout=0.2), "zoneout": partial(layer, zoneout=0.1)}
        yield from _beside_plain(name, variants)
