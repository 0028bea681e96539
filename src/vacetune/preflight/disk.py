"""The disk space that a run will take, and whether its filesystems have it."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vacetune.wan.memory import GB


class DiskNeed(NamedTuple):
    what: str
    setting: str  # that moves it elsewhere
    folder: Path
    size: float  # in bytes
    present: float = 0  # bytes in the folder that may already be part of it


def shortfalls(needs: Sequence[DiskNeed]) -> Iterator[str]:
    """A line for each filesystem that is too full for all that will go on it."""
    by_filesystem = defaultdict(list)
    for need in needs:
        existing = next(folder for folder in (need.folder, *need.folder.parents) if folder.exists())
        by_filesystem[existing.stat().st_dev].append((existing, need))
    for together in by_filesystem.values():
        folder, size = together[0][0], sum(max(0, need.size - need.present) for _, need in together)
        if size > (free := shutil.disk_usage(folder).free):
            yield (
                f"The disk of {folder} has {free / GB:.3g} GB free, and {size / GB:.3g} GB are needed for "
                f"{' and '.join(need.what for _, need in together)}. "
                f"Free some space, or set {' or '.join(need.setting for _, need in together)}."
            )
