"""`recurra lm`: train, generate and eval."""

import io
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from recurra.errors import InputError

if TYPE_CHECKING:
    from recurra.language import Context

app = typer.Typer(help="Language models: train on text, generate, and score.", no_args_is_help=True)

Texts = Annotated[list[Path], Argument(metavar="TEXT", help="Text or JSONL files, .gz files or folders.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A model folder, an official xLSTM checkpoint or a hub id.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"] | None, Option(help="Convert the weights as they load.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text's encoding, such as cp1251 or shift_jis.")]
# What a model writes must not be able to steer the terminal.
_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def _model_option(help: str) -> Any:
    return Option(help=help, rich_help_panel="Model (by default it follows from the text and the budget)")


def _tuning_option(help: str) -> Any:
    return Option(help=help, rich_help_panel="Training (by default it follows from the text and the budget)")


def _hardware_option(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Hardware")


@app.command()
def train(
    texts: Texts,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to save the model in.")],
    minutes: Annotated[float | None, Option(help="Budget in time. By default 1 to 10, by the text's size.")] = None,
    steps: Annotated[int | None, Option(help="Budget in steps, for a run that repeats exactly.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    start: Annotated[str | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="bytes (the default), bpe:SIZE to learn one, a tokenizer.json or a hub name.")
    ] = None,
    held_out: Annotated[
        float | None, Option(help="The share at the end of each file kept for validation: 0.1.")
    ] = None,
    encoding: Encoding = None,
    seed: Annotated[int | None, Option(help="Seeds the weights, the order of the text and dropout.")] = None,
    checkpoint_seconds: Annotated[float | None, Option(help="Time between saves: 60, more if they are large.")] = None,
    quiet: Annotated[bool, Option("--quiet", help="Print nothing but warnings and errors.")] = False,
    architecture: Annotated[str | None, _model_option("xlstm, xlstm-large, lstm or gru.")] = None,
    size: Annotated[str | None, _model_option("One of the paper's: 125M, 350M, 760M or 1.3B.")] = None,
    dim: Annotated[int | None, _model_option("Width.")] = None,
    blocks: Annotated[int | None, _model_option("Blocks or layers.")] = None,
    ratio: Annotated[str | None, _model_option("mLSTM to sLSTM blocks, such as 7:1.")] = None,
    heads: Annotated[int | None, _model_option("Heads in each xLSTM block.")] = None,
    dropout: Annotated[float | None, _model_option("Dropout rate.")] = None,
    context: Annotated[int | None, _tuning_option("Tokens that the gradient spans.")] = None,
    batch_size: Annotated[int | None, _tuning_option("Rows a step, over all processes and accumulation.")] = None,
    optimizer: Annotated[str | None, _tuning_option("muon or adamw.")] = None,
    learning_rate: Annotated[float | None, _tuning_option("Peak learning rate.")] = None,
    weight_decay: Annotated[float | None, _tuning_option("Decoupled weight decay.")] = None,
    validations: Annotated[int | None, _tuning_option("How many times to validate.")] = None,
    device: Annotated[str | None, _hardware_option("auto (the default), cpu, cuda or cuda:N.")] = None,
    precision: Annotated[str | None, _hardware_option("float32 or bfloat16 (the default on a GPU).")] = None,
    accumulate: Annotated[int | None, _hardware_option("Split each step into this many batches.")] = None,
    recompute: Annotated[
        bool | None, _hardware_option("Activation checkpointing.", "--recompute/--no-recompute")
    ] = None,
    shard: Annotated[bool | None, _hardware_option("Under torchrun, use FSDP2 instead of DDP.", "--shard")] = None,
) -> None:
    """Train a language model on text. Ctrl-C saves the run, and --resume continues it."""
    options = {name: value for name, value in locals().items() if name not in ("texts", "start", "quiet")}
    from recurra import language
    from recurra.training import Interrupted
    from recurra.training.terminal import Messages

    model = None if start is None else _open(start, "float32", "cpu")
    try:
        language.train(texts, model=model, progress=not quiet, **options)
    except Interrupted as interruption:
        Messages().write(f"Training was {interruption}. The same command with --resume continues it.\n")
        raise typer.Exit(128 + interruption.signal_number) from None


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    max_tokens: Annotated[int, Option(help="At most this many new tokens.")] = 500,
    temperature: Annotated[float, Option(help="Lower is safer and higher wilder; 0 is greedy.")] = 0.8,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that hold this much probability.")] = 1.0,
    repetition_penalty: Annotated[float, Option(help="Above 1 makes recent tokens less likely to recur.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeat.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    interactive: Annotated[bool, Option("--interactive", help="Continue each typed line, remembering all.")] = False,
    dtype: Dtype = None,
    device: Device = "auto",
) -> None:
    """Print a prompt, then the model's continuation as it is written."""
    from recurra import language

    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"repetition_penalty": repetition_penalty, "seed": seed, "stop": stop or ()}
    opened = _open(model, dtype, device)
    if interactive:
        _converse(language.Context(opened).feed(prompt), options)
    else:
        print_continuation(prompt, language.stream(opened, prompt, **options))


def _converse(opening: "Context", options: dict[str, Any]) -> None:
    """Continue each line of standard input, until it ends."""
    opening.copy().stream(**options)  # A bad option is refused before anything is typed.
    if sys.stdin is None:
        raise InputError("standard input is closed, so there is nothing to read")
    if isinstance(sys.stdin, io.TextIOWrapper):  # The tokenizer then names a byte that is no character.
        sys.stdin.reconfigure(errors="surrogateescape")
    context = opening.copy()
    while True:
        if sys.stdin.isatty():
            typer.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        print_continuation("", context.stream(line.rstrip("\r\n"), **options))
        # After its end mark, a model has only ever seen a new text begin.
        context = opening.copy() if context.ended else context.feed("\n")


@app.command("eval")
def evaluate(
    model: Model,
    texts: Texts,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    last: Annotated[float | None, Option(help="Score this share at the end of each file, even if trained on.")] = None,
    window: Annotated[int | None, Option(help="Clear the state after every so many tokens.")] = None,
    encoding: Encoding = None,
    dtype: Dtype = None,
    device: Device = "auto",
) -> None:
    """Score a model on each file, with its state carried through it, leaving out what it trained on."""
    from recurra import language

    _require_output()
    scores = language.evaluate(_open(model, dtype, device), texts, last=last, window=window, encoding=encoding)
    total = sum(scores.values(), language.Score())
    formats = {"bytes": ",", "tokens": ",", "nats_per_byte": ".4f", "bits_per_byte": ".4f", "perplexity": ",.3f"}
    if as_json:

        def figures(score: language.Score) -> dict[str, float | None]:
            return {name: x if math.isfinite(x := getattr(score, name)) else None for name in formats}

        files = [{"file": name, **figures(score)} for name, score in scores.items()]
        typer.echo(json.dumps({"files": files, "total": figures(total)}, indent=2))
        return
    typer.echo("".join(f"{name.replace('_per_', '/'):>12}" for name in formats) + "  file")
    for file, score in [*scores.items(), *([("(total)", total)] if len(scores) > 1 else [])]:
        typer.echo("".join(f"{getattr(score, name):>12{form}}" for name, form in formats.items()) + f"  {file}")


def print_continuation(prompt: str, pieces: Iterable[str]) -> None:
    _require_output()
    sys.stdout.write(prompt)
    for piece in pieces:
        sys.stdout.write(piece.translate(_CONTROL_CHARACTERS))
        sys.stdout.flush()
    print(flush=True)


def _require_output() -> None:
    if sys.stdout is None:
        raise InputError("standard output is closed, so there is nowhere to write the result")


def _open(source: str, dtype: str | None, device: str) -> Any:
    import torch

    from recurra.io import load
    from recurra.training import pick_device

    return load(source, dtype=getattr(torch, dtype) if dtype else None, device=pick_device(device))
