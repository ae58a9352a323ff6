import math
import sys
from functools import partialmethod

import datasets
import lm_eval
import pytest
import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.tasks import TaskManager

import recurra
from recurra.errors import InputError
from recurra.io.harness import HarnessModel
from tests.io.models import build, run


@pytest.fixture(scope="module")
def model():
    model = build("language_paper")
    model.head.weight.data[128:] = 0  # Keeps greedy text to ASCII, where a character is a token.
    return model


def log_probabilities(model, text):
    """What the model expects after the newline that starts a text, and after each byte."""
    return run(model, torch.tensor([[10, *text.encode()]]))[0].log_softmax(-1)


def score(model, context, continuation):
    expected, start = log_probabilities(model, context + continuation), len(context.encode())
    return sum(expected[start + index, byte].item() for index, byte in enumerate(continuation.encode()))


def greedy(model, prompt, count):
    text = prompt
    for _ in range(count):
        text += chr(log_probabilities(model, text)[-1].argmax())
    return text[len(prompt) :]


def task(name, rows, **settings):
    def dataset(**_):
        return {"test": datasets.Dataset.from_list(rows)}

    return {"task": name, "custom_dataset": dataset, "test_split": "test", "doc_to_text": "text", **settings}


def test_the_harness_runs_all_three_kinds_of_request(model, tmp_path):
    questions = [{"text": "Why?", "choices": ["a", "καλό"]}, {"text": "", "choices": ["It rains.", "It rain."]}]
    documents, prompts = ["One two three. " * 20, "Four"], ["A", "Longer one"]
    tasks = [
        task(
            "choose",
            questions,
            output_type="multiple_choice",
            doc_to_choice="choices",
            doc_to_target=0,
            metric_list=[{"metric": "acc"}],
        ),
        task(
            "read",
            [{"text": text} for text in documents],
            output_type="loglikelihood_rolling",
            doc_to_target="text",
            metric_list=[{"metric": "bits_per_byte"}],
        ),
        task(
            "write",
            [{"text": text, "answer": greedy(model, text, 6)} for text in prompts],
            output_type="generate_until",
            doc_to_target="answer",
            generation_kwargs={"until": ["never"], "max_gen_toks": 6},
            metric_list=[{"metric": "exact_match"}],
        ),
    ]
    recurra.save(model, tmp_path)
    report = lm_eval.simple_evaluate(
        "recurra",
        model_args={"pretrained": str(tmp_path)},
        tasks=tasks,
        task_manager=TaskManager(include_defaults=False),
        device="cpu",
        batch_size="3",
        bootstrap_iters=0,
    )
    for sample in report["samples"]["choose"]:
        expected = [score(model, sample["doc"]["text"], " " + choice) for choice in sample["doc"]["choices"]]
        assert [answer[0] for answer in sample["filtered_resps"]] == pytest.approx(expected, abs=1e-3)
    bits = -sum(score(model, "", text) for text in documents) / len("".join(documents)) / math.log(2)
    assert report["results"]["read"]["bits_per_byte,none"] == pytest.approx(bits, abs=1e-4)
    assert report["results"]["write"]["exact_match,none"] == 1


def test_each_request_keeps_its_own_settings(model):
    def generate(*settings):
        requests = [Instance("generate_until", {}, ("A", options), 0) for options in settings]
        return HarnessModel(model, batch_size=2).generate_until(requests)

    text = greedy(model, "A", 8)
    settings = [{"max_gen_toks": 8}, {"max_new_tokens": 3}, {"until": text[-1], "max_gen_toks": 8}, {"max_gen_toks": 8}]
    assert generate(*settings) == [text, text[:3], text.partition(text[-1])[0], text]
    assert len(set(generate(*[{"do_sample": True, "temperature": 1, "top_k": -1, "max_gen_toks": 20}] * 4))) == 4
    with pytest.raises(InputError, match="num_beams"):
        generate({"num_beams": 4})


def test_the_command_lines_defaults_work_without_cuda_and_yield_to_the_models_arguments(model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    recurra.save(model, tmp_path)
    defaults = {name: getattr(EvaluatorConfig(), name) for name in ("device", "batch_size", "max_batch_size")}
    assert HarnessModel.create_from_arg_obj({"pretrained": str(tmp_path)}, defaults).model.head.weight.is_cpu
    arguments = f"pretrained={tmp_path},device=cpu,batch_size=8,dtype=auto"
    assert HarnessModel.create_from_arg_string(arguments, defaults).batch_size == 8


def test_the_documented_command_runs_on_a_cpu(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # Listing the harness's own tasks would take most of the time.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.chdir(tmp_path)
    recurra.save(model, "my-model")
    (tmp_path / "rows.py").write_text(
        "import datasets\ndef load(**_): return {'test': datasets.Dataset.from_list([{'text': 'One two.'}])}"
    )
    (tmp_path / "read.yaml").write_text(
        "{task: read, custom_dataset: !function rows.load, test_split: test, output_type: loglikelihood_rolling,"
        " doc_to_text: '', doc_to_target: text, metric_list: [{metric: bits_per_byte}]}"
    )
    arguments = "--model recurra --model_args pretrained=my-model --tasks read --batch_size auto --include_path ."
    monkeypatch.setattr(sys, "argv", ["harness", *arguments.split()])
    cli_evaluate()
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "bits_per_byte" in line)
    assert float(row.split("|")[7]) == pytest.approx(-score(model, "", "One two.") / 8 / math.log(2), abs=1e-3)
