"""`vacetune preflight`"""

import sys

from vacetune.cli.job import Job
from vacetune.console import say
from vacetune.distributed import launcher
from vacetune.storage.files import write_json
from vacetune.workflows.preflight import preflight


def run(job: Job) -> None:
    report = preflight(job.config, job.output_dir)
    report.describe()
    if launcher.rank() == 0:
        write_json(job.output_dir / "preflight.json", report.model_dump(mode="json"))
    say(f"To report a problem, attach {job.output_dir / 'preflight.json'}")
    if report.failures:
        sys.exit(1)
