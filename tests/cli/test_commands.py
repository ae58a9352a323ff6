import io
import json
import logging
import math
import random
import subprocess
import sys

import pytest
import torch

import recurra
from recurra.cli import main

TEXT = "It was the best of times, it was the naïve of times.\n" * 40
TINY = "--steps 4 --dim 16 --blocks 1 --context 16 --batch-size 2 --device cpu"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds book.txt, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")

    def run(command):
        with pytest.raises(SystemExit) as exit:
            main(command.split())
        return exit.value.code, *capsys.readouterr()

    logger = logging.getLogger("recurra")
    monkeypatch.setattr(logger, "handlers", [])  # The command's own would outlive the captured stream.
    yield run
    logger.setLevel(logging.NOTSET)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_train_generate_evaluate_and_fine_tune(run, tmp_path):
    status, _, messages = run(f"lm train book.txt --out model {TINY}")
    assert status == 0
    assert "tokens/s" in messages
    assert "validation_loss" in json.loads((tmp_path / "model/metrics.jsonl").read_text().splitlines()[-1])
    model = recurra.load("model")

    status, output, _ = run("lm generate model --prompt naïve --seed 1 --top-k 200 --max-tokens 300 --device cpu")
    written = recurra.language.generate(model, "naïve", seed=1, top_k=200, max_tokens=300)
    assert output == "naïve" + "".join(c for c in written if c in "\n\t" or " " <= c < "\x7f" or c > "\x9f") + "\n"

    expected = recurra.language.evaluate(model, "book.txt")["book.txt"].nats_per_byte
    (score,) = json.loads(run("lm eval model book.txt --json")[1])["files"]
    assert (score["file"], score["bytes"]) == ("book.txt", len(TEXT.encode()) // 10)
    assert score["nats_per_byte"] == pytest.approx(expected, rel=1e-4)
    narrow = json.loads(run("lm eval model book.txt --json --dtype bfloat16")[1])["total"]["nats_per_byte"]
    assert 0 < abs(narrow - score["nats_per_byte"]) < 0.05
    assert f"{expected / math.log(2):.4f}" in run("lm eval model book.txt --device cpu")[1]

    assert run("lm train book.txt --from model --out tuned --steps 4 --quiet") == (0, "", "")
    assert recurra.language.evaluate(recurra.load("tuned"), "book.txt")["book.txt"].nats_per_byte < expected
    assert f"{sum(p.numel() for p in model.parameters()):,}" in run("info tuned")[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("lm train missing.txt --out new", "no such file"),
        ("lm train empty.txt --out new", "is empty"),
        ("lm train short.txt --out new", "too short"),
        ("lm train book.txt binary.txt --out new", "binary.txt is binary"),
        ("lm train book.txt --out model", "already holds a model"),
        ("lm train book.txt --out book.txt", "is a file"),
        ("lm train book.txt --out book.txt/under", "cannot write"),
        ("lm train book.txt --out project", "would overwrite"),
        ("lm train book.txt", "--out"),
        ("lm train book.txt --out new --steps many", "--steps"),
        ("lm train book.txt --out new --stpes 1", "--stpes"),
        ("lm train book.txt --out new --minutes -1", "minutes must be"),
        ("lm train book.txt --out new --minutes 1 --steps 1", "not both"),
        ("lm train book.txt --out new --held-out 1", "held_out must be"),
        ("lm train book.txt --out new --ratio seven", "ratio must be"),
        ("lm train book.txt --out new --context 99999", "needs more than"),
        ("lm train book.txt --out new --batch-size 3 --accumulate 2", "multiple of"),
        ("lm train book.txt --out new --tokenizer bpe:10", "258"),
        ("lm train book.txt --out new --tokenizer absent.json", "no such file"),
        ("lm train book.txt --out new --device cuda:99", "not available"),
        ("lm train book.txt --out new --from missing", "no such file"),
        ("lm generate missing", "no such file"),
        ("lm generate layer", "needs a LanguageModel"),
        ("lm generate model --top-p 2", "top_p must be"),
        ("lm generate model --prompt caf\udce9", "not valid Unicode"),
        ("lm train book.txt --out model --resume", "no record of its run"),
        ("lm train book.txt --out new --encoding ascii", "at offset 39"),
        ("lm eval model book.txt --encoding klingon", "no such encoding"),
        ("lm eval model empty.txt", "is empty"),
        ("lm eval model book.txt --window 0", "window must be"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(run, tmp_path, command, cause):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "binary.txt").write_bytes(random.Random(0).randbytes(3000))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/metrics.jsonl").write_text("mine")
    recurra.save(recurra.LanguageModel(256, recurra.GRU(4, 4)), "model")
    recurra.save(recurra.GRU(4, 4), "layer")
    before = contents(tmp_path)
    status, output, messages = run(command)
    assert status != 0
    assert not output
    assert messages.count("\n") == 1
    assert cause in messages
    assert contents(tmp_path) == before


def test_a_diverging_run_says_so_and_leaves_a_usable_model(run):
    status, _, messages = run(f"lm train book.txt --out model {TINY} --steps 50 --learning-rate 1000 --quiet")
    assert status == 1
    assert "diverged" in messages
    assert recurra.language.evaluate(recurra.load("model"), "book.txt")["book.txt"].nats_per_byte < 7


def test_an_encoding_is_named_in_the_output_or_by_the_user(run, tmp_path):
    text = "Bu akşam kardeşimle birlikte yemek hazırladık.\n" * 9
    (tmp_path / "turkish.txt").write_text(text, encoding="cp1254")
    recurra.save(recurra.LanguageModel(256, recurra.GRU(4, 4)), "model")
    assert "turkish.txt as Windows-1252" in run("lm eval model turkish.txt")[2]
    (tmp_path / "clean.txt").write_text(text, encoding="utf-8")
    named, clean = (run(f"lm eval model --json {files}")[1] for files in ("turkish.txt --encoding cp1254", "clean.txt"))
    assert json.loads(named)["total"] == json.loads(clean)["total"]


@pytest.mark.parametrize("command", ["generate model", "eval model book.txt"])
def test_a_closed_standard_output_is_an_error(run, monkeypatch, command):
    recurra.save(recurra.LanguageModel(256, recurra.GRU(4, 4)), "model")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        status, _, messages = run(f"lm {command}")
    assert status == 1
    assert "output is closed" in messages


@pytest.mark.parametrize("ends", [False, True])
def test_interactive_turns_remember_all_until_the_model_ends_its_text(run, monkeypatch, ends):
    model = recurra.LanguageModel(256, recurra.LSTM(16, 16))
    model.backbone.bias_ih_l0.data[16:32] = 5  # It forgets slowly.
    model.head.weight.data[:32] = model.head.weight.data[127:] = 0
    options = {"max_tokens": 12, "temperature": 0, "repetition_penalty": 1.5}
    first = recurra.language.generate(model, "Intro.One", **options)
    if ends:
        model.tokenizer = recurra.language.ByteTokenizer(eos_id=ord(first[-1]))
        first = first[: first.index(first[-1])]
    second = recurra.language.generate(model, "Intro.Two" if ends else f"Intro.One{first}\nTwo", **options)
    recurra.save(model, "model")
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n"))
    flags = "--interactive --prompt Intro. --max-tokens 12 --temperature 0 --repetition-penalty 1.5 --device cpu"
    assert run(f"lm generate model {flags}")[:2] == (0, f"{first}\n{second}\n")


def test_demo_and_info(run):
    status, output, messages = run("demo --minutes 0.002")
    assert status == 0
    assert output.startswith('The "for" statement')
    assert "validation" in messages
    assert torch.__version__ in run("info")[1]


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "recurra", "--help"], capture_output=True, text=True
    )
    assert "demo" in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "numba", "pandas"}
