import random

import pytest

from recurra.errors import InputError
from recurra.text import decode

WESTERN = "“Déjà vu,” said the señor – a naïve café in São Paulo costs £5 or 6 €.\n" * 3
GREEK = "Ἡ θάλασσα ἦτο γαλήνιος, καὶ τὸ πλοῖον ἔπλεεν. 🌊\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding):
    assert decode(WESTERN.encode(encoding), "file") == WESTERN


@pytest.mark.parametrize("text", [GREEK, "é" * 180, "", "ab", "{}[]<>=;#$%" * 40, "# coding: cp1252\ncafé\n"])
def test_utf8_is_never_taken_for_something_else(text):
    assert decode(text.encode(), "file") == text


@pytest.mark.parametrize(
    "data", [random.Random(0).randbytes(4000), bytes(100), "Это обычный русский текст о жизни. ".encode("cp1251") * 20]
)
def test_what_cannot_be_read_is_refused_by_name(data):
    with pytest.raises(InputError, match=r"notes\.txt is binary, or text in none of"):
        decode(data, "notes.txt")
