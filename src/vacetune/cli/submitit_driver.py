"""Support for the driver, the process that submits a sweep's jobs to Slurm: their memory, states and faults."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from vacetune.config.overrides import CONF, key_of, options_of
from vacetune.errors import UserError

_LOG_LINES = 10


def host_memory_gb(*, _root_: DictConfig) -> int:
    """Returns the GB of host memory that one node of a job needs. It is an OmegaConf resolver.

    A sweep's jobs all ask for the same, so the largest of its models decides.
    """
    swept = {key_of(each): each.partition("=")[2] for each in _root_.hydra.overrides.task}
    names = set(re.findall(r"\w+", swept.get("model", ""))) & set(options_of("model"))
    models = [_root_.model, *(OmegaConf.load(CONF / f"model/{name}.yaml") for name in names)]
    streams = _root_.memory.stream_blocks or "true" in swept.get("memory.stream_blocks", "").lower()
    needs = (model.preset.get("host_gb", 64) + streams * model.preset.get("streamed_gb", 0) for model in models)
    return _root_.hydra.launcher.tasks_per_node * max(needs)


@contextmanager
def driving_slurm() -> Iterator[None]:
    """Has submitit notice a job that died, and turns its errors into messages."""
    if not find_spec("submitit"):
        yield
        return
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError

    submitit.SlurmJob.watcher = _job_watcher()
    try:
        yield
    except FailedJobError as error:
        raise UserError(f"Slurm refused the job. Check the keys under hydra.launcher.\n{str(error).strip()}") from None
    except UncompletedJobError as error:
        raise UserError(_without_result(str(error))) from None
    except RuntimeError as error:
        if "srun" in str(error) and not shutil.which("srun"):
            raise UserError("Slurm's commands are not on this machine. Start the sweep on a login node.") from None
        raise


def _without_result(message: str) -> str:
    """Rewords submitit's message about a job that left no result, and adds the end of that job's log."""
    found = re.match(r"Job (\S+) .* with path (.+)_result\.pkl\n.*\(state: (.*)\)", message)
    if not found:
        return message
    logs = [Path(f"{found[2]}_log.{kind}") for kind in ("err", "out")]
    lines = [f"Job {found[1]} ended without a result ({found[3]}). The sweep's other jobs go on without this driver."]
    for log in [each for each in logs if each.exists()][:1]:
        lines += [f"Log: {log}", *log.read_text(errors="replace").splitlines()[-_LOG_LINES:]]
    return "\n".join(lines)


def _job_watcher() -> Any:
    """Returns a submitit job watcher that falls back on `squeue` where the cluster has no accounting.

    submitit's own asks only `sacct`, so there it would wait for a killed job for ever.
    """
    from submitit.slurm.slurm import SlurmInfoWatcher

    class Watcher(SlurmInfoWatcher):
        def _make_command(self) -> list[str] | None:
            command = super()._make_command()
            if command is None or _has_accounting():
                return command
            return ["squeue", "--me", "--states=all", "--array", "--format=%i|%T"]

        def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
            text = string.decode() if isinstance(string, bytes) else string
            text = re.sub("CONFIGURING|SUSPENDED", "RUNNING", text.replace("JOBID|STATE", "JobID|State"))
            return super().read_info(text)

    # Slurm forgets a job five minutes after its end.
    return Watcher(delay_s=60)


@cache
def _has_accounting() -> bool:
    return bool(shutil.which("sacct")) and subprocess.run(["sacct", "--jobs=1"], capture_output=True).returncode == 0
