"""What the launcher that started this process tells it, before any process group exists."""

import os
import secrets
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from vacetune.storage.files import digest

# Ranks that were started together can be this far apart after importing torch.
_LEAST_MINUTES_TO_ARRIVE = 1
_stores: list[Any] = []


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def asks_for_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def store(timeout_minutes: float = 30) -> Any:
    """torch's key-value store for this job. The first call waits that long for all ranks to arrive."""
    import torch.distributed

    if not _stores:
        timeout = timedelta(minutes=max(timeout_minutes, _LEAST_MINUTES_TO_ARRIVE))
        shared, _, _ = next(torch.distributed.rendezvous("env://", timeout=timeout))
        prefix = f"vacetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        _stores.append(torch.distributed.PrefixStore(prefix, shared))
    return _stores[0]


def launch_id(timeout_minutes: float) -> str:
    """The name of a new run folder. Ranks read their clocks at different times, so all take the first rank's."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    if world_size() == 1:
        return name
    if rank() == 0:
        store(timeout_minutes).set("launch", name)
    return store(timeout_minutes).get("launch").decode()


def report_once(message: str) -> None:
    """Print a last word from just one of the ranks that have it to say."""
    first = True
    with suppress(RuntimeError):  # the store may have gone with the rank that held it
        first = not _stores or store().add(digest(message), 1) == 1
    if first:
        print(message, file=sys.stderr, flush=True)
    if world_size() > 1:
        # The launcher kills every rank when one exits, so let the others speak first.
        time.sleep(1)
