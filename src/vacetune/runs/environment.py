"""The code, packages and hardware on which a run's exact results depend."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import vacetune
from vacetune.distributed.devices import device_name
from vacetune.distributed.ranks import Ranks
from vacetune.storage.files import digest, file_digest


@cache
def code() -> dict[str, Any]:
    """Returns vacetune's version, its git commit if this is a checkout, and a digest of its source."""
    package, commit = Path(vacetune.__file__).parent, None
    if (package.parents[1] / ".git").exists():
        with suppress(OSError):
            described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(described, cwd=package, capture_output=True, text=True).stdout.strip() or None
    sources = digest([file_digest(path) for path in sorted(package.rglob("*.py"))])
    return {"version": vacetune.__version__, "commit": commit, "source_digest": sources}


@cache
def packages() -> dict[str, str]:
    """Returns the version of Python and of every installed package, by name."""
    found = {
        str(about["Name"]).lower(): about["Version"] for about in (each.metadata for each in metadata.distributions())
    }
    return {"python": platform.python_version(), **dict(sorted(found.items()))}


def driver() -> str | None:
    """Returns the version line of NVIDIA's kernel driver, or None if none is loaded."""
    path = Path("/proc/driver/nvidia/version")
    return path.read_text().partition("\n")[0] if path.exists() else None


def hardware(ranks: Ranks) -> dict[str, Any]:
    """Returns this rank's device, CUDA version, CPU type and thread count, and the number of ranks."""
    on_gpu = ranks.device.type == "cuda"
    return {
        "device": device_name(ranks.device),
        "cuda": torch.version.cuda if on_gpu else None,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "ranks": ranks.world_size,
    }
