"""Logging a run's metrics. Only the first rank writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vacetune.distributed.ranks import Ranks
from vacetune.runs.metrics_file import MetricsFile
from vacetune.training.wandb_run import WandbRun


class Tracker:
    """A logger that writes to the metrics file and to W&B. Every rank must create it.

    It starts by dropping the rows after `start_step`, which will be redone. `latest` holds the last value of each
    metric, and `validated` the steps that have a validation loss.
    """

    def __init__(self, metrics: MetricsFile, ranks: Ranks, wandb: WandbRun | None, start_step: int) -> None:
        self._file = metrics if ranks.is_main else None
        self._wandb = wandb
        rows = ranks.run_on_first(lambda: metrics.rewind(start_step))
        self.latest = {name: value for row in rows for name, value in row.items()}
        self.validated = {row["step"] for row in rows if "val/loss" in row}
        if wandb:
            wandb.catch_up(rows)

    def log(self, step: int, values: Mapping[str, float], videos: Sequence[Path] = ()) -> None:
        self.latest |= values
        if "val/loss" in values:
            self.validated.add(step)
        if self._file:
            self._file.append(step, values)
        if self._wandb:
            self._wandb.log(step, values, videos)

    def flush(self) -> None:
        if self._file:
            self._file.flush()
