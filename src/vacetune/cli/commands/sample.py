"""`vacetune sample`"""

from vacetune.cli.job import Job
from vacetune.workflows.inference import ClipChoice
from vacetune.workflows.sample import sample
from vacetune.workflows.trained_run import open_experts


def run(job: Job) -> None:
    experts = open_experts(job.run_path, job.arguments.partner, takes_files=True, averaged=job.config.ema.use)
    sample(
        job.config,
        experts,
        job.output_dir,
        ClipChoice(job.names_data, job.arguments.clips, all_clips=job.arguments.all_clips),
    )
