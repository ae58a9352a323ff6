"""Building xLSTM networks and language models."""

import pytest
import torch

import recurra
from recurra import xLSTM
from tests.contract import oracle
from tests.contract.precision import assert_exact, assert_near, in_float64


@pytest.mark.parametrize(
    ("blocks", "ratio", "slstm_at"),
    [(4, "1:0", []), (3, "0:1", [0, 1, 2]), (4, "1:1", [1, 3]), (8, "7:1", [4]), (2, "7:1", [1]), (24, "7:1", [3, 20])],
)
def test_blocks_by_ratio(blocks, ratio, slstm_at):
    with torch.device("meta"):
        network = xLSTM.from_ratio(16, blocks, ratio)
    assert [index for index, block in enumerate(network.blocks) if hasattr(block.mixer, "recurrent")] == slstm_at


@pytest.mark.parametrize("ratio", ["7", "0:0", "1.5:1", "[7:1]"])
def test_a_wrong_ratio_or_size(ratio):
    with pytest.raises(ValueError, match='such as "7:1"'):
        xLSTM.from_ratio(16, 2, ratio)
    with pytest.raises(ValueError, match="'125M', '350M'"):
        xLSTM.from_size(ratio)


# The paper's counts, in millions, for a vocabulary of 50,304.
@pytest.mark.parametrize(
    ("size", "ratio", "millions"),
    [("125M", "1:0", 163.8), ("125M", "7:1", 163.7), ("350M", "1:0", 409.3), ("760M", "1:0", 840.4)],
)
def test_named_sizes_have_the_papers_parameter_counts(size, ratio, millions):
    with torch.device("meta"):
        model = recurra.LanguageModel(50304, xLSTM.from_size(size, ratio))
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(millions, rel=1e-3)


@pytest.mark.parametrize("variant", ["paper", "large"])
def test_a_network_as_initialised_follows_the_equations(backend, variant):
    network = xLSTM(16, 2, slstm_at=[0], num_heads=2, variant=variant)
    assert_exact(network, torch.randn(2, 6, 16), with_state=False)
    assert repr(xLSTM(**network.config)) == repr(network)


@pytest.mark.parametrize("forget_gate", ["sigmoid", "exp"])
def test_forget_gates_start_open_whichever_function_they_apply(forget_gate):
    options = {"num_heads": 2, "forget_gate": forget_gate}
    for bias in (
        recurra.sLSTM(4, 4, **options).bias_ih_l0.view(2, 4, 2)[0, 1],
        recurra.mLSTM(4, 4, **options).layers[0].gates.bias[2:],
        xLSTM(8, 1, **options).blocks[0].mixer.gates.bias[2:],
    ):
        assert_near(oracle.log_forget(bias, forget_gate).exp(), torch.tensor([3.0, 6.0]).sigmoid())


@torch.no_grad()
def test_a_language_model_honours_a_time_first_backbone_and_ignores_padded_ids(backend):
    model, ids = recurra.LanguageModel(9, recurra.LSTM(4, 6, proj_size=4), tie_weights=True), torch.randint(9, (2, 5))
    padding = {"lengths": [5, 2], "resets": ids == ids[0, 2]}
    logits, state = model(torch.cat([ids[:, :2], ids[:, 2:] * torch.tensor([[1], [-100]])], 1), **padding)
    expected, exact_state = oracle.run(*in_float64(model, ids), **padding)
    assert model.head.weight is model.embedding.weight
    assert_near([logits, state], [expected, exact_state])


def test_dropout_keeps_the_mean_and_drops_the_given_share():
    y = xLSTM(8, 1, dropout=0.3).blocks[0].dropout(torch.ones(1001, 333))
    assert float(y.mean()) == pytest.approx(1, abs=0.01)
    assert float((y == 0).float().mean()) == pytest.approx(0.3, abs=0.01)
