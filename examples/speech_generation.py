"""Say a digit: a language model over the sounds of speech, sampled one sound at a time through a `Stepper`.

    python examples/speech_generation.py train recordings runs/voice
    python examples/speech_generation.py say runs/voice 7 seven.wav
    python examples/speech_generation.py score runs/voice runs/recogniser

Each 16 ms of speech becomes the nearest of a few hundred spectra, which k-means finds. The model reads a digit, then
writes a speaker, spectra and an end mark. Griffin-Lim finds phases for the spectra, which makes them audible.
"""

from pathlib import Path
from typing import Annotated

import soundfile
import speech_recognition
import torch
import typer
from safetensors.torch import load_file, save_file
from speech_recognition import RATE, WORDS, read_recordings
from torch import nn

import recurra
from recurra.training import Settings, fit

WINDOW, HOP, LONGEST = 256, 128, 100
FLOOR = 0.02  # Magnitudes far below this all count as silence.
LOUDNESS = 0.05

app = typer.Typer(help=__doc__, add_completion=False)


def stft(audio, hop):
    return torch.stft(audio, WINDOW, hop, window=torch.hann_window(WINDOW), pad_mode="constant", return_complex=True)


def to_spectra(audio):
    """Log magnitudes (frames, bins), at a standard loudness."""
    return (stft(audio * LOUDNESS / audio.std().clamp(min=1e-6), HOP).abs().T / FLOOR).log1p()


def to_audio(spectra, rounds=30):
    """Griffin-Lim. It needs frames that overlap more than ours, so three are put between each two."""
    magnitudes = FLOOR * nn.functional.interpolate(spectra.T[None], scale_factor=4, mode="linear")[0].expm1()
    phases = 2 * torch.pi * torch.rand_like(magnitudes)
    for _ in range(rounds):
        audio = torch.istft(torch.polar(magnitudes, phases), WINDOW, HOP // 4, window=torch.hann_window(WINDOW))
        phases = stft(audio, HOP // 4).angle()
    return audio


def nearest(spectra, codebook):
    return recurra.ops.linear(spectra, 2 * codebook, -codebook.square().sum(1)).argmax(1)


def k_means(spectra, count, rounds=15):
    codebook = spectra[torch.randperm(len(spectra))[:count]]
    for _ in range(rounds):
        members = nearest(spectra, codebook)[:, None].expand_as(spectra)
        codebook = codebook.scatter_reduce(0, members, spectra, "mean", include_self=False)
    return codebook


class Voice:
    """A saved model. Its ids are the spectra, then the end mark, the ten digits and the speakers."""

    def __init__(self, folder):
        self.stepper = recurra.Stepper(recurra.load(folder))
        self.codebook = load_file(folder / "codebook.safetensors")["spectra"]

    def say(self, digit, temperature=0.8):
        end, sounds = len(self.codebook), []

        def next_token(token, first, stop):
            logits = self.stepper(torch.tensor([token]))[0, first:stop]
            return first + int(torch.multinomial((logits / temperature).softmax(0), 1))

        self.stepper.reset()
        speaker = next_token(end + 1 + digit, end + 1 + len(WORDS), None)
        token = next_token(speaker, 0, end)
        while token != end and len(sounds) < LONGEST:
            sounds.append(token)
            token = next_token(token, 0, end + 1)
        return to_audio(self.codebook[sounds])


def next_token_loss(model, batch):
    ids, lengths = batch
    logits, _ = model(ids[:, :-1], lengths=lengths - 1)
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=-1)


@app.command()
def train(recordings: Path, model: Path, steps: int = 800, sounds: int = 512, seed: int = 0):
    """Train on the training set in the folder RECORDINGS, and save into MODEL."""
    training, _ = read_recordings(recordings)
    model.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    codebook = k_means(torch.cat([to_spectra(recording.audio) for recording in training]), sounds)
    end, names = len(codebook), [*WORDS, *sorted({recording.speaker for recording in training})]
    texts = []
    for audio, word, speaker in training:
        for offset in range(0, HOP, HOP // 4):  # Frames that fall elsewhere give other ids for the same speech.
            spoken = nearest(to_spectra(audio[offset:]), codebook).tolist()
            texts.append([end + 1 + names.index(word), end + 1 + names.index(speaker), *spoken, end])

    def batches():
        while True:
            for group in recurra.group_by_length([len(text) for text in texts], 1024, shuffle=True):
                yield recurra.pad((texts[row] for row in group), -1)

    voice = recurra.LanguageModel(end + 1 + len(names), recurra.xLSTM(128, 2, slstm_at=[1]), dropout=0.1)
    settings = Settings(steps=steps, optimizer="muon", learning_rate=5e-3, seed=seed)
    fit(voice, batches(), next_token_loss, settings, progress=True)
    recurra.save(voice, model)
    save_file({"spectra": codebook}, model / "codebook.safetensors")


@app.command()
def say(model: Path, digit: Annotated[int, typer.Argument(min=0, max=9)], wav: Path, seed: int = 0):
    """Write DIGIT, as MODEL says it, to the file WAV."""
    torch.manual_seed(seed)
    soundfile.write(wav, Voice(model).say(digit).clamp(-1, 1).numpy(), RATE)


@app.command()
def score(model: Path, recogniser: Path, each: int = 30, seed: int = 0):
    """Say every digit `each` times, and count how many RECOGNISER spells right."""
    torch.manual_seed(seed)
    voice, listener = Voice(model), speech_recognition.load(recogniser)
    digits = list(range(len(WORDS))) * each
    right = sum(speech_recognition.recognise(listener, voice.say(digit)) == WORDS[digit] for digit in digits)
    print(f"{right} of {len(digits)} recognised")


if __name__ == "__main__":
    app()
