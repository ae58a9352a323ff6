"""Train the forecaster's network on made-up series: python -m pretraining OUT

The defaults are the recipe of the shipped weights. An interrupted run resumes when the command is given again.
"""

import argparse
import sys
import time
from pathlib import Path

import torch

from pretraining.mixture import Batches
from recurra import training
from recurra.errors import InputError
from recurra.forecast.examples import quantile_loss
from recurra.forecast.network import Network

WARMUP_STEPS = 300


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m pretraining", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the weights, and for checkpoints meanwhile")
    parser.add_argument("--steps", type=int, default=11_000)
    parser.add_argument("--rows", type=int, default=40, help="in a batch")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--decoder-width", type=int, default=96)
    parser.add_argument("--learning-rate", type=float, default=4e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1, help="another number rounds differently")
    args = parser.parse_args(arguments)

    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    network = Network(args.width, args.blocks, args.decoder_width)
    held_out = Batches(args.seed + 1, 10 * args.rows).make(0)
    settings = training.Settings(
        steps=args.steps,
        optimizer="muon",
        learning_rate=args.learning_rate,
        weight_decay=0.03,
        warmup=min(WARMUP_STEPS / args.steps, 0.2),
        cooldown=0.55,
        seed=args.seed,
        device="cpu",
    )
    start = time.process_time()
    history = training.fit(
        network,
        Batches(args.seed, args.rows),
        quantile_loss,
        settings,
        validate=lambda network: quantile_loss(network, held_out),
        checkpoints=training.Checkpoints(args.out / "checkpoints", seconds=120),
        progress=True,
    )
    network.save(args.out)
    weights, minutes = sum(x.numel() for x in network.parameters()), (time.process_time() - start) / 60
    print(f"{weights:,} weights, held-out loss {history.best_loss:.4f}, {minutes:.1f} minutes of CPU in this run")


if __name__ == "__main__":
    try:
        main()
    except (InputError, training.Interrupted) as error:
        sys.exit(str(error))
