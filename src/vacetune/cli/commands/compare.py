"""`vacetune compare` ranks finished runs on the same held-out clips."""

from vacetune.cli.job import Job
from vacetune.workflows.compare import compare


def run(job: Job) -> None:
    compare(job.arguments.runs or (), job.output_dir, job.arguments.clips)
