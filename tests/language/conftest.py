import random

import pytest
import torch

import recurra

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "café", "θάλασσα", "naïve", "dog", "ran.\n"]


@pytest.fixture(scope="session")
def prose():
    return " ".join(random.Random(0).choices(WORDS, k=1500))


@pytest.fixture
def book(tmp_path, prose):
    path = tmp_path / "book.txt"
    path.write_text(prose, encoding="utf-8")
    return path


@pytest.fixture(params=["xlstm", "lstm"])
def untrained(request):
    """A byte model whose predictions depend strongly on the past, left in training mode with dropout."""
    torch.manual_seed(0)
    backbone = recurra.xLSTM(16, 2, slstm_at=[1], num_heads=2) if request.param == "xlstm" else recurra.LSTM(16, 16)
    model = recurra.LanguageModel(256, backbone, dropout=0.5)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model
