"""Within a job that submitit started: requeueing it, and having its failure show in Slurm and in its driver."""

import atexit
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

FAILURE_FILE = "failure.txt"


def is_launcher(launcher: Any) -> bool:
    """Whether that section of Hydra's config has each job of a sweep run in processes of its own, by submitit."""
    return "submitit" in launcher._target_


def requeuer() -> Callable[[int], int]:
    """A function that gives the exit status for a signal, after submitit has requeued the job if it asks for that."""
    handler: Any = signal.getsignal(signal.SIGUSR2)

    def requeue(number: int) -> int:
        try:
            if number == signal.SIGUSR2 and getattr(handler, "__module__", "").startswith("submitit"):
                handler(number, None)
        except SystemExit as exit:
            return int(exit.code or 0)  # by which its local executor knows to start the job again
        return 128 + number

    return requeue


def record_failure(folder: Path, cause: str) -> None:
    """The first rank to fail leaves the cause for the driver, and the process will exit with 1.

    Exiting now would leave the driver without this job's result, and it would give up on the rest of its sweep.
    """
    import submitit

    paths = submitit.JobEnvironment().paths
    log = paths.stderr if paths.stderr.exists() else paths.stdout
    with suppress(OSError), (folder / FAILURE_FILE).open("x", errors="backslashreplace") as file:
        print(f"{cause}\nLog: {log}", file=file)
    atexit.register(os._exit, 1)
