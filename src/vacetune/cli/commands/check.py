"""`vacetune check` decodes a dataset and lists every fault."""

import sys

from vacetune.cli.job import Job
from vacetune.workflows.check import check


def run(job: Job) -> None:
    if check(job.config, job.output_dir):
        sys.exit(1)
