"""The interface through which a render writes its videos, and its implementation for plain `.mp4` files."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vacetune.data.media.video_writer import video_writer
from vacetune.rendering.folder import ManifestRow
from vacetune.rendering.footage import Output

Writer = AbstractContextManager[Callable[[np.ndarray], None]]


class Finished(NamedTuple):
    """The rows of a finished job's folder."""

    rows: list[ManifestRow]  # for the manifest
    set_aside: list[ManifestRow]  # of videos that are kept, but are in no dataset and no part of the job


class Destination(Protocol):
    """An output format of a render."""

    def within(self, root: Path) -> "Destination":
        """Returns a destination of the same format in the folder `root`."""
        ...

    def copied_bytes(self) -> int:
        """Returns the size of the source's files that the output will hold beside its videos."""
        ...

    def intact(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        """Returns those of the manifest's rows whose videos still exist and are complete."""
        ...

    def withdraw(self, rows: Sequence[ManifestRow]) -> None:
        """Removes the videos of these rows, which are wrong, with whatever was made from them."""
        ...

    def writer(self, look: str, output: Output) -> Writer:
        """Returns a context manager whose value writes one H x W x 3 uint8 frame, at the source's size."""
        ...

    def described(self, look: str, output: Output) -> dict[str, Any]:
        """Returns manifest fields for a video that was just written: `path`, `bytes` and any of the format's own."""
        ...

    def measure(self, row: ManifestRow) -> None:
        """Computes what `finish` will need from a finished video, ahead of time and while the device is busy."""
        ...

    def finish(self, looks: Sequence[str], rows: Sequence[ManifestRow]) -> Finished:
        """Completes the output of the job's looks, given all the folder's rows. One rank calls it, last of all."""
        ...


@dataclass(frozen=True)
class VideoFiles:
    """A destination that writes an `.mp4` for each clip or camera, as `<root>/<look>/<id>.mp4`."""

    root: Path

    def within(self, root: Path) -> "VideoFiles":
        return VideoFiles(root)

    def copied_bytes(self) -> int:
        return 0

    def intact(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        return [row for row in rows if has_size(self.root / row.path, row.bytes)]

    def withdraw(self, rows: Sequence[ManifestRow]) -> None:
        for row in rows:
            (self.root / row.path).unlink(missing_ok=True)

    def writer(self, look: str, output: Output) -> Writer:
        return video_writer(self.root / look / f"{output.id}.mp4", output.clip.fps, output.times, durable=True)

    def described(self, look: str, output: Output) -> dict[str, Any]:
        path = f"{look}/{output.id}.mp4"
        return {"path": path, "bytes": (self.root / path).stat().st_size}

    def measure(self, row: ManifestRow) -> None:
        """Does nothing, because `finish` needs no measurements."""

    def finish(self, looks: Sequence[str], rows: Sequence[ManifestRow]) -> Finished:
        """Changes nothing, because each video is complete once it is written."""
        return Finished(list(rows), [])


def has_size(path: Path, size: int) -> bool:
    """Returns whether `path` is a file of exactly `size` bytes."""
    return path.is_file() and path.stat().st_size == size
