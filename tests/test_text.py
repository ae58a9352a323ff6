import random

import pytest

from recurra.errors import InputError
from recurra.text import decode

WESTERN = "“Déjà vu,” said the señor – a naïve café in São Paulo costs £5 or 6 €.\n" * 3
GREEK = "Ἡ θάλασσα ἦτο γαλήνιος, καὶ τὸ πλοῖον ἔπλεεν. 🌊\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding, caplog):
    assert decode(WESTERN.encode(encoding), "file") == WESTERN
    named = {"utf-8": None, "utf-8-sig": None, "cp1252": "Windows-1252"}.get(encoding, encoding[:6].upper())
    assert f"Reading file as {named}" in caplog.text if named else not caplog.text


@pytest.mark.parametrize("text", [GREEK, "é" * 180, "", "ab", "{}[]<>=;#$%" * 40, "# coding: cp1252\ncafé\n"])
def test_utf8_is_never_taken_for_something_else(text):
    assert decode(text.encode(), "file") == text


@pytest.mark.parametrize(
    "data", [random.Random(0).randbytes(4000), bytes(100), "Это обычный русский текст о жизни. ".encode("cp1251") * 20]
)
def test_what_cannot_be_read_is_refused_by_name(data):
    with pytest.raises(InputError, match=r"notes\.txt is binary, damaged or not in UTF-8"):
        decode(data, "notes.txt")


@pytest.mark.parametrize("text", [GREEK * 9, WESTERN, "plain " * 3000 + "isn’t", "\ufeffplain text after a mark"])
@pytest.mark.parametrize("damage", [b"\x92", b"\xc3", b"\xe2\x80"])
def test_damaged_utf8_is_refused_with_the_offset(text, damage):
    for at in (1, len(text) // 2, len(text)):
        before, after = text[:at].encode(), text[at:].encode()
        with pytest.raises(InputError, match=f"at offset {len(before):,} "):
            decode(before + damage + after, "file")


def test_a_named_encoding_is_used_without_a_word(caplog):
    text = "Bu akşam kardeşimle yemek hazırladık.\n"
    assert decode(text.encode("cp1254"), "file", "cp1254") == text
    assert not caplog.text
    for name in ("klingon", "hex"):
        with pytest.raises(InputError, match="no such encoding"):
            decode(b"00", "file", name)
