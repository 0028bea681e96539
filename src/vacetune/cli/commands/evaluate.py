"""`vacetune evaluate` scores a run's adapter beside the base model."""

from vacetune.cli.job import Job
from vacetune.workflows.common.inference import ClipChoice
from vacetune.workflows.common.trained_run import open_experts
from vacetune.workflows.evaluate import evaluate


def run(job: Job) -> None:
    given = job.arguments
    choice = ClipChoice(job.names_data, given.clips, all_clips=given.all_clips)
    experts = open_experts(job.run_path, given.partner, averaged=job.config.ema.use)
    evaluate(job.config, experts, job.output_dir, choice, given.long_clips)
