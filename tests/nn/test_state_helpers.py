"""Detaching, moving, selecting and joining rows of any state."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

import recurra
from recurra import detach_state, join_rows, move_state, select_rows
from tests.contract.precision import assert_identical, assert_near
from tests.contract.subjects import MODULES, SUBJECTS, inputs, over


@over(SUBJECTS)
@pytest.mark.parametrize("rows", [[2, 0, 0, 1], torch.tensor([True, False, True])], ids=["order", "mask"])
@torch.no_grad()
def test_selected_rows_are_the_state_of_those_rows(make, rows):
    module = make(bidirectional=True) if make in MODULES.values() else make()
    x = inputs(module)
    found, expected = select_rows(module(x)[1], rows), module(x[rows])[1]
    assert tree_structure(found) == tree_structure(expected)
    assert_near(found, expected)


@over(SUBJECTS)
@torch.no_grad()
def test_joined_states_are_the_state_of_all_their_rows(make):
    module = make(bidirectional=True) if make in MODULES.values() else make()
    x = inputs(module)
    found, expected = join_rows(module(rows)[1] for rows in x.split([1, 0, 2])), module(x)[1]
    assert tree_structure(found) == tree_structure(expected)
    assert_near(found, expected)


def test_dictionaries_are_joined_by_name():
    zero, one = torch.zeros(1, 1), torch.ones(1, 1)
    found = join_rows([{"a": zero, "b": one}, {"b": one, "a": zero}])
    assert found["a"].tolist() == [[0], [0]] and found["b"].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("states", "words"),
    [
        ([], "at least one"),
        (torch.zeros(1, 2, 3), "list of states"),
        ([torch.zeros(2, 3), None], "initial_state"),
        ([torch.zeros(2, 3), torch.zeros(2, 4)], r"state 1 is .*\(B, 4\).*\(B, 3\)"),
        ([torch.zeros(2, 3), torch.zeros(2, 3).double()], "float64.*float32"),
        ([torch.zeros(2, 3), (torch.zeros(2, 3),)], "differ only in their rows"),
    ],
)
def test_states_that_cannot_be_joined(states, words):
    with pytest.raises((TypeError, ValueError), match=words):
        join_rows(states)


@pytest.mark.parametrize("kind", [recurra.GRUCell, recurra.LSTMCell, recurra.XLSTMCell])
def test_rows_of_a_cells_state(kind):
    cell, x = kind(3, 4), torch.randn(4, 3)
    assert_near(select_rows(cell(x), [3, 1]), cell(x[[3, 1]]))
    assert_near(join_rows([cell(x[:1]), cell(x[1:])]), cell(x))


@over(SUBJECTS)
def test_detach_and_move_keep_the_structure(make):
    module = make()
    state = module(inputs(module).requires_grad_())[1]
    detached, moved = detach_state(state), move_state(state, "meta")
    assert tree_structure(detached) == tree_structure(moved) == tree_structure(state)
    assert_identical(detached, state)
    assert tree_leaves(state)[0].requires_grad and not any(field.requires_grad for field in tree_leaves(detached))
    assert all(field.is_meta for field in tree_leaves(moved))


def test_no_state_stays_none_and_containers_may_be_the_users():
    assert detach_state(None) is move_state(None, "cpu") is select_rows(None, [0]) is None
    state = {"encoder": [torch.arange(6.0).view(1, 3, 2)], "step": 4}
    found = select_rows(state, [2])
    assert found["encoder"][0].tolist() == [[[4, 5]]] and found["step"] == 4


def test_rows_must_be_whole_numbers():
    with pytest.raises(ValueError, match=r"row numbers or of booleans, got \[0.5\]"):
        select_rows(torch.zeros(2, 3), [0.5])


def without_names(state):
    return state.detach() if isinstance(state, torch.Tensor) else tuple(map(without_names, state))


@over(SUBJECTS)
@torch.no_grad()
def test_a_state_in_plain_tuples_is_selected_rightly_or_refused(make):
    module = make()
    x, rows = inputs(module, 2), [1, 0]  # As many rows as heads, so that the wrong axis would fit.
    state, expected = without_names(module(x)[1]), module(x[rows])[1]
    try:
        found = select_rows(state, rows)
    except ValueError as error:
        assert "give batch_axis" in str(error)
        found = select_rows(state, rows, batch_axis=int(hasattr(module, "num_layers")))
    assert_near(found, expected)


def test_tensors_that_disagree_on_the_batch_are_refused():
    with pytest.raises(ValueError, match=r"\[3, 9\] rows"):
        select_rows({"state": torch.zeros(1, 3, 4), "context": torch.zeros(3, 9, 4)}, [0])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_a_mask_that_is_not_boolean_is_refused(dtype):
    with pytest.raises(ValueError, match="mask"):
        recurra.Stepper(recurra.GRU(4, 4), 4).reset(torch.tensor([0, 0, 0, 1], dtype=dtype))
