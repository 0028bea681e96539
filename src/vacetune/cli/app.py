"""The `vacetune` command."""

import io
import math
import os
import shutil
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from vacetune import __version__, console
from vacetune.cli.catalogue import COMMANDS, command_help, help_text, require_arguments
from vacetune.cli.messages import exit_with, explained
from vacetune.cli.words import flags_and_overrides
from vacetune.config import overrides
from vacetune.config.overrides import GROUPS, key_of
from vacetune.config.stored import stored_choices, stored_run
from vacetune.distributed import joining, launcher
from vacetune.errors import Diverged, Stopped, UserError

_BOOKKEEPING = {".hydra", ".lock"}


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command line. A failure that the user can mend is printed, and ends in `SystemExit`."""
    command, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if "--version" in (command, *rest):
        return print(f"vacetune {__version__}")
    if {"-h", "--help"} & {command, *rest} or command == "help":
        # `python train.py --help` is where most people start, so it has the whole help.
        if topic := next((word for word in (command, *rest) if word in COMMANDS and word != "train"), None):
            return print(command_help(topic))
        return print(help_text({group: overrides.options_of(group) for group in GROUPS}))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A clip's name that the terminal can't show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _launch(command, rest)
    except (UserError, HydraException, OmegaConfBaseException, OSError) as error:
        exit_with(explained(error), 1)
    except KeyboardInterrupt:
        exit_with("Interrupted.", 130)
    return joining.leave()


def _launch(command: str, words: list[str]) -> None:
    """Prepare the command line for Hydra, which then runs one job, or each job of a sweep."""
    if command not in COMMANDS:
        raise UserError(f"`{command}` is not a command. Use one of: {', '.join(COMMANDS)}. See `vacetune --help`.")
    flags, typed = flags_and_overrides(words)
    multirun = bool({"-m", "--multirun"} & set(flags))
    typed = [overrides.as_typed(override, multirun) for override in typed]
    keys = set(map(key_of, typed))
    if not {"--cfg", "-c", "--info", "-i"} & set(flags):
        require_arguments(command, keys)
    added = []
    if run_folder := stored_run(typed):
        added += stored_choices(run_folder.read_record().choices, typed)
        if command == "train" and "hydra.run.dir" not in keys:
            added.append(f"hydra.run.dir={overrides.quoted(str(run_folder.path))}")
    if launcher.rank():
        added += ["++hydra.output_subdir=null", "++hydra.hydra_logging.root.level=ERROR"]
    # Users' own sources and augmentations lie where they start us, or beside their config files.
    beside = [flags[at + 1] for at, flag in enumerate(flags[:-1]) if flag in ("--config-dir", "-cd")]
    sys.path += [folder for folder in map(os.path.abspath, [".", *beside]) if folder not in sys.path]
    # The launch's name is in the environment so that Slurm jobs, requeued ones too, inherit it.
    os.environ |= {"HYDRA_FULL_ERROR": "1", "VACETUNE_LAUNCH": f"{launcher.launch_id()}-{command}"}
    sys.argv = [sys.argv[0], *flags, *added, *typed]

    results: list[float | None] = []

    @hydra.main(str(overrides.CONF), "config", version_base="1.3")
    def task(composed: DictConfig) -> float | None:
        results.append(_run_job(command, composed, {key_of(override) for override in added}))
        return results[-1]

    task()
    # A sweep of training runs has a summary of its own, which gives the status.
    if command != "train" and math.inf in results:
        exit_with(f"{results.count(math.inf)} of the sweep's {len(results)} jobs failed.", 1)


def _run_job(command: str, composed: DictConfig, added: set[str]) -> float | None:
    """Returns what a sweeper minimises. `added` are the keys of the overrides that the user didn't type."""
    from vacetune.cli.job import Job

    context = HydraConfig.get()
    folder, in_sweep = Path(context.runtime.output_dir), context.mode == RunMode.MULTIRUN
    try:
        launcher.adopt_slurm_tasks()
        typed = [override for override in context.overrides.task if key_of(override) not in added]
        job = Job.from_hydra(command, composed, typed)
        return import_module(f"vacetune.cli.commands.{command}").run(job)
    except Stopped as stop:
        resume = console.command("train", resume=folder)
        exit_with(f"Stopped by a signal, after saving step {stop.step}. To go on: {resume}", 128 + stop.signal)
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
        # A folder that Hydra named, and in which nothing was written.
        if folder.name == os.environ["VACETUNE_LAUNCH"] and {path.name for path in folder.glob("*")} <= _BOOKKEEPING:
            shutil.rmtree(folder, ignore_errors=True)
