"""`vacetune preflight`"""

import sys

from vacetune.config.schema import Job
from vacetune.console import say
from vacetune.distributed import launcher
from vacetune.storage.files import write_json
from vacetune.workflows.preflight import forecast


def run(job: Job) -> None:
    report = forecast(job.run, job.folder)
    report.describe()
    if launcher.rank() == 0:
        write_json(job.folder / "preflight.json", report.model_dump(mode="json"))
    say(f"To report a problem, attach {job.folder / 'preflight.json'}")
    if report.failures:
        sys.exit(1)
