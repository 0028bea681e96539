"""`vacetune render` generates every frame of every clip, in each look."""

from pathlib import Path

from vacetune.cli.job import Job
from vacetune.errors import UserError
from vacetune.workflows.common.trained_run import TrainedExperts, open_experts
from vacetune.workflows.render import render
from vacetune.workflows.render.plan import RenderOrder


def run(job: Job) -> None:
    if job.arguments.out is None:
        raise UserError("out= can't be null. Give the folder for the videos.")
    order = order_of(job, job.arguments.out)
    render(job.config, experts_of(job), order, job.output_dir)


def order_of(job: Job, out: Path) -> RenderOrder:
    """Returns what the command line asks to be rendered into the folder `out`."""
    given = job.arguments
    if given.format not in (None, "lerobot"):
        raise UserError(f"format={given.format} is for `export`. Use format=lerobot, or leave it out for plain videos.")
    if given.merge and not given.format:
        raise UserError("merge=true writes a LeRobot dataset. Add format=lerobot.")
    if "originals" in job.typed and not given.merge:
        raise UserError("originals= says what a merged dataset holds. Add merge=true, or leave it out.")
    as_lerobot = given.format == "lerobot"
    return RenderOrder(
        out, given.looks, given.clips, job.names_data, as_lerobot, given.episodes, given.merge, given.originals
    )


def experts_of(job: Job) -> TrainedExperts | None:
    """Returns the trained experts that `run=` and `partner=` name, or None for the model as it was published."""
    given = job.arguments
    if given.run is None:
        if given.partner:
            raise UserError("partner= names the run of a second expert. Name the first with run=.")
        return None
    return open_experts(given.run, given.partner, takes_files=True, averaged=job.config.ema.use)
