"""The commands under one roof, and errors as one line."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from recurra import __version__
from recurra.cli import lm
from recurra.cli.demo import demo
from recurra.cli.export import export
from recurra.cli.forecast import forecast
from recurra.cli.info import info
from recurra.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(lm.app, name="lm")
for command in (demo, forecast, export, info):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"recurra {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fast, exact recurrent sequence models: RNN, GRU, LSTM and xLSTM."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit. Whatever the user can mend is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows would otherwise fail on most languages.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if "--quiet" not in (sys.argv if arguments is None else arguments):
        _show_notices()
    try:
        sys.exit(app(arguments, prog_name="recurra", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (InputError, ImportError, OSError) as error:
        _fail(str(error), 1)
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no exception class for the CPU running out.
        if not (isinstance(error, MemoryError) or "allocate memory" in str(error) or "out of memory" in str(error)):
            raise
        _fail("out of memory: try a smaller model or batch", 1)
    finally:
        _drop_unwritable_messages()


def _drop_unwritable_messages() -> None:
    """Python would try them again as it exits, and replace the command's exit status with 120."""
    try:
        if sys.stderr:
            sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _show_notices() -> None:
    """Let the library say when it compiles kernels, which would otherwise look like a hang."""
    logging.getLogger("recurra").setLevel(logging.INFO)
    logging.getLogger("recurra").handlers = [logging.StreamHandler()]


def _fail(message: str, status: int) -> NoReturn:
    if message:  # A bare `recurra` fails with none, having shown its help.
        typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
