"""The command line. Commands are thin calls on `perdure.Client`."""

from perdure.cli.app import main

__all__ = ["main"]
