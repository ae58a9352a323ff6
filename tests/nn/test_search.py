from itertools import product

import pytest
import torch

import recurra

END, START = 0, torch.tensor([1, 2, 3, 1])


def language_model(backbone):
    torch.manual_seed(0)
    model = recurra.LanguageModel(4, backbone()).double().eval()
    model.head.weight.data *= 6
    return model


def exhaustive(model, prompt, max_tokens, length_penalty):
    """Score every continuation from scratch, with no carried state."""
    texts = [[*ids, END][:max_tokens] for size in range(max_tokens + 1) for ids in product([1, 2, 3], repeat=size)]
    ids, lengths = recurra.pad([*prompt, *text] for text in texts)
    steps = model(ids[:, :-1])[0].log_softmax(2).gather(2, ids[:, 1:, None])[:, len(prompt) - 1 :]
    counts = lengths - len(prompt)
    best = (recurra.pool(steps, counts)[:, 0] * counts / counts**length_penalty).argmax()
    return [token for token in texts[best] if token != END]


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
@pytest.mark.parametrize("backbone", [lambda: recurra.LSTM(8, 8, 2), lambda: recurra.xLSTM(8, 2, slstm_at=[1])])
def test_a_wide_beam_finds_the_best_of_all_continuations(backbone, length_penalty):
    model, prompts = language_model(backbone), torch.tensor([[1, 1, 2], [3, 2, 2], [2, 3, 1], [3, 3, 3]])
    state = model(prompts[:, :-1])[1]
    found = recurra.beam_search(
        model, prompts[:, -1], state, end=END, max_tokens=3, beams=36, length_penalty=length_penalty
    )
    assert found == [exhaustive(model, prompt, 3, length_penalty) for prompt in prompts.tolist()]


def test_rows_do_not_affect_each_other():
    model = language_model(lambda: recurra.GRU(8, 8))
    together = recurra.beam_search(model, START, end=END, max_tokens=8, beams=2)
    assert together == [recurra.beam_search(model, start[None], end=END, max_tokens=8, beams=2)[0] for start in START]
    assert recurra.beam_search(model, START[:0], end=END, max_tokens=8) == []


def test_two_beams_escape_the_greedy_choice():
    # After 1 the likeliest id is 2, but what follows it is uncertain, and 3 is sure to end.
    table = torch.tensor([[0, 0, 0, 0], [0, 0, 0.6, 0.4], [0.4, 0.3, 0.3, 0], [1, 0, 0, 0]]).log()
    options = {"end": END, "max_tokens": 9, "length_penalty": 0}
    found = [recurra.beam_search(lambda ids, _: (table[ids], None), START[:1], beams=n, **options) for n in (1, 2)]
    assert found == [[[2]], [[3]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beams": 0}, "beams must be at least 1"),
        ({"end": 4}, "end must be an id from 0 to 3"),
        ({"start": START[None]}, r"shape \(B,\)"),
        ({"model": lambda ids, _: (torch.zeros(len(ids), 4), None)}, "the logits must have shape"),
        ({"model": lambda ids, _: (torch.full((len(ids), 1, 4), torch.nan), None)}, "NaN"),
    ],
)
def test_misuse(change, message):
    usual = {"model": lambda ids, _: (torch.zeros(len(ids), 1, 4), None), "start": START, "end": END, "max_tokens": 2}
    with pytest.raises(ValueError, match=message):
        recurra.beam_search(**usual | change)
