"""What lengths, resets and a cell of one's own cost."""

from functools import partial

import torch

import recurra
from benchmarks.measure import Result, check_equal, race, train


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
