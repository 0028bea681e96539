"""`vacetune replay` trains a stored run again, and compares the two bit for bit."""

import sys

from vacetune.cli.job import Job
from vacetune.console import say
from vacetune.training.settings import Logger
from vacetune.workflows.replay import replay


def run(job: Job) -> None:
    # A replay would otherwise show up in W&B as a second run.
    config = job.config if "logger" in job.typed else job.config.replace(logger=Logger())
    found = replay(config, job.run_path, job.output_dir, choices=job.choices, sweep=job.sweep)
    if found.is_identical:
        return say(
            f"\nIdentical: the replay's losses and weights equal those of {found.original}, bit for bit.", "bold"
        )
    where = "The logged losses agree, but the final weights differ."
    if found.first_different_step:
        where = f"The first step that differs is {found.first_different_step}."
    say(f"\nThe replay differs from {found.original}. {where}", "bold")
    say("\n".join(f"  {line}" for line in found.changes or ["Nothing that is recorded has changed."]))
    sys.exit(1)
