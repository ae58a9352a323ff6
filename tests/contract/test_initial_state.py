"""`initial_state` is what a call without a state starts from."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

import recurra
from tests.contract.precision import assert_identical, assert_near
from tests.contract.subjects import MODULES, inputs, network, over

SHORT = {f"convolution of {width}": partial(network, 12, 2, slstm_at=[1], conv_width=width) for width in (0, 1)}


@over(MODULES | SHORT, ())
@pytest.mark.parametrize(("dtype", "bidirectional"), [("float32", True), ("float64", False), ("bfloat16", False)])
@torch.no_grad()
def test_it_is_the_state_after_no_steps(make, dtype, bidirectional):
    module = make(bidirectional=bidirectional).to(getattr(torch, dtype))
    x, initial = inputs(module, 3, 2).to(getattr(torch, dtype)), module.initial_state(3)
    untouched = module(x, lengths=[0, 0, 0])[1]
    assert tree_structure(initial) == tree_structure(untouched)
    assert_identical(initial, untouched)
    assert_near(module(x, initial), module(x))
    fields = [field for field in tree_leaves(initial) if field.numel()]
    assert len({field.data_ptr() for field in fields}) == len(fields)


def test_a_language_model_has_its_backbones():
    model = recurra.LanguageModel(5, MODULES["peephole"]())
    assert_identical(model.initial_state(2), model(torch.zeros(2, 1, dtype=torch.int64), lengths=[0, 0])[1])
