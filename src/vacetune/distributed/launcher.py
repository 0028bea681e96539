"""Reading the launcher's environment and using its key-value store, both of which need no process group."""

import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from vacetune.errors import UserError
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
    """Returns whether `accelerate launch` was configured to use FSDP."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def store(timeout_minutes: float = 30) -> Any:
    """Returns torch's key-value store for this job. The first call waits up to the timeout for all ranks to arrive."""
    import torch.distributed

    if not _stores:
        timeout = timedelta(minutes=max(timeout_minutes, _LEAST_MINUTES_TO_ARRIVE))
        try:
            if rank():
                _wait_for_the_first_rank(timeout.total_seconds())
            shared, _, _ = next(torch.distributed.rendezvous("env://", timeout=timeout))
        except (OSError, torch.distributed.DistError) as error:
            place, cause = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", str(error).splitlines()[0]
            raise UserError(
                f"The ranks did not meet at {place} ({cause.rstrip('.')}). Check each machine, and start again."
            ) from None
        prefix = f"vacetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        _stores.append(torch.distributed.PrefixStore(prefix, shared))
    return _stores[0]


def _wait_for_the_first_rank(seconds: float) -> None:
    """Waits until the first rank's store accepts connections, or raises `OSError` after `seconds`.

    torch would wait too, but it prints a C++ stack for each of its tries that fails.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 10).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def launch_id(timeout_minutes: float) -> str:
    """Returns the name for a new run folder. Every rank must call it.

    Ranks read their clocks at different times, so all take the first rank's name.
    """
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    if world_size() == 1:
        return name
    if rank() == 0:
        store(timeout_minutes).set("launch", name)
    return store(timeout_minutes).get("launch").decode()


def report_once(message: str) -> None:
    """Prints a final message to stderr from just one of the ranks that report it."""
    first = True
    with suppress(RuntimeError):  # the store may have gone with the rank that held it
        first = not _stores or store().add(digest(message), 1) == 1
    if first:
        print(message, file=sys.stderr, flush=True)
    if world_size() > 1:
        # The launcher kills every rank when one exits, so let the others print first.
        time.sleep(1)
