"""Where a render's videos go."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from vacetune.data.media.video_writer import video_writer
from vacetune.rendering.folder import ManifestRow
from vacetune.rendering.footage import Output

Writer = AbstractContextManager[Callable[[np.ndarray], None]]


class Destination(Protocol):
    """A form of output, with a folder for each look."""

    def identity(self) -> dict[str, Any]:
        """What must be the same when the job goes on."""
        ...

    def within(self, root: Path) -> "Destination":
        """The same form of output in another folder."""
        ...

    def intact(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        """Those of the manifest's rows whose videos are still there and whole."""
        ...

    def writer(self, look: str, output: Output) -> Writer:
        """Takes the frames at the source's size."""
        ...

    def described(self, look: str, output: Output) -> dict[str, Any]:
        """The `path` and `bytes` of a video that was just written, and anything else that its row is to say."""
        ...

    def measure(self, look: str, output: Output) -> None:
        """Do what `finish` will need of a finished video now, while the device is busy."""
        ...

    def finish(self, look: str) -> None:
        """Called on one rank, when all the look's videos are written."""
        ...


@dataclass(frozen=True)
class VideoFiles:
    """An `.mp4` for each clip or camera."""

    root: Path

    def identity(self) -> dict[str, Any]:
        return {"format": "mp4"}

    def within(self, root: Path) -> "VideoFiles":
        return VideoFiles(root)

    def intact(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        return [row for row in rows if has_size(self.root / row.path, row.bytes)]

    def writer(self, look: str, output: Output) -> Writer:
        return video_writer(self.root / look / f"{output.id}.mp4", output.clip.fps, output.times, durable=True)

    def described(self, look: str, output: Output) -> dict[str, Any]:
        path = f"{look}/{output.id}.mp4"
        return {"path": path, "bytes": (self.root / path).stat().st_size}

    def measure(self, look: str, output: Output) -> None:
        """Nothing more is needed of a plain video."""

    def finish(self, look: str) -> None:
        """Each video stands by itself."""


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size
