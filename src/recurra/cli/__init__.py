"""The `recurra` command: parse, call, print. Commands import PyTorch themselves, so that help is instant."""

from recurra.cli.app import main

__all__ = ["main"]
