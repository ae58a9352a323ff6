"""Held-out loss for a time budget: recurra's default language model beside a tuned torch.nn.LSTM.

    python benchmarks/language_quality.py tinyshakespeare.txt --minutes 0.5 1 10 --lstm-minutes 1

Both get the same batches, training loop and scoring: the last 10% of each file, which neither trains on.
"""

import argparse
from itertools import pairwise

import torch
from torch import nn

import recurra
from recurra import language
from recurra.language.recipe import count_weights

# The best of a search over width, rate, decay and dropout for one minute on two cores, on a slice of the training part.
LSTM_WIDTH, LSTM_DROPOUT = 384, 0.1
LSTM_OPTIONS = {"optimizer": "adamw", "learning_rate": 1.2e-2, "weight_decay": 0.1, "batch_size": 16, "context": 64}


class TorchLSTM(nn.Module):
    """torch.nn.LSTM as a backbone. It knows no resets, so its state is cleared between calls."""

    batch_first, input_size, output_size = True, 64, LSTM_WIDTH

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(self.input_size, self.output_size, batch_first=True)
        self.dropout = nn.Dropout(LSTM_DROPOUT)

    def forward(self, x, state=None, *, lengths=None, resets=None):
        cuts = [] if resets is None else resets.any(0).nonzero().flatten().tolist()
        outputs = []
        for start, stop in pairwise(sorted({0, *cuts, x.shape[1]})):
            if state is not None and start in cuts:
                state = tuple(part * ~resets[:, start, None] for part in state)
            y, state = self.lstm(x[:, start:stop], state)
            outputs.append(y)
        return self.dropout(torch.cat(outputs, 1)), state


def report(name, minutes, model, texts):
    carried, windowed = (
        sum(language.evaluate(model, texts, last=0.1, window=window).values(), language.Score())
        for window in (None, 256)
    )
    weights = count_weights(model)
    print(
        f"| {name} | {minutes:g} | {weights:,} | {carried.nats_per_byte:.3f} | {windowed.nats_per_byte:.3f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", help="text files or folders")
    parser.add_argument("--minutes", nargs="*", type=float, default=[1.0], help="budgets of the default model")
    parser.add_argument("--lstm-minutes", nargs="*", type=float, default=[], help="budgets of torch.nn.LSTM")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    shared = {"seed": arguments.seed, "device": "cpu", "progress": True}

    print("| Model | Minutes | Weights | Nats a byte, state carried | In windows of 256 |\n|---|---|---|---|---|")
    for minutes in arguments.minutes:
        report("recurra", minutes, language.train(arguments.texts, minutes=minutes, **shared), arguments.texts)
    for minutes in arguments.lstm_minutes:
        torch.manual_seed(arguments.seed)
        model = recurra.LanguageModel(256, TorchLSTM())
        language.train(arguments.texts, model=model, minutes=minutes, **LSTM_OPTIONS, **shared)
        report("torch.nn.LSTM", minutes, model, arguments.texts)


if __name__ == "__main__":
    main()
