"""What the launcher that started this process tells it, before any process group exists."""

import os
import secrets
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

from vacetune.storage.files import digest


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def asks_for_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def adopt_slurm_tasks() -> None:
    """submitit starts a task for each GPU, but doesn't set the variables that torch looks for."""
    if "SUBMITIT_EXECUTOR" in os.environ and "RANK" not in os.environ:
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)


@cache
def _store() -> Any:
    import torch.distributed

    store, _, _ = next(torch.distributed.rendezvous("env://"))
    return torch.distributed.PrefixStore(f"vacetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def launch_id() -> str:
    """The name of a new run folder. Ranks read their clocks at different times, so all take the first rank's."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    if world_size() == 1:
        return name
    if rank() == 0:
        _store().set("launch", name)
    return _store().get("launch").decode()


def report_once(message: str) -> None:
    """Print a last word from just one of the ranks that have it to say."""
    first = True
    with suppress(RuntimeError):  # the store may have gone with the rank that held it
        first = not _store.cache_info().currsize or _store().add(digest(message), 1) == 1
    if first:
        print(message, file=sys.stderr, flush=True)
    if world_size() > 1:
        # The launcher kills every rank when one exits, so let the others speak first.
        time.sleep(1)
