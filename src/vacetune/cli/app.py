"""The `vacetune` command."""

import errno
import io
import math
import os
import re
import shlex
import shutil
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vacetune import __version__, console
from vacetune.cli.catalogue import COMMANDS, help_text, require_arguments
from vacetune.config import overrides
from vacetune.config.overrides import GROUPS, key_of, value_of
from vacetune.distributed import launcher, ranks
from vacetune.errors import Diverged, Stopped, UserError

if TYPE_CHECKING:
    from vacetune.config.schema import Job

_BOOKKEEPING = {".hydra", ".lock"}
_FLAGS_WITH_A_VALUE = {
    "--config-dir",
    "-cd",
    "--config-name",
    "-cn",
    "--config-path",
    "-cp",
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--info",
    "-i",
}


def main(argv: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if "--version" in (command, *rest):
        return print(f"vacetune {__version__}")
    if {"-h", "--help"} & {command, *rest} or command == "help":
        return print(help_text({group: overrides.options_of(group) for group in GROUPS}))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A clip's name that the terminal can't show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _launch(command, rest)
    except (UserError, HydraException, OmegaConfBaseException, OSError) as error:
        _exit(_explained(error), 1)
    except KeyboardInterrupt:
        _exit("Interrupted.", 130)
    return ranks.leave()


def _launch(command: str, words: list[str]) -> None:
    if command not in COMMANDS:
        raise UserError(f"`{command}` is not a command. Use one of: {', '.join(COMMANDS)}. See `vacetune --help`.")
    flags, typed = _split(words)
    multirun = bool({"-m", "--multirun"} & set(flags))
    typed = [overrides.as_typed(override, multirun) for override in typed]
    keys = set(map(key_of, typed))
    if not {"--cfg", "-c", "--info", "-i"} & set(flags):
        require_arguments(command, keys)
    added = []
    if stored := _stored_run(command, typed):
        added += overrides.stored_choices(stored[1].choices, typed)
        if command == "train" and "hydra.run.dir" not in keys:
            added.append(f"hydra.run.dir={overrides.quoted(str(stored[0]))}")
    if launcher.rank():
        added += ["++hydra.output_subdir=null", "++hydra.hydra_logging.root.level=ERROR"]
    # Users' own sources and augmentations lie where they start us, or beside their config files.
    beside = [flags[at + 1] for at, flag in enumerate(flags[:-1]) if flag in ("--config-dir", "-cd")]
    sys.path += [folder for folder in map(os.path.abspath, [".", *beside]) if folder not in sys.path]
    # The launch's name is in the environment so that Slurm jobs, requeued ones too, inherit it.
    os.environ |= {"HYDRA_FULL_ERROR": "1", "VACETUNE_LAUNCH": f"{launcher.launch_id()}-{command}"}
    sys.argv = [sys.argv[0], *flags, *added, *typed]

    @hydra.main(str(overrides.CONF), "config", version_base="1.3")
    def task(config: DictConfig) -> float | None:
        return _run_job(command, config, {key_of(override) for override in added})

    task()


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags, and the overrides. Hydra itself refuses overrides on both sides of a flag."""
    flags: list[str] = []
    typed = []
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("-"):
            flags += word.split("=", 1)
        elif before in _FLAGS_WITH_A_VALUE and "=" not in word:
            flags.append(word)
        elif "=" in word or re.fullmatch(r"~[\w.]+", word):
            typed.append(word)
        elif Path(word).is_dir():
            raise UserError(f"`{word}` needs a key in front, such as run={word}, resume={word} or data.root={word}.")
        else:
            raise UserError(f"`{word}` is not key=value. Type it as optim.lr=1e-4, or as caption='two words'.")
    known = _FLAGS_WITH_A_VALUE | {"-m", "--multirun", "--resolve", "--hydra-help"}
    if unknown := [flag for flag in flags if flag.startswith("-") and flag not in known]:
        raise UserError(f"{unknown[0]} is not an option. Settings are typed as key=value, such as optim.lr=1e-4.")
    return flags, typed


def _stored_run(command: str, typed: Sequence[str]) -> tuple[Path, Any] | None:
    named = value_of("resume" if command == "train" else "run", typed)
    if named is None:
        return None
    if not isinstance(named, str):
        raise UserError("Name one run at a time. To continue a sweep, start it again with the same hydra.sweep.dir.")
    from vacetune.runs.folder import locate

    return locate(Path(named).expanduser().absolute())


def _run_job(command: str, config: DictConfig, added: set[str]) -> float | None:
    context = HydraConfig.get()
    folder, in_sweep = Path(context.runtime.output_dir), context.mode == RunMode.MULTIRUN
    try:
        launcher.adopt_slurm_tasks()
        job = _job(command, config, [override for override in context.overrides.task if key_of(override) not in added])
        return import_module(
            f"vacetune.{'cli.commands' if command in ('bundle', 'preflight') else 'workflows'}.{command}"
        ).run(job)
    except Stopped as stop:
        resume = console.command("train", resume=folder)
        _exit(f"Stopped by a signal, after saving step {stop.step}. To go on: {resume}", 128 + stop.signal)
    except UserError as error:
        if in_sweep and (launcher.world_size() == 1 or isinstance(error, Diverged)):
            console.warn(f"This job failed, and the sweep goes on.\n{error}")
            return math.inf

        _exit(str(error), 1)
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


def _job(command: str, config: DictConfig, typed: list[str]) -> "Job":
    from vacetune.config.schema import Job, build

    context = HydraConfig.get()
    tree: Any = OmegaConf.to_container(config, resolve=True)
    choices = {group: option for group, option in context.runtime.choices.items() if group in GROUPS and option}
    if stored := _stored_run(command, typed):
        tree, choices = (
            overrides.laid_over(stored[1].config, stored[1].choices, tree, typed),
            stored[1].choices | {group: option for group, option in choices.items() if group in map(key_of, typed)},
        )
    elif tree.get("resume"):
        raise UserError("Type resume=DIR on the command line. In a config file it would be ignored.")
    sweep = Path(context.sweep.dir).absolute().name if context.mode == RunMode.MULTIRUN else None
    return Job(*build(tree), Path(context.runtime.output_dir), frozenset(map(key_of, typed)), choices, sweep)


class SweepSummary(Callback):
    def on_multirun_end(self, config: DictConfig, **others: Any) -> None:
        from vacetune.cli.sweep_summary import summarise

        if launcher.rank() == 0:
            folders = Path(config.hydra.sweep.dir).glob("*/.hydra/overrides.yaml")
            jobs = {path.parents[1]: [str(override) for override in OmegaConf.load(path)] for path in folders}
            if os.environ["VACETUNE_LAUNCH"].endswith("train"):
                summarise(jobs)


def _explained(error: Exception) -> str:
    message = str(error)
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        line = shlex.quote(f"{key}={overrides.quoted(value)}")
        return f"Hydra can't parse {error.override}. If the value is plain text, type: {line}"
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return f"{group}={option} is not an option. Use one of: {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '([^']+)'", message):
        return str(overrides.unknown_key(unknown[1]))
    if swept := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{swept[1]} has several values. Add -m to sweep over them, or put a list in [brackets]."
    if isinstance(error, OSError) and error.strerror:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space" in error.strerror
        advice = "Free some space and start again; nothing saved is lost." if full else "Check the path and its rights."
        return f"{error.filename or 'A file operation failed'}: {error.strerror}. {advice}"
    return message


def _exit(message: str, status: int) -> NoReturn:
    launcher.report_once(f"Error: {message}" if status == 1 else message)
    sys.exit(status)
