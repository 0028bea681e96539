"""`vacetune sample` generates videos with a run's adapter."""

from vacetune.cli.job import Job
from vacetune.workflows.common.inference import ClipChoice
from vacetune.workflows.common.trained_run import open_experts
from vacetune.workflows.sample import sample


def run(job: Job) -> None:
    experts = open_experts(job.run_path, job.arguments.partner, takes_files=True, averaged=job.config.ema.use)
    sample(
        job.config,
        experts,
        job.output_dir,
        ClipChoice(job.names_data, job.arguments.clips, all_clips=job.arguments.all_clips),
    )
