"""`vacetune preflight`"""

import sys

from vacetune import launcher
from vacetune.commands.forecast import forecast
from vacetune.config import Job
from vacetune.console import say
from vacetune.files import write_json


def run(job: Job) -> None:
    report = forecast(job.run, job.folder)
    report.describe()
    if launcher.rank() == 0:
        write_json(job.folder / "preflight.json", report.model_dump(mode="json"))
    say(f"To report a problem, attach {job.folder / 'preflight.json'}")
    if report.failures:
        sys.exit(1)
