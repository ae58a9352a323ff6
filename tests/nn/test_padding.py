import numpy as np
import pytest
import torch

import recurra

ALONE = {"mean": lambda row: row.mean(0), "max": lambda row: row.amax(0), "last": lambda row: row[-1]}


def test_pad_takes_lists_arrays_and_tensors():
    batch, lengths = recurra.pad([[], [1, 2, 3], np.arange(2)[::-1], torch.tensor([7])], -1)
    assert batch.tolist() == [[-1, -1, -1], [1, 2, 3], [1, 0, -1], [7, -1, -1]]
    assert batch.dtype == torch.int64
    assert lengths.tolist() == [0, 3, 2, 1]


def test_pad_keeps_fractions_that_follow_whole_numbers():
    assert recurra.pad([[1], [0.5, 2]])[0].tolist() == [[1, 0], [0.5, 2]]


def test_pad_passes_gradients():
    row = torch.ones(2, 3, requires_grad=True)
    recurra.pad([torch.ones(4, 3), row])[0].sum().backward()
    assert row.grad.eq(1).all()


@pytest.mark.parametrize(
    ("sequences", "message"),
    [([], "at least one"), ([1, 2], "sequence 0"), ([np.ones((2, 3)), np.ones((2, 1))], r"sequence 1 .*\(2, 1\)")],
)
def test_pad_refuses(sequences, message):
    with pytest.raises(ValueError, match=message):
        recurra.pad(sequences)


@pytest.mark.parametrize("mode", ALONE)
def test_pool_equals_each_row_alone(mode):
    rows = [(torch.randn(steps, 3) - 5).requires_grad_() for steps in (4, 1, 6)]
    y, lengths = recurra.pad([*rows, torch.ones(0, 3)], torch.nan)
    found, expected = recurra.pool(y, lengths, mode), torch.stack([*map(ALONE[mode], rows), torch.zeros(3)])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(pooled.square().sum(), rows) for pooled in (found, expected)))
    torch.testing.assert_close(recurra.pool(rows[0][None], mode=mode)[0], expected[0])
    assert recurra.pool(torch.ones(2, 0, 3), mode=mode).tolist() == [[0] * 3] * 2


def test_a_long_mean_does_not_overflow_float16():
    assert recurra.pool(torch.full((1, 1000, 1), 100.0, dtype=torch.float16)).item() == 100


def test_pool_refuses():
    with pytest.raises(ValueError, match="between 0 and 3"):
        recurra.pool(torch.ones(1, 3, 2), [4])
    with pytest.raises(ValueError, match="mode must be"):
        recurra.pool(torch.ones(1, 3, 2), mode="median")


@pytest.mark.parametrize("shuffle", [False, True])
def test_groups_hold_every_sequence_once_with_little_padding(shuffle):
    lengths = [*np.random.default_rng(0).integers(0, 30, 500).tolist(), 1000]
    groups = recurra.group_by_length(lengths, 200, shuffle=shuffle)
    assert sorted(index for group in groups for index in group) == list(range(501))
    padded = [len(group) * max(lengths[index] for index in group) for group in groups]
    assert all(size <= 200 or group == [500] for size, group in zip(padded, groups, strict=True))
    assert sum(padded) < 1.1 * sum(lengths)
    assert len(groups) < 1.2 * sum(lengths[:-1]) / 200 + 2
    assert (groups != recurra.group_by_length(lengths, 200, shuffle=shuffle)) == shuffle
    assert recurra.group_by_length([], 200, shuffle=shuffle) == []


def test_time_first_sequences_are_padded_and_pooled_on_request_and_never_by_mistake():
    layer, rows = recurra.GRU(3, 4), [torch.randn(2, 3), torch.randn(1, 3)]
    x, lengths = recurra.pad(rows, batch_first=False)
    y = layer(x, lengths=lengths)[0]
    expected = torch.stack([layer(row)[0].mean(0) for row in rows])
    torch.testing.assert_close(recurra.pool(y, lengths, batch_first=False), expected)
    with pytest.raises(ValueError, match="batch_first=False"):
        recurra.pool(y, lengths)
