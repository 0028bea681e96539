"""Running one job for Hydra, and what becomes of its failure in a sweep."""

import math
import os
import shlex
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from vacetune import console
from vacetune.cli import submitit_job
from vacetune.cli.endings import Endings
from vacetune.cli.messages import exit_with, explained
from vacetune.config.overrides import key_of, without_our_quotes
from vacetune.distributed import joining, launcher, slurm
from vacetune.errors import Diverged, UserError

if TYPE_CHECKING:
    from vacetune.runs.folder import RunFolder

_BOOKKEEPING = {".hydra", ".lock"}


def run_job(command: str, composed: DictConfig, added: set[str]) -> float | None:
    """Runs one job of a command, and returns the value that a sweeper minimises, if there is one.

    `added` are the keys of the overrides that the user didn't type. A job that fails while its sweep goes on gives
    infinity.
    """
    started = time.monotonic()
    from vacetune.cli.job import Job
    from vacetune.runs.folder import RunFolder

    context = HydraConfig.get()
    folder, in_sweep = Path(context.runtime.output_dir), context.mode == RunMode.MULTIRUN
    typed = [override for override in context.overrides.task if key_of(override) not in added]
    config_dirs = [source.path for source in context.runtime.config_sources if source.provider == "command-line"]
    endings = Endings(partial(_resume_command, command, RunFolder(folder), typed, config_dirs))

    def run() -> float | None:
        with endings.in_force():
            return import_module(f"vacetune.cli.commands.{command}").run(
                Job.from_hydra(command, composed, typed, started)
            )

    if in_sweep and submitit_job.is_launcher(context.launcher):
        return _run_submitted(run, folder)
    try:
        return run()
    except UserError as error:
        if in_sweep and (launcher.world_size() == 1 or isinstance(error, Diverged)):
            console.warn(f"This job failed, and the sweep goes on.\n{error}")
            return math.inf
        exit_with(str(error), 1)
    except Exception:
        # Hydra would swallow this rank's exception and start its next job, while the other ranks wait in this one.
        if in_sweep and launcher.world_size() > 1:
            traceback.print_exc()
            sys.exit(1)
        raise
    finally:
        # The ranks share the folder and end at different times, so another would remove it under the first.
        if launcher.rank() == 0:
            _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    """Remove a folder that Hydra named, and in which nothing was written."""
    if folder.name == os.environ["VACETUNE_LAUNCH"] and {path.name for path in folder.glob("*")} <= _BOOKKEEPING:
        shutil.rmtree(folder, ignore_errors=True)


def _run_submitted(run: Callable[[], float | None], folder: Path) -> float | None:
    """Runs a job that submitit started, and returns its result, or infinity after recording its failure.

    It is the only job of this process, and the sweep's driver waits for a result from each rank.
    """
    slurm.adopt_tasks()
    if launcher.rank() == 0:
        (folder / submitit_job.FAILURE_FILE).unlink(missing_ok=True)
    try:
        result = run()
    except (UserError, OSError) as error:
        print(f"Error: {(cause := explained(error))}", file=sys.stderr, flush=True)
    except Exception as error:
        traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"
    except SystemExit as exit:
        if exit.code != 1:
            raise
        cause = "The command ended with status 1."
    else:
        joining.leave()
        return result
    submitit_job.record_failure(folder, cause)
    joining.leave(together=False)
    return math.inf


def _resume_command(command: str, folder: "RunFolder", typed: list[str], config_dirs: list[str]) -> str:
    """Returns the command line that continues this job, or starts it again if it has no run record."""
    if command == "train" and folder.has_record:
        return console.command("train", resume=folder.path)
    words = [command, *(f"--config-dir={path}" for path in config_dirs), *map(without_our_quotes, typed)]
    return shlex.join(["vacetune", *words, *[f"hydra.run.dir={folder.path}"] * (command == "train")])
