"""`vacetune export` converts a run's adapter for other tools."""

from vacetune.cli.job import Job
from vacetune.errors import UserError
from vacetune.workflows.export import export


def run(job: Job) -> None:
    format, out = job.arguments.format, job.arguments.out
    if format is None or out is None:
        raise UserError("`export` needs a format= and an out= that are not null.")
    if format == "lerobot":
        raise UserError("format=lerobot is for `render`. Export as diffusers, comfyui, diffsynth or merged.")
    export(job.config, job.run_path, format, out, job.arguments.partner)
