"""`vacetune preview` renders one window of a few episodes in every look."""

from vacetune.cli.commands.render import experts_of, order_of
from vacetune.cli.job import Job
from vacetune.workflows.preview import preview


def run(job: Job) -> None:
    preview(job.config, experts_of(job), order_of(job, job.output_dir / "_out"), job.output_dir)
