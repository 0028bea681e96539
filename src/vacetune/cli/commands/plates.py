"""`vacetune plates` writes the pixels that the model would be given."""

from vacetune.cli.job import Job
from vacetune.workflows.plates import write_plates


def run(job: Job) -> None:
    write_plates(job.config, job.output_dir / "plates", job.arguments.variant)
