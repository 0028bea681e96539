"""`vacetune render`"""

from vacetune.cli.job import Job
from vacetune.errors import UserError
from vacetune.workflows.render import RenderOrder, render
from vacetune.workflows.trained_run import open_experts


def run(job: Job) -> None:
    given = job.arguments
    if given.out is None:
        raise UserError("out= can't be null. Give the folder for the videos.")
    if given.format not in (None, "lerobot"):
        raise UserError(f"format={given.format} is for `export`. Use format=lerobot, or leave it out for plain videos.")
    experts = open_experts(job.run_path, given.partner, takes_files=True, averaged=job.config.ema.use)
    order = RenderOrder(given.out, given.looks, given.clips, job.names_data, as_lerobot=given.format == "lerobot")
    render(job.config, experts, order, job.output_dir)
