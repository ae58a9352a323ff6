"""Each experiment runs in its quick mode, and writes a row for every model, and a plot."""

import json
import random
from importlib import import_module

import pandas as pd
import pytest

from experiments.models import LANGUAGE_MODELS, MODELS, backbone
from recurra.language.recipe import count_weights


@pytest.fixture
def inputs(tmp_path):
    """The further arguments of each experiment that needs any."""
    books, blimp, draw = tmp_path / "books", tmp_path / "blimp.jsonl", random.Random(0)
    books.mkdir()
    for title in ("first", "second"):
        words = ["".join(draw.choices("abcdefgh", k=draw.randint(2, 6))) for _ in range(4000)]
        (books / f"{title}.txt").write_text(" ".join(words) + ".")
    blimp.write_text(json.dumps({"sentence_good": "a bad egg", "sentence_bad": "egg bad a"}))
    return {"language": [books, "--blimp", blimp], "scaling": [books], "formal_languages": ["--tasks", "parity"]}


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("formal_languages", "40_to_256"),
        ("associative_recall", "accuracy"),
        ("nearest_neighbour", "squared_error"),
        ("listops", "accuracy"),
        ("language", "perplexity"),
        ("scaling", "loss"),
    ],
)
def test_quick_mode(name, figure, inputs, tmp_path):
    import_module(f"experiments.{name}").main([*map(str, inputs.get(name, [])), "--quick", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "quick" / f"{name}.csv")
    assert set(table["model"]) == set(LANGUAGE_MODELS if name == "language" else MODELS)
    assert table[figure].notna().all()
    assert (tmp_path / "quick" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_models_are_of_like_size():
    sizes = [count_weights(backbone(name, 96, 4)) for name in LANGUAGE_MODELS]
    assert max(sizes) < 1.15 * min(sizes)
