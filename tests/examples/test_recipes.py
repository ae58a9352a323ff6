"""Each recipe learns a small generated task, saves its model, and uses it again."""

import gzip
import re
from itertools import product

import numpy as np
import pytest
import soundfile
import torch


def figure(pattern, output):
    return float(re.search(pattern.replace("#", r"(-?[\d.]+)"), output)[1])


@pytest.mark.parametrize("header", ["@classLabel true 0 1", "@targetLabel true"])
def test_classification(run, tmp_path, header):
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        rows = [random.normal(3 * (index % 2), 0.3, (2, 5 + index)).astype(str) for index in range(16)]
        cases = [f"?,{','.join(a)}:0,{','.join(b)}:{index % 2}" for index, (a, b) in enumerate(rows)]
        (tmp_path / split).write_text("\n".join(["# A comment", header, "@data", *cases]))
    run("classification", "train", tmp_path / "train", tmp_path / "model", "--steps", 10)
    assert figure("score #", run("classification", "score", tmp_path / "model", tmp_path / "test")) > 0.9


def test_control(run, tmp_path):
    trained = figure("mean return #", run("control", "train", tmp_path, "--rollouts", 40))
    assert trained > 80  # Pushing at random lasts 22 steps, and the best rule without memory about 45.
    assert figure("mean return #", run("control", "play", tmp_path)) == trained


def test_control_replays_a_rollout_as_it_was_played(example):
    control = example("control")
    agent = control.Agent()
    game = control.Game(agent, 8, seed=0, memoryless=False)
    game.rollout()
    state, steps, _ = game.rollout()
    policy, values = agent.decide(agent.memory(steps.seen, state, resets=steps.resets)[0])
    assert steps.resets.any()
    torch.testing.assert_close((policy, values), (steps.log_probabilities, steps.values))


def test_speech_is_recognised_and_generated(run, example, tmp_path, monkeypatch):
    words, random = ["three", "one"], np.random.default_rng(0)
    for name in ("speech_recognition", "speech_generation"):
        monkeypatch.setattr(example(name), "WORDS", words)
    for digit, take in product(range(2), range(9)):
        rate = 8000 * (1 + take % 2)
        tone = np.sin(2 * np.pi * (500 + 2000 * digit) * np.arange(rate // 5) / rate)
        soundfile.write(tmp_path / f"{digit}_tone_{take}.wav", 0.1 * tone + random.normal(0, 0.003, len(tone)), rate)
    recogniser, voice, wav = tmp_path / "recogniser", tmp_path / "voice", tmp_path / "said.wav"

    assert "10 of 10 spelled right" in run("speech_recognition", "train", tmp_path, recogniser, "--steps", 160)
    run("speech_generation", "train", tmp_path, voice, "--steps", 30, "--sounds", 12)
    assert figure("# of 10", run("speech_generation", "score", voice, recogniser, "--each", 5)) >= 8
    run("speech_generation", "say", voice, 1, wav)
    assert run("speech_recognition", "transcribe", recogniser, wav).endswith(": one\n")


@pytest.mark.parametrize("chunk", [37, 240, 1000])
def test_streaming_spells_what_one_pass_does(example, chunk):
    speech = example("speech_recognition")
    model, audio = speech.Recogniser().eval(), torch.randn(6000) * torch.rand(60).repeat_interleave(100) ** 4
    best = model(model.features(audio[None]))[0][0, speech.DELAY :].argmax(1).unique_consecutive()
    assert len(best) > 3
    assert list(speech.stream(model, audio.split(chunk))) == [speech.LETTERS[letter] for letter in best if letter]


def test_translation(run, example, tmp_path, monkeypatch):
    for name, size in {"VOCABULARY": 100, "WIDTH": 32, "DROPOUT": 0.0}.items():
        monkeypatch.setattr(example("translation"), name, size)
    animals, verbs = {"Hund": "dog", "Bär": "bear", "Vogel": "bird"}, {"sieht": "sees", "hört": "hears"}
    triples = list(product(animals, verbs, animals))
    texts = {
        "de": [f"Ein {a} {verb} den {b}." for a, verb, b in triples],
        "en": [f"A {animals[a]} {verbs[verb]} the {animals[b]}." for a, verb, b in triples],
    }
    for split, (language, lines) in product(["train", "val", "test_2016_flickr"], texts.items()):
        (tmp_path / f"{split}.{language}.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    run("translation", "train", tmp_path, tmp_path / "model", "--steps", 120)
    assert figure("BLEU = #", run("translation", "score", tmp_path, tmp_path / "model")) > 90
    assert run("translation", "translate", tmp_path / "model", texts["de"][10]) == texts["en"][10] + "\n"


@pytest.mark.parametrize("name", ["speech_recognition", "speech_generation", "translation"])
def test_a_folder_without_data_is_refused(run, tmp_path, name):
    assert "Invalid value" in run(name, "train", tmp_path, tmp_path / "model", status=2)
    assert not (tmp_path / "model").exists()
