"""Any shape, any layout."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from tests.contract.precision import assert_exact, assert_identical, assert_near
from tests.contract.subjects import (
    INTERPRETED,
    LAYERS,
    MODULES,
    SUBJECTS,
    MatrixOperation,
    ScalarOperation,
    flags,
    in_pieces,
    inputs,
    over,
    padded,
    warm_state,
)

RECURRENCES = {"ops.slstm": ScalarOperation, "ops.mlstm": MatrixOperation}
SEEDED = settings(
    max_examples=3 if INTERPRETED else 6,
    phases=[Phase.generate, Phase.shrink],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@over(RECURRENCES | {"GRU": LAYERS["GRU"]}, ("ops.mlstm",))
@pytest.mark.parametrize("steps", [1, 63, 64, 65, 956])
def test_lengths_around_the_chunks(make, steps):
    module = make()
    assert_exact(module, inputs(module, 1, steps), warm_state(module, 1))


@pytest.mark.parametrize("width", [1, 4, 12, 100])
@over(RECURRENCES)
def test_head_widths(make, width):
    module = make(2, width) if make is ScalarOperation else make(2, width, width)
    assert_exact(module, inputs(module, 2, 3 if make is ScalarOperation else 70), warm_state(module, 2))


@pytest.mark.parametrize(("keys", "values"), [(1, 33), (17, 2), (130, 140)][: 2 if INTERPRETED else 3])
def test_keys_and_values_of_unequal_widths(keys, values):
    module = MatrixOperation(1, keys, values)
    x = inputs(module, 2, 131)
    assert_exact(module, x, lengths=[131, 64], resets=flags(x, (0, 64), (0, 100), (1, 63)))


@over(LAYERS, ("LSTM",))
def test_more_rows_and_units_than_any_tile(make):
    module, batch = make(input_size=37, hidden_size=70), 27
    x = inputs(module, batch, 3)
    assert_exact(module, x, lengths=[3 - row % 4 for row in range(batch)])


@over(SUBJECTS, None)
@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (2, 0)])
def test_no_rows_or_no_steps(make, batch, steps):
    module = make()
    x, state = inputs(module, batch, steps).requires_grad_(), warm_state(module, batch)
    for padding in ({}, {"lengths": [0] * batch, "resets": flags(x)}):
        y, final = module(x, state, **padding)
        assert y.shape[:2] == (batch, steps)
        assert_identical(final, state)
        y.sum().backward()


def scattered(x):
    """The same values, with no axis adjacent in memory."""
    return torch.stack([x.movedim(0, -1)] * 2, -1)[..., 0].movedim(-1, 0)


@over(SUBJECTS)
@pytest.mark.parametrize("steps", [1, 3])
def test_strided_inputs_states_and_weights(make, steps):
    module = make()
    x, state = inputs(module, steps=steps), warm_state(module)
    for weight in module.parameters():
        weight.data = scattered(weight.data)
    assert_exact(
        module, scattered(x), tree_map(scattered, state), resets=scattered(flags(x, (1, 1))) if steps > 1 else None
    )


@over(SUBJECTS)
@pytest.mark.parametrize("steps", [1, 2])
def test_broadcast_inputs_and_gradients(make, steps):
    module, gradients = make(), []
    x = inputs(module, 1, 1).expand(3, steps, -1)
    for source in (x.requires_grad_(), x.detach().contiguous().requires_grad_()):
        y = module(source)[0]
        incoming = torch.tensor(0.5).expand_as(y)
        gradients.append(torch.autograd.grad(y, source, incoming.contiguous() if gradients else incoming))
    assert_near(*gradients)


@over(LAYERS)
def test_time_first(make):
    module = make(bidirectional=True)

    def time_first(x, state, lengths, resets):
        module.batch_first = False
        y, state = module(x.transpose(0, 1).contiguous(), state, lengths=lengths, resets=resets.T.contiguous())
        module.batch_first = True
        return y.transpose(0, 1), state

    x = inputs(module, 2, 3)
    assert_exact(module, x, warm_state(module, 2), time_first, lengths=[2, 3], resets=flags(x, (1, 1)))


@over(SUBJECTS, ("ops.mlstm",))
def test_what_is_kept_for_the_backward_pass_is_linear_in_time(make):
    def kept(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
            module(inputs(module, 1, steps).requires_grad_())
        return sum(sizes)

    module = make()
    assert kept(128) <= 2.05 * kept(64)


@st.composite
def paddings(draw, batch, steps):
    options = {}
    if draw(st.booleans()):
        options["lengths"] = draw(st.lists(st.integers(0, steps), min_size=batch, max_size=batch))
    if draw(st.booleans()):
        options["places"] = draw(st.lists(st.tuples(st.integers(0, batch - 1), st.integers(0, steps - 1)), max_size=6))
    return options


def working_dtype(backend):
    """A random case may be ill-conditioned. Kernels are then held to the reference, which runs here in float64."""
    return torch.float64 if backend == "reference" else torch.float32


@over(MODULES, ("peephole", "mLSTM"))
@SEEDED
@given(data=st.data(), batch=st.integers(1, 4), steps=st.integers(1, 8), width=st.integers(3, 19))
def test_any_shape_lengths_and_resets(backend, make, data, batch, steps, width):
    torch.manual_seed(width)
    sizes = {"hidden_size": 2 * width} if make in LAYERS.values() else {"dim": 4 * width}
    module = make(bidirectional=data.draw(st.booleans()), **sizes).to(working_dtype(backend))
    x, padding = inputs(module, batch, steps).to(working_dtype(backend)), data.draw(paddings(batch, steps))
    if "places" in padding:
        padding["resets"] = flags(x, *padding.pop("places"))
    state = warm_state(module, batch) if data.draw(st.booleans()) else None
    assert_exact(module, padded(x, padding.get("lengths", [steps] * batch)), state, **padding)


@over(SUBJECTS, ("sLSTM", "ops.mlstm"))
@SEEDED
@given(sizes=st.lists(st.integers(0, 4), min_size=2, max_size=4).filter(any))
def test_any_split(backend, make, sizes):
    torch.manual_seed(sum(sizes))
    module = make().to(working_dtype(backend))
    x = inputs(module, 2, sum(sizes)).to(working_dtype(backend))
    assert_exact(module, x, call=in_pieces(module, sizes))
