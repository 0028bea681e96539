"""`vacetune masks` tracks the marked objects, and writes a page on which to judge and to mark them."""

from vacetune.cli.job import Job
from vacetune.workflows.masks import masks


def run(job: Job) -> None:
    masks(job.config, job.output_dir, job.arguments.episodes)
