"""The command line."""

from lambdapack.cli.commands import main

__all__ = ["main"]
