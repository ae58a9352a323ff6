"""Outputs, states and gradients are those of the equations, at every precision."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import recurra
from tests.contract import oracle
from tests.contract.precision import (
    TOLERANCES,
    assert_exact,
    assert_exact_inference,
    assert_identical,
    assert_near,
    in_float64,
    results,
)
from tests.contract.subjects import (
    LAYERS,
    MODULES,
    NETWORKS,
    OPERATIONS,
    SUBJECTS,
    ScalarOperation,
    flags,
    inputs,
    network,
    over,
    warm_state,
)

STABILISED = {name: make for name, make in SUBJECTS.items() if name.startswith(("sLSTM", "mLSTM", "large", "ops"))}


@over(SUBJECTS, None)
def test_from_no_state(make):
    module = make()
    assert_exact(module, inputs(module, steps=3))


@over(SUBJECTS)
def test_from_a_given_state(make):
    module = make()
    assert_exact(module, inputs(module), warm_state(module))


@over(SUBJECTS, None)
@pytest.mark.parametrize("steps", [1, 3])
def test_without_gradients(make, steps):
    module = make()
    assert_exact_inference(module, inputs(module, steps=steps), warm_state(module))


@over(MODULES)
def test_both_directions(make):
    module = make(bidirectional=True)
    assert_exact(module, inputs(module), warm_state(module))


@pytest.mark.parametrize("options", [{}, {"variant": "large", "forget_gate": "exp"}], ids=["paper", "large"])
def test_a_language_model_on_mixed_blocks(options):
    model = recurra.LanguageModel(11, network(num_blocks=2, slstm_at=[1], **options), logit_cap=3.0)
    ids = torch.randint(11, (2, 5))
    assert_exact(model, ids, lengths=[5, 3], resets=flags(ids, (0, 2)))


@pytest.mark.parametrize(
    "make",
    [
        partial(ScalarOperation, clip=0.05),
        partial(LAYERS["sLSTM"], gradient_clip=0.05, bidirectional=True),
        partial(NETWORKS["sLSTM-block"], gradient_clip=0.05),
    ],
    ids=["operation", "layer", "block"],
)
def test_the_gradient_through_the_recurrent_weights_can_be_clipped(make):
    module = make()
    x = inputs(module)
    clipped = assert_exact(module, x, warm_state(module))
    assert clipped["gradient of state 0"].abs().max() == pytest.approx(0.05)


@over(SUBJECTS, ())
def test_float64_runs_the_reference(make):
    module = make().double()
    x = inputs(module).double()
    found = assert_exact(module, x)
    with recurra.use_backend("reference"):
        assert_identical(found, results(module, x))


def has_mlstm(module):
    """Its output hardly depends on the query's length, so in 16 bits rounding dominates the gradient of the query."""
    return any(hasattr(part, "q") for part in module.modules())


@over(SUBJECTS, ("GRU", "sLSTM", "ops.mlstm"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_sixteen_bits(make, dtype):
    module = make().to(dtype)
    found = assert_exact(module, inputs(module).to(dtype), warm_state(module), ill_conditioned=has_mlstm(module))
    assert found["output 0"].dtype == found["gradient of x"].dtype == dtype


@over(SUBJECTS)
def test_autocast(make):
    module = make().bfloat16().float()
    assert_exact(module, inputs(module).bfloat16().float(), autocast=True, ill_conditioned=has_mlstm(module))


@over(STABILISED)
@torch.no_grad()
def test_stabilised_states_stay_in_float32(make):
    module = make()
    x = inputs(module, steps=2)
    with torch.autocast(x.device.type, torch.bfloat16):
        states = [module(x, module(x)[1])[1]]
    states += [module.to(dtype)(x.to(dtype))[1] for dtype in (torch.bfloat16, torch.float16)]
    assert {field.dtype for field in tree_leaves(states)} == {torch.float32}


@over(OPERATIONS)
def test_the_state_alone_may_be_differentiated(make):
    def memory_alone(function, x, state):
        final = function(x, state)[1]
        return final.c, ()

    module = make()
    x, (exact,) = inputs(module), in_float64(module)
    found = results(module, x, call=partial(memory_alone, module))
    expected = results(exact, x.double(), call=partial(memory_alone, partial(oracle.run, exact)))
    assert_near(found, expected, TOLERANCES[torch.float32][1])


@over(MODULES)
@pytest.mark.parametrize("steps", [1, 2])
def test_frozen_weights_leave_the_other_gradients_as_they_were(make, steps):
    module = make()
    x = inputs(module, steps=steps)
    for parity in (0, 1):
        for index, weight in enumerate(module.parameters()):
            weight.requires_grad_(index % 2 == parity)
        assert_exact(module, x)
