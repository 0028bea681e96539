"""`vacetune replay`"""

import sys
from dataclasses import replace
from pathlib import Path

from vacetune.config.schema import Job
from vacetune.console import say
from vacetune.errors import UserError
from vacetune.runs.folder import locate
from vacetune.runs.metrics_file import MetricsFile
from vacetune.runs.record import Record, differences
from vacetune.training.settings import Logger
from vacetune.workflows import train


def run(job: Job) -> None:
    assert job.arguments.run is not None
    original, record = locate(job.arguments.run)
    if record.result is None:
        raise UserError(
            f"The run in {original} has not finished, so there is nothing to compare with. Resume it first."
        )
    if (job.folder / "run.json").exists():
        raise UserError(f"{job.folder} already holds a run. A replay needs a new hydra.run.dir.")
    from vacetune.workflows.trained_run import Trained

    Trained.at(original)
    settings = job.run if "logger" in job.typed else job.run.replace(logger=Logger())
    train.run(replace(job, run=settings), replayed=record)

    again = Record.read(job.folder)
    assert again.result is not None
    step = _first_difference(original, job.folder)
    if step is None and again.result.adapter_digest == record.result.adapter_digest:
        return say(f"\nIdentical: the replay's losses and weights equal those of {original}, bit for bit.", "bold")
    where = (
        f"The first step that differs is {step}." if step else "The logged losses agree, but the final weights differ."
    )
    say(f"\nThe replay differs from {original}. {where}", "bold")
    say("\n".join(f"  {line}" for line in _changes(record, again) or ["Nothing that is recorded has changed."]))
    sys.exit(1)


def _first_difference(original: Path, replay: Path) -> int | None:
    before, after = (
        {
            row["step"]: (row["train/loss"], row["train/grad_norm"])
            for row in MetricsFile(folder).rows()
            if "train/loss" in row
        }
        for folder in (original, replay)
    )
    return min((step for step in before.keys() & after.keys() if before[step] != after[step]), default=None)


def _changes(record: Record, again: Record) -> list[str]:
    lines = record.data_changes(again) + record.file_changes(again)
    lines += [line for key, line in differences(record.config, again.config) if not key.startswith("logger")]
    for start in record.starts:
        since = f" (the run, from step {start.from_step + 1})" if len(record.starts) > 1 else ""
        for part in ("code", "packages", "hardware"):
            lines += [line + since for _, line in differences(getattr(start, part), getattr(again, part), part)]
        lines += [f"changed at step {start.from_step}: {change}" for change in start.changes]
    return lines + ["trainer.deterministic was false"] * (not record.config["trainer"]["deterministic"])
