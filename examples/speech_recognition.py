"""Spell out speech as it arrives: log-mel features, an xLSTM, and CTC over letters.

    python examples/speech_recognition.py train recordings runs/recogniser
    python examples/speech_recognition.py transcribe runs/recogniser seven.wav

`recordings` is the Free Spoken Digit Dataset's folder of {digit}_{speaker}_{take}.wav; takes 0 to 4 are its test set.
"""

import re
import string
import time
from pathlib import Path
from typing import NamedTuple

import soundfile
import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import recurra
from recurra.training import Settings, fit

RATE, WINDOW, HOP, BANDS = 8000, 256, 80, 32
STACK = 3  # Frames in one step of the network, which so takes 30 ms.
DELAY = 10  # Steps heard before the first letter is written, so that it need not be a guess.
# "_" is CTC's blank. "2" doubles a letter, since greedy decoding tends to lose the blank between two that are alike.
LETTERS = "_2 '" + string.ascii_lowercase
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

app = typer.Typer(help=__doc__, add_completion=False)


class Recording(NamedTuple):
    audio: Tensor
    word: str
    speaker: str


def read_audio(path):
    audio, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample(torch.from_numpy(audio).mean(1), RATE / rate)


def resample(audio, ratio):
    length = round(len(audio) * ratio)
    return audio if length == len(audio) else torch.fft.irfft(torch.fft.rfft(audio), length) * ratio


def read_recordings(folder):
    """The training set and the test set."""
    training, test = [], []
    for path in sorted(folder.glob("[0-9]_*_*.wav")):
        digit, speaker, take = path.stem.split("_")
        (test if int(take) < 5 else training).append(Recording(read_audio(path), WORDS[int(digit)], speaker))
    if not training or not test:
        raise typer.BadParameter(f"{folder} must hold files such as 7_name_0.wav (test) and 7_name_5.wav (training)")
    return training, test


class Recogniser(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        mels = torch.log1p(torch.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
        distances = (BANDS + 1) * mels[:, None] / mels[-1] - torch.arange(1, BANDS + 1)
        self.register_buffer("triangles", (1 - distances.abs()).relu())
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.embedding = recurra.nn.Linear(STACK * BANDS, width)
        self.backbone = recurra.xLSTM(width, 3, slstm_at=[0, 2], dropout=0.1)
        self.head = recurra.nn.Linear(width, len(LETTERS))

    def features(self, audio):
        """Log-mel frames (B, frames, BANDS) of `audio` (B, samples). No frame depends on any other."""
        spectra = torch.view_as_real(torch.fft.rfft(audio.unfold(1, WINDOW, HOP) * self.window))
        return ((spectra[..., 0] ** 2 + spectra[..., 1] ** 2) @ self.triangles + 1e-5).log() / 4 + 1

    def forward(self, frames, state=None, lengths=None):
        steps = frames[:, : frames.shape[1] // STACK * STACK].unflatten(1, (-1, STACK)).flatten(2)
        y, state = self.backbone(self.embedding(steps), state, lengths=lengths)
        return self.head(y).log_softmax(2), state


def steps_in(samples):
    return (samples - WINDOW + HOP) // (STACK * HOP)


def silence():
    """What follows a recording, to let the last letters out."""
    return torch.zeros((DELAY + 3) * STACK * HOP + WINDOW)


@torch.no_grad()
def stream(model, chunks):
    """Yield letters while chunks of audio, of any sizes, come in. Only the state and a few samples are kept."""
    waiting, state, heard, previous = torch.zeros(0), None, 0, 0
    for chunk in chunks:
        waiting = torch.cat([waiting, chunk])
        if (steps := steps_in(len(waiting))) < 1:
            continue
        scores, state = model(model.features(waiting[None]), state)
        for letter in scores[0, max(DELAY - heard, 0) :].argmax(1).tolist():
            if letter not in (0, previous):
                yield LETTERS[letter]
            previous = letter
        waiting, heard = waiting[steps * STACK * HOP :], heard + steps


def recognise(model, audio, chunk_seconds=0.12):
    letters = stream(model, [*audio.split(round(chunk_seconds * RATE)), silence()])
    return re.sub("(.)2", r"\1\1", "".join(letters))


def spell(text):
    return [LETTERS.index(letter) for letter in re.sub(r"(.)\1", r"\g<1>2", text)]


def distort(audio):
    """The same words at another speed, loudness and moment, with some noise."""
    speed, loudness, noise, wait = torch.rand(4).tolist()
    stretched = nn.functional.interpolate(audio[None, None], scale_factor=0.85 + 0.3 * speed, mode="linear")[0, 0]
    audio = nn.functional.pad(stretched, (int(wait**3 * 0.15 * RATE), 0))
    audio = audio + torch.randn_like(audio) * audio.std() * 10 ** (-1 - 2 * noise)
    return torch.cat([audio * 10 ** (1.4 * loudness - 0.7), silence()])


def hide_runs(frames, axis, longest):
    """SpecAugment: replace a random run along `axis` of each row by the batch's mean."""
    start, size = torch.rand(2, len(frames), 1)
    places = torch.arange(frames.shape[axis]) - start * frames.shape[axis]
    return torch.where(((places >= 0) & (places < size * longest)).unsqueeze(3 - axis), frames.mean(), frames)


def ctc_loss(model, batch):
    (audio, samples), (letters, counts) = batch
    frames, steps = hide_runs(hide_runs(model.features(audio), 1, 8), 2, 6), steps_in(samples)
    scores, _ = model(frames, lengths=steps)
    return nn.functional.ctc_loss(scores[:, DELAY:].transpose(0, 1), letters, steps - DELAY, counts, zero_infinity=True)


def load(folder):
    model = Recogniser()
    model.load_state_dict(load_file(folder / "recogniser.safetensors"))
    return model.eval()


@app.command()
def train(recordings: Path, model: Path, steps: int = 2500, seed: int = 0):
    """Train on the folder RECORDINGS, save into MODEL, and score the test set."""
    training, _ = read_recordings(recordings)
    model.mkdir(parents=True, exist_ok=True)

    def batches():
        while True:
            clips = [distort(recording.audio) for recording in training]
            for group in recurra.group_by_length([len(clip) for clip in clips], 24 * RATE, shuffle=True):
                yield recurra.pad(clips[row] for row in group), recurra.pad(spell(training[row].word) for row in group)

    torch.manual_seed(seed)
    recogniser, settings = Recogniser(), Settings(steps=steps, optimizer="muon", learning_rate=4e-3, seed=seed)
    fit(recogniser, batches(), ctc_loss, settings, progress=True)
    save_file(recogniser.cpu().state_dict(), model / "recogniser.safetensors")
    score(recordings, model)


@app.command()
def score(recordings: Path, model: Path):
    """Stream the test set through MODEL."""
    recogniser, (_, test) = load(model), read_recordings(recordings)
    recognise(recogniser, test[0].audio)  # Loads the kernels before the clock starts.
    start = time.process_time()
    right = sum(recognise(recogniser, recording.audio) == recording.word for recording in test)
    factor = (time.process_time() - start) * RATE / sum(len(recording.audio) for recording in test)
    print(f"{right} of {len(test)} spelled right; real-time factor {factor:.3f} (CPU time over audio time)")


@app.command()
def transcribe(model: Path, files: list[Path]):
    """Print what MODEL hears in each of FILES."""
    recogniser = load(model)
    for path in files:
        print(f"{path}: {recognise(recogniser, read_audio(path))}")


if __name__ == "__main__":
    app()
