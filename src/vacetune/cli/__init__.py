"""The command line."""

from vacetune.cli.app import main
from vacetune.cli.sweep_summary import SweepSummary

__all__ = ["SweepSummary", "main"]
