"""`vacetune preflight` estimates the time, memory and disk space of a run or a render."""

import sys
import time

from vacetune.cli.commands.render import experts_of, order_of
from vacetune.cli.job import Job
from vacetune.console import say
from vacetune.distributed import launcher
from vacetune.storage.files import write_json
from vacetune.workflows.preflight import preflight
from vacetune.workflows.preflight_render import preflight_render


def run(job: Job) -> None:
    if job.is_inference:
        order, start_up = order_of(job, job.arguments.out or job.output_dir / "out"), time.monotonic() - job.started
        report = preflight_render(job.config, experts_of(job), order, job.output_dir, start_up)
    else:
        report = preflight(job.config, job.output_dir)
    report.describe()
    if launcher.rank() == 0:
        write_json(job.output_dir / "preflight.json", report.model_dump(mode="json"))
    say(f"To report a problem, attach {job.output_dir / 'preflight.json'}")
    if report.failures:
        sys.exit(1)
