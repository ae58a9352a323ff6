"""`recurra demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from recurra.cli.lm import print_continuation

PROMPT = 'The "for" statement'


def demo(minutes: Annotated[float, typer.Option(help="How long to train.")] = 1.0) -> None:
    """Train a small xLSTM on the language reference that comes with Python, and print what it writes."""
    from pydoc_data.topics import topics

    from recurra import language

    typer.echo("Training an xLSTM, byte by byte, on Python's language reference.", err=True)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "reference.txt")
        # Topics quote one another at length, and a repeated paragraph would make the held-out loss look too good.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        text.write_text("\n\n".join(paragraphs), encoding="utf-8")
        model = language.train(text, minutes=minutes, progress=True)
    typer.echo("\nIt writes:\n", err=True)
    print_continuation(PROMPT, language.stream(model, PROMPT, max_tokens=600, temperature=0.7, seed=0))
    typer.echo("\nFor text of your own: recurra lm train book.txt --out my-model", err=True)
