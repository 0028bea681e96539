"""`vacetune render`"""

from vacetune.cli.job import Job
from vacetune.errors import UserError
from vacetune.workflows.render import render
from vacetune.workflows.trained_run import open_experts


def run(job: Job) -> None:
    given = job.arguments
    if given.out is None:
        raise UserError("out= can't be null. Give the folder for the videos.")
    experts = open_experts(job.run_path, given.partner, takes_files=True)
    render(job.config, experts, given.out, job.output_dir, given.looks, given.clips, job.names_data)
