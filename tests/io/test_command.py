import pytest
import torch

import recurra
from recurra.cli import main
from recurra.language.tokenizer import train_bpe
from tests.io import official
from tests.io.models import build, example, run
from tests.io.test_onnx import open_session, run_in_pieces


@pytest.fixture
def command(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, *capsys.readouterr()

    return call


def test_export_writes_graphs_and_folders(command, tmp_path):
    cell, language = build("gru_cell"), build("language_large")
    recurra.save(cell, tmp_path / "cell")
    recurra.save(language, tmp_path / "language")
    assert command("export", tmp_path / "cell", "--onnx", tmp_path / "cell.onnx", "--sequence")[0] == 0
    x = example(cell, 1, 100)
    torch.testing.assert_close(run_in_pieces(open_session(tmp_path / "cell.onnx"), [x])[0], run(cell, x))
    assert command("export", tmp_path / "language", "--transformers", tmp_path / "exported")[0] == 0
    torch.testing.assert_close(recurra.load(tmp_path / "exported").state_dict(), language.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model"], "--onnx FILE or --transformers"),
        (["model", "--transformers", "out", "--sequence"], "--sequence needs"),
        (["absent", "--onnx", "out.onnx"], "no such file"),
        (["model", "--onnx", "model/model.safetensors"], "will not be replaced"),
        (["model", "--onnx", "out.onnx"], "bidirectional"),
        (["model", "--transformers", "out"], 'variant="large"'),
    ],
)
def test_a_bad_export_is_one_line_and_writes_nothing(command, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recurra.save(build("gru"), "model")
    before = {path: path.stat().st_size for path in tmp_path.rglob("*")}
    status, _, error = command("export", *arguments)
    assert status != 0 and message in error and error.count("\n") == 1
    assert {path: path.stat().st_size for path in tmp_path.rglob("*")} == before


def test_generate_continues_a_transformers_folder_as_transformers_does(command, tmp_path):
    tokenizer, prompt = train_bpe(["the cat sat on the mat"], 264), "the cat"
    theirs = official.transformers_model(vocab_size=320, eos_token_id=None)
    theirs.lm_head.weight.data[90:] = theirs.lm_head.weight.data[0] = 0  # Leaves the printable characters.
    theirs.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    ids = torch.tensor([[theirs.config.bos_token_id, *tokenizer.encode(prompt)]])
    expected = tokenizer.decode(theirs.generate(ids, max_new_tokens=12, do_sample=False)[0])
    status, text, _ = command("lm", "generate", tmp_path, "--prompt", prompt, "--temperature", 0, "--max-tokens", 12)
    assert (status, text) == (0, expected + "\n")
