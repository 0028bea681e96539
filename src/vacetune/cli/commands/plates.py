"""`vacetune plates`"""

from vacetune.cli.job import Job
from vacetune.workflows.plates import write_plates


def run(job: Job) -> None:
    write_plates(job.config, job.output_dir / "plates", job.arguments.variant)
