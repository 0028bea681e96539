"""Caches a clip's plates on the disk, so that its later looks neither decode it nor draw its control again."""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vacetune.data.types import Plates
from vacetune.rendering.footage import Footage

MAX_SPOOL_BYTES = 4e9
_LAYERS = ("target", "control", "fg_mask", "vace_mask")


def spool_bytes(footage: Footage) -> int:
    """Returns the most bytes that the footage's plates take: 8 a pixel, for an RGB target and control and two masks."""
    return 8 * len(footage.spans) * footage.window_length * math.prod(footage.size)


@dataclass
class Spool:
    """A disk cache of one clip's plates, as `.npy` files in `folder`."""

    folder: Path
    clip_id: str | None = None  # the clip whose plates are all stored, if any

    def has_room_for(self, footage: Footage) -> bool:
        """Returns whether the plates fit both `MAX_SPOOL_BYTES` and a sixteenth of the free disk space."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return spool_bytes(footage) <= min(MAX_SPOOL_BYTES, shutil.disk_usage(self.folder).free / 16)

    def recorded(self, footage: Footage, windows: Iterable[Plates]) -> Iterator[Plates]:
        """Yields `windows` unchanged, and stores them in place of the last clip's."""
        self.clip_id = None
        for path in self.folder.iterdir():
            path.unlink()
        for number, plates in enumerate(windows):
            yield plates
            for layer in _LAYERS:
                if (frames := getattr(plates, layer)) is not None:
                    np.save(self._file(number, layer), frames)
        self.clip_id = footage.whole.id

    def replayed(self, footage: Footage) -> Iterator[Plates]:
        """Yields the stored plates of each window, with no references or caption."""
        for number, span in enumerate(footage.spans):
            found = {layer: np.load(path) for layer in _LAYERS if (path := self._file(number, layer)).exists()}
            masks = found.get("fg_mask"), found.get("vace_mask")
            yield Plates(found.get("target"), found["control"], (), *masks, "", len(span))

    def _file(self, number: int, layer: str) -> Path:
        return self.folder / f"{number}-{layer}.npy"
