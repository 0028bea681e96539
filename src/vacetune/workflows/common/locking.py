"""A lock that keeps a second job out of a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError


@contextmanager
def locked(lock_file: Path, key: str, ranks: Ranks) -> Iterator[None]:
    """Holds `lock_file` on the first rank during the block, or raises a UserError if another job holds it.

    `key` is the setting that names the folder, for the message. The lock ends with the process, even a killed one.
    Every rank must call it.
    """
    lock = FileLock(lock_file, timeout=0)

    def acquire() -> None:
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"{lock_file.parent} is in use by another live job. Stop that one, or set another {key}."
            ) from None

    ranks.run_on_first(acquire)
    try:
        yield
    finally:
        lock.release()
