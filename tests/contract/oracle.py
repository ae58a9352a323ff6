"""The equations as plain loops, which share no code with the library. They read a module's weights and options.

A recurrence here takes one document (T, width) and one row's state. `by_document` gives lengths, resets and directions
their meaning by running every document alone.
"""

from collections import namedtuple
from functools import partial
from itertools import pairwise
from math import inf

import torch
from torch import sigmoid, tanh
from torch.nn.functional import gelu, layer_norm, linear, logsigmoid, pad, rms_norm, silu
from torch.utils._pytree import tree_leaves, tree_map

import recurra

Scalars = namedtuple("Scalars", "h c n m")
Matrices = namedtuple("Matrices", "c n m")


def by_document(recurrence, x, state, lengths=None, resets=None, reverse=False):
    outputs, finals = [], []
    for row, length in enumerate([x.shape[1]] * len(x) if lengths is None else map(int, lengths)):
        cuts = [] if resets is None else [t for t in range(length) if resets[row, t]]
        documents = [x[row, start:stop] for start, stop in pairwise([0, *(t for t in cuts if t), length])]
        start = None if state is None or (0 in cuts and not reverse) else tree_map(lambda s, row=row: s[row], state)
        pieces = []
        for document in [document.flip(0) for document in reversed(documents)] if reverse else documents:
            y, final = recurrence(document, start)
            pieces.append(y)
            start = None
        y = torch.cat(pieces) + x[row, :0].sum()  # In the graph, even if the row is empty.
        outputs.append(pad(y.flip(0) if reverse else y, (0, 0, 0, x.shape[1] - length)))
        finals.append(final)
    return torch.stack(outputs), stacked(finals)


def stacked(states):
    return tree_map(lambda *fields: torch.stack(fields), *states)


def in_rows(outputs, like):
    return torch.stack(outputs).flatten(1) if outputs else like.new_zeros(0, like.numel())


def log_forget(f, forget_gate):
    return logsigmoid(f) if forget_gate == "sigmoid" else f


def clipped(h, limit):
    h = h.clone()
    if limit and h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    return h


def rnn_step(nonlinearity, x, r, state):
    return (getattr(torch, nonlinearity)(x[0] + r[0]),)


def gru_step(x, r, state):
    reset, z = sigmoid(x[:2] + r[:2])
    return ((1 - z) * tanh(x[2] + reset * r[2]) + z * state[0],)


def lstm_step(x, r, state):
    i, f, g, o = x + r
    c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def slstm_step(forget_gate, x, r, state):
    (i, f, z, o), (_, c, n, m) = x + r, state
    carried = log_forget(f, forget_gate) + m.masked_fill(n == 0, -inf)
    m = torch.maximum(carried, i)
    m = m.masked_fill(m == -inf, 0)
    a, b = (carried - m).exp(), (i - m).exp()
    c, n = a * c + b * tanh(z), a * n + b
    return Scalars(sigmoid(o) * c / n.masked_fill(n == 0, 1), c, n, m)


def slstm(x, r, state, forget_gate, clip=None):
    """x is (T, H, 4, D) and r is (H, D, 4, D)."""
    state, outputs = Scalars(*state or [r.new_zeros(r.shape[:2])] * 4), []
    for terms in x:
        fed_back = torch.einsum("hj,hjgd->ghd", clipped(state.h, clip), r)
        state = slstm_step(forget_gate, terms.transpose(0, 1), fed_back, state)
        outputs.append(state.h)
    return in_rows(outputs, state.h), state


def mlstm(q, k, v, gates, state, forget_gate, input_gate="exp"):
    """The heads lie side by side in the last axis; `gates` holds the input gates and then the forget gates."""
    i, f = gates.chunk(2, 1)
    i, heads, outputs = logsigmoid(i) if input_gate == "sigmoid" else i, i.shape[1], []
    q, k, v = (x.reshape(len(x), heads, x.shape[1] // heads) for x in (q, k, v))
    shape = (heads, k.shape[2], v.shape[2])
    c, n, m = state or (q.new_zeros(shape), q.new_zeros(shape[:2]), q.new_zeros(heads))
    for query, key, value, write, log_f in zip(q / shape[1] ** 0.5, k, v, i, log_forget(f, forget_gate), strict=True):
        carried = log_f + m
        m = torch.maximum(carried, write).clamp(min=0).detach()
        a, b = (carried - m).exp()[:, None], (write - m).exp()[:, None]
        c, n = a[..., None] * c + (b * key)[..., None] * value[:, None], a * n + b * key
        divisor = torch.maximum((query * n).sum(1).abs(), (-m).exp()) + 1e-6
        outputs.append((query[..., None] * c).sum(1) / divisor[:, None])
    return in_rows(outputs, c[:, 0]), Matrices(c, n, m)


def _step_of(layer, weight):
    if isinstance(layer, recurra.RNN):
        return partial(rnn_step, layer.nonlinearity)
    if isinstance(layer, recurra.sLSTM):
        return partial(slstm_step, layer.forget_gate)
    if isinstance(layer, recurra.GRU | recurra.LSTM):
        return gru_step if isinstance(layer, recurra.GRU) else lstm_step
    cell = layer.cell  # A user's cell is its own equation, for one head.

    def step(x, r, state):
        def head(index):
            x_h, r_h, state_h, units = (
                [value.chunk(layer.num_heads)[index] for value in values]
                for values in (x, r, state, map(weight, cell.unit_params))
            )
            return tree_leaves(cell.update(x_h, r_h, cell.State(*state_h), cell.UnitParams(*units)))

        return [torch.cat(parts) for parts in zip(*map(head, range(layer.num_heads)), strict=True)]

    return step


def _initial_values(layer):
    if isinstance(layer, torch.nn.RNNBase):
        return [0] * (2 if isinstance(layer, recurra.LSTM) else 1)
    return layer.cell.state.values()


def cell_direction(layer, index, x, state, weights=None):
    number, backward = divmod(index, 1 + layer.bidirectional)
    heads, hidden, outputs = getattr(layer, "num_heads", 1), layer.hidden_size, []

    def weight(name):
        name = f"{name}_l{number}{'_reverse' * backward}"
        return (weights or {}).get(name, getattr(layer, name, None))

    def by_term(values):
        return values.view(heads, -1, hidden // heads).transpose(0, 1).flatten(1)

    if state is None:
        state = [x.new_full((hidden,), value) for value in _initial_values(layer)]
        state[0] = state[0][: layer.proj_size or hidden]
    step, blocks = _step_of(layer, weight), weight("weight_hh")
    dense = None if blocks is None else torch.block_diag(*blocks.chunk(heads))
    for terms in linear(x, weight("weight_ih"), weight("bias_ih")):
        h = clipped(state[0], getattr(layer, "gradient_clip", None))
        h, *rest = step(by_term(terms), () if dense is None else by_term(linear(h, dense, weight("bias_hh"))), state)
        state = [weight("weight_hr") @ h if layer.proj_size else h, *rest]
        outputs.append(state[0])
    return in_rows(outputs, state[0]), Scalars(*state) if isinstance(layer, recurra.sLSTM) else tuple(state)


def dense(part, x):
    return linear(x, part.weight, part.bias)


def _mlstm_direction(layer, index, x, state):
    w = layer.layers[index]
    q, k, v, gates = (dense(part, x) for part in (w.q, w.k, w.v, w.gates))
    h, state = mlstm(q, k, v, gates, state, layer.forget_gate, layer.input_gate)
    y = sigmoid(dense(w.output_gate, x)) * h
    return dense(w.projection, y) if layer.proj_size else y, state


def _layer(layer, x, state, lengths, resets):
    direction = _mlstm_direction if isinstance(layer, recurra.mLSTM) else cell_direction
    state, finals = (state,) if isinstance(state, torch.Tensor) else state, []
    for _ in range(layer.num_layers):
        outputs = []
        for reverse in (False, True)[: 1 + layer.bidirectional]:
            start = state and [field[len(finals)] for field in state]
            y, final = by_document(partial(direction, layer, len(finals)), x, start, lengths, resets, reverse)
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x, stacked(finals)


def blockwise(part, x):
    return linear(x, torch.block_diag(*part.weight), part.bias)


def norm(part, x, eps, groups=1, function=layer_norm):
    y = torch.cat([function(piece, piece.shape[-1:], eps=eps) for piece in x.chunk(groups, -1)], -1) * part.weight
    return y if part.bias is None else y + part.bias


def convolve(part, x, history):
    past = part.weight.shape[1] - 1
    inputs = torch.cat([x.new_zeros(past, x.shape[1]) if history is None else history, x])
    outputs = [(inputs[t : t + past + 1] * part.weight.T).sum(0) + part.bias for t in range(len(x))]
    return silu(in_rows(outputs, part.bias)), inputs[len(x) :]


def _gates(config):
    return config["forget_gate"], config["input_gate"]


def _paper_mlstm(config, w, x, state):
    memory, history = state or (None, None)
    u = dense(w.up, x)
    c, history = convolve(w.conv, u, history) if config["conv_width"] else (silu(u), u[:0])
    q, k, v = blockwise(w.q, c), blockwise(w.k, c), blockwise(w.v, u)
    h, memory = mlstm(q, k, v, dense(w.gates, torch.cat([q, k, v], 1)), memory, *_gates(config))
    y = (norm(w.head_norm, h, config["norm_eps"], config["num_heads"]) + w.skip * c) * silu(dense(w.up_gate, x))
    return dense(w.down, y), (memory, history)


def _large_mlstm(config, w, x, state):
    gates = 15 * tanh(dense(w.gates, x) / 15)
    h, state = mlstm(dense(w.q, x), dense(w.k, x), dense(w.v, x), gates, state, *_gates(config))
    y = sigmoid(dense(w.output_gate, x)) * norm(w.head_norm, h, config["norm_eps"], config["num_heads"])
    return dense(w.down, y), state


def _paper_slstm(config, w, x, state):
    (memory, history), (heads, width) = state or (None, None), w.recurrent.shape[:2]
    c, history = convolve(w.conv, x, history) if config["conv_width"] else (x, x[:0])
    pairs = [
        blockwise(part, source).view(len(x), heads, 2, width) for part, source in [(w.if_gates, c), (w.zo_gates, x)]
    ]
    h, memory = slstm(torch.cat(pairs, 2), w.recurrent, memory, config["forget_gate"], config["gradient_clip"])
    return norm(w.head_norm, h, config["norm_eps"], heads), (memory, history)


def _layer_mixer(w, x, state, lengths, resets, reverse=False):
    """The mixer is a layer of one direction, whose state has its rows on axis 1."""

    def document(x, start):
        y, final = _layer(w.layer, x[None], start and tree_map(lambda s: s[:, None], start[0]), None, None)
        return y[0] if w.down is None else dense(w.down, y[0]), (tree_map(lambda s: s[:, 0], final),)

    def swapped(state):
        return state and tree_map(lambda s: s.transpose(0, 1), state)

    y, final = by_document(document, x, swapped(state), lengths, resets, reverse)
    return y, swapped(final)


def _mix(function, w, *arguments):
    return _layer_mixer(w, *arguments) if hasattr(w, "layer") else by_document(partial(function, w), *arguments)


def _without_padding(x, lengths):
    if lengths is None:
        return x
    return torch.stack([pad(row[:n], (0, 0, 0, len(row) - n)) for row, n in zip(x, map(int, lengths), strict=True)])


def _network(network, x, state, lengths, resets):
    config, finals, x = network.config, [], _without_padding(x, lengths)
    large = config["variant"] == "large"
    stream_norm = partial(norm, eps=config["norm_eps"], function=rms_norm if large else layer_norm)
    for index, (block, start) in enumerate(zip(network.blocks, state or [None] * len(network.blocks), strict=True)):
        scalar = index in config["slstm_at"]
        mix = partial(_paper_slstm if scalar else _large_mlstm if large else _paper_mlstm, config)
        ahead, behind = (start or (None, None)) if config["bidirectional"] else (start, None)
        normed = stream_norm(block.norm, x)
        y, final = _mix(mix, block.mixer, normed, ahead, lengths, resets)
        if config["bidirectional"]:
            back, behind = _mix(mix, block.reverse_mixer, normed, behind, lengths, resets, True)
            y, final = y + back, (final, behind)
        x = x + y
        finals.append(final)
        if scalar or large or hasattr(block.mixer, "layer"):
            u, w = stream_norm(block.ffn_norm, x), block.ffn
            x = x + dense(w.down, (silu if large else gelu)(dense(w.up_gate, u)) * dense(w.up, u))
    return _without_padding(stream_norm(network.norm, x), lengths), tuple(finals)


def run(module, x, state=None, *, lengths=None, resets=None):
    """What `module(x, state, ...)` should return, for batch-first `x`."""
    if hasattr(module, "equation"):
        return by_document(module.equation, x, state, lengths, resets)
    if isinstance(module, recurra.LanguageModel):
        y, state = run(module.backbone, module.embedding.weight[x], state, lengths=lengths, resets=resets)
        logits, cap = dense(module.head, y), module.config["logit_cap"]
        return cap * tanh(logits / cap) if cap else logits, state
    return (_network if isinstance(module, recurra.xLSTM) else _layer)(module, x, state, lengths, resets)
