"""Where a render's videos go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vacetune.data.media.video_writer import video_writer
from vacetune.data.whole_clips import WholeClip
from vacetune.rendering.windows import resized


@dataclass(frozen=True)
class VideoFiles:
    """A folder for each look, with an `.mp4` for each clip."""

    root: Path

    def paths(self, look: str, whole: WholeClip) -> list[str]:
        """Of the video's files, under the root."""
        return [f"{look}/{whole.id}.mp4"]

    def size_of(self, paths: Sequence[str]) -> int | None:
        """The bytes of a video's files, or None if one is missing."""
        files = [self.root / path for path in paths]
        return sum(file.stat().st_size for file in files) if all(map(Path.exists, files)) else None

    @contextmanager
    def writer(self, look: str, whole: WholeClip) -> Iterator[Callable[[np.ndarray], None]]:
        """Yield a function that takes each frame, at the size at which it was generated."""
        (path,), clip = self.paths(look, whole), whole.first
        with video_writer(self.root / path, clip.fps, whole.times, durable=True) as add:
            yield lambda frame: add(resized(frame, clip.size))
