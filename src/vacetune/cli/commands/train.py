"""`vacetune train` starts or resumes a training run."""

import math

from vacetune.cli.job import Job
from vacetune.errors import UserError
from vacetune.runs.folder import RunFolder
from vacetune.workflows.train import train


def run(job: Job) -> float | None:
    """Trains, and returns the last held-out loss, which is what a sweeper minimises.

    A run that validates but ends with no loss, or with NaN, gives infinity.
    """
    if resume := job.arguments.resume:
        own = RunFolder.locate(resume).path
        if not own.resolve() == resume.resolve() == job.output_dir.resolve():
            raise UserError(f"A run continues in its own folder, from its newest checkpoint. Give just resume={own}.")
    loss = train(job.config, job.output_dir, choices=job.choices, sweep=job.sweep).val_loss
    is_scored = job.config.validation.every > 0
    return math.inf if is_scored and (loss is None or math.isnan(loss)) else loss
