"""Any layer as the mixer of a block."""

import json
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, layer_norm
from torch.utils._pytree import tree_leaves

import recurra
from recurra import Block, Stepper, join_rows, select_rows, xLSTM
from recurra.errors import InputError
from tests.contract.precision import assert_identical, assert_near
from tests.contract.subjects import MinimalGRU, Peephole, flags, padded
from tests.nn.test_stepper import count_operations, stepped

DIM = 8


class Delayed(nn.Module):
    """A user's layer: a GRU that also hears the input of two steps ago. Its state has rows on two different axes."""

    input_size, output_size, batch_first = DIM, 5, True

    def __init__(self, dim=DIM):
        super().__init__()
        self.gru = recurra.GRU(dim, self.output_size, batch_first=True)

    def forward(self, x, state=None, lengths=None, resets=None):
        recent, h = (x.new_zeros(len(x), 2, DIM), None) if state is None else state
        heard = []
        for t, step in enumerate(x.unbind(1)):
            if resets is not None:
                recent = recent * ~resets[:, t, None, None]
            heard.append(step + recent[:, 0])
            shifted = torch.stack([recent[:, 1], step], 1)
            recent = (
                shifted if lengths is None else shifted.where((t < torch.as_tensor(lengths))[:, None, None], recent)
            )
        y, h = self.gru(torch.stack(heard, 1), h, lengths=lengths, resets=resets)
        return y, (recent, h)


OURS = {
    "GRU": lambda dim: recurra.GRU(dim, dim),
    "LSTM": lambda dim: recurra.LSTM(dim, 6, num_layers=2, batch_first=True),
    "mLSTM": lambda dim: recurra.mLSTM(dim, dim, num_heads=2, input_gate="sigmoid"),
    "own cell": lambda dim: recurra.Recurrent(Peephole, dim, 2 * dim),
    "network": lambda dim: xLSTM(dim, 1, num_heads=2, inner_dim=8),
}
over_ours = pytest.mark.parametrize("make", OURS.values(), ids=OURS)
over_mixers = pytest.mark.parametrize("make", [*OURS.values(), Delayed], ids=[*OURS, "own module"])


def mixed(make, **options):
    """Four like states in a plain tuple are what an sLSTM's looks like without its names."""
    return xLSTM(DIM, 4, mixer=make, ffn_dim=6, **options)


def alone(mixer, x):
    """The mixer's outputs for one document (T, DIM)."""
    layer, axis = mixer.layer, 0 if mixer.layer.batch_first else 1
    y = layer(x.unsqueeze(axis))[0].squeeze(axis)
    return y if layer.output_size == DIM else y @ mixer.down.weight.T


def by_hand(block, x):
    normed = layer_norm(x, [DIM])
    x = x + alone(block.mixer, normed) + alone(block.reverse_mixer, normed.flip(0)).flip(0)
    normed, ffn = layer_norm(x, [DIM]), block.ffn
    return x + (gelu(normed @ ffn.up_gate.weight.T) * (normed @ ffn.up.weight.T)) @ ffn.down.weight.T


@over_mixers
def test_a_block_runs_each_document_alone_in_both_directions(make):
    block, lengths = Block(make(DIM), make(DIM), ffn_dim=6), [6, 0, 4]
    x = padded(torch.randn(3, 6, DIM), lengths).requires_grad_()
    found = block(x, lengths=lengths, resets=flags(x, (0, 2)))[0]
    expected = torch.zeros_like(x)
    for row, steps in [(0, slice(0, 2)), (0, slice(2, 6)), (2, slice(0, 4))]:
        expected[row, steps] = by_hand(block, x[row, steps])
    assert_near(found, expected)
    sources = [x, next(block.mixer.layer.parameters())]
    assert_near(*(torch.autograd.grad(y.square().sum(), sources) for y in (found, expected)), 1e-4)


@over_mixers
@pytest.mark.parametrize("bidirectional", [False, True])
@torch.no_grad()
def test_rows_of_the_state_are_selected_and_joined(make, bidirectional):
    network, x = mixed(make, bidirectional=bidirectional), torch.randn(2, 5, DIM)  # As many rows as steps of delay.
    state = join_rows([network.initial_state(1), select_rows(network(x)[1], [1, 0])])
    following = torch.randn(3, 2, DIM)
    expected = [network(following[:1])[0], network(following[1:], network(x[[1, 0]])[1])[0]]
    assert_near(network(following, state)[0], torch.cat(expected))


@over_mixers
@pytest.mark.parametrize("build", [partial(mixed, slstm_at=[1]), lambda make: Block(make(DIM))], ids=["xLSTM", "Block"])
@torch.no_grad()
def test_a_step_is_one_plan(monkeypatch, make, build):
    module, x = build(make), torch.randn(2, 6, DIM)
    expected, stepper = module(x, resets=flags(x, (1, 3)))[0], Stepper(module, 2)
    start = stepper.prefill(x[:, :3])
    stepper.reset([1])
    calls = count_operations(monkeypatch)
    assert_near(torch.cat([start, stepped(stepper, x[:, 3:])], 1), expected)
    assert not calls


def test_only_the_chosen_blocks_get_the_mixer_and_the_network_can_be_pickled():
    network = xLSTM(DIM, 3, slstm_at=[0], mixer={2: OURS["GRU"]}, num_heads=2)
    assert [type(block.mixer).__name__ for block in network.blocks] == ["sLSTMMixer", "mLSTMMixer", "LayerMixer"]
    assert all(isinstance(block, Block) for block in network.blocks)
    x = torch.randn(2, 3, DIM)
    assert_identical(pickle.loads(pickle.dumps(network))(x), network(x))


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments)


@torch.no_grad()
def test_a_networks_blocks_can_be_replaced_or_wrapped():
    network, x = xLSTM(DIM, 2), torch.randn(2, 3, DIM)
    network.blocks[0], network.blocks[1] = Block(recurra.GRU(DIM, DIM)), Wrapped(network.blocks[1])
    assert_near(stepped(Stepper(network, 2), x), network(x)[0])


def test_a_network_without_mlstm_blocks_need_not_divide_into_heads():
    assert Block(recurra.GRU(7, 7), variant="large")(torch.randn(1, 2, 7))[0].shape == (1, 2, 7)


@over_ours
@pytest.mark.parametrize(
    "build",
    [
        lambda make: Block(make(DIM), OURS["GRU"](DIM), variant="large", ffn_dim=6, bias=True),
        lambda make: mixed({0: make, 3: OURS["LSTM"]}, slstm_at=[1], bidirectional=True, input_gate="sigmoid"),
        lambda make: recurra.LanguageModel(9, mixed(make)),
    ],
    ids=["Block", "xLSTM", "LanguageModel"],
)
def test_saving(tmp_path, make, build):
    model = build(make).eval()
    x = torch.randint(9, (2, 4)) if isinstance(model, recurra.LanguageModel) else torch.randn(2, 4, DIM)
    recurra.save(model, tmp_path)
    assert_identical(recurra.load(tmp_path, cell=Peephole)(x), model(x))


class MinimalTwin(MinimalGRU):
    """It declares what `MinimalGRU` does, so only its name tells them apart."""

    @staticmethod
    def update(x, r, state, unit):
        return (0.5 * state.h + x[0] * x[1],)


def of_cells(*cells):
    makers = {index: lambda dim, cell=cell: recurra.Recurrent(cell, dim, dim) for index, cell in enumerate(cells)}
    return xLSTM(DIM, len(cells), mixer=makers, ffn_dim=0).eval()


def test_several_cells_are_matched_by_name(tmp_path):
    network, x = of_cells(MinimalGRU, MinimalTwin, MinimalGRU), torch.randn(2, 3, DIM)
    recurra.save(network, tmp_path)
    assert_identical(recurra.load(tmp_path, cell=[MinimalTwin, MinimalGRU])(x), network(x))
    for too_few in (MinimalGRU, MinimalTwin, [MinimalGRU, Peephole]):
        with pytest.raises(InputError, match=r"cell=\[MinimalGRU, MinimalTwin\]"):
            recurra.load(tmp_path, cell=too_few)
    with pytest.raises(TypeError, match=r"subclass of recurra\.Cell"):
        recurra.load(tmp_path, cell="MinimalGRU")


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    altered = mixed(OURS["GRU"])
    altered.blocks[1].mixer.layer = recurra.GRU(DIM, 5)
    for model, words in [
        (of_cells(MinimalGRU, type("MinimalGRU", (MinimalTwin,), {})), "two different cells are called MinimalGRU"),
        (Block(Delayed()), "cannot save a .*Delayed.*state_dict"),
        (altered, "altered"),
    ]:
        with pytest.raises(InputError, match=words):
            recurra.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mixers", [{"9": []}, {"0": []}, {"first": []}, {"0": 3}, {"0": [{"kind": "GRU"}]}, []])
def test_a_damaged_description_of_the_mixers_is_refused(tmp_path, mixers):
    recurra.save(mixed(OURS["GRU"]), tmp_path)
    description = json.loads((tmp_path / "config.json").read_text())
    description["config"]["mixers"] = mixers
    (tmp_path / "config.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match="config"):
        recurra.load(tmp_path)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: Block(nn.GRU(4, 4)), "output_size.*from_torch"),
        (lambda: Block(recurra.GRU(4, 4), recurra.GRU(5, 4)), "input_size.*4, got 5"),
        (lambda: xLSTM(4, 2, mixer=recurra.GRU(4, 4)), "function that makes one.*got a GRU"),
        (lambda: xLSTM(4, 2, mixer={2: OURS["GRU"]}), r"\[0, 1\].*got 2"),
        (lambda: xLSTM(4, 2, mixer={1: OURS["GRU"]}, slstm_at=[1]), r"\[0\].*got 1"),
        (lambda: xLSTM(4, 2, input_gate="tanh"), "'exp', 'sigmoid'.*'tanh'"),
        (lambda: Block(recurra.GRU(4, 4))(torch.randn(2, 3, 5)), r"\(B, T, 4\)"),
        (lambda: Block(recurra.GRU(4, 4))(torch.randn(2, 3, 4), torch.zeros(1, 2, 4)), r"must hold \(layer,\)"),
        (lambda: Stepper(Block(recurra.GRU(4, 2, bidirectional=True))), "bidirectional"),
        (lambda: Stepper(Block(recurra.GRU(4, 4), recurra.GRU(4, 4))), "bidirectional"),
    ],
)
def test_misuse(misuse, words):
    with pytest.raises((TypeError, ValueError), match=words):
        misuse()


def test_a_block_is_exported_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    network, x = xLSTM(DIM, 2, mixer={0: OURS["GRU"]}, ffn_dim=6, input_gate="sigmoid"), torch.randn(3, 4, DIM)
    recurra.export_onnx(network, tmp_path / "step.onnx")
    session = runtime.InferenceSession(tmp_path / "step.onnx")
    names, state = (
        [item.name for item in session.get_inputs()],
        [f.numpy() for f in tree_leaves(network.initial_state(3))],
    )
    for step in x.unbind(1):
        y, *state = session.run(None, dict(zip(names, [step.numpy(), *state], strict=True)))
    assert_near(torch.from_numpy(y), network(x)[0][:, -1])
