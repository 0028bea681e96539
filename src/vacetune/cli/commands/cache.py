"""`vacetune cache` encodes a dataset into the cache without training."""

from vacetune.cli.job import Job
from vacetune.workflows.cache import fill_cache


def run(job: Job) -> None:
    fill_cache(job.config, job.output_dir)
