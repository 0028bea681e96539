"""The command line."""

from vacetune.cli.app import SweepSummary, main

__all__ = ["SweepSummary", "main"]
