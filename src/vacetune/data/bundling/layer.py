"""Opens and inspects one layer of loose footage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vacetune.data.media.frame_sequence import FrameSequence
from vacetune.data.media.inspection import VideoInfo
from vacetune.data.media.video import Kind
from vacetune.errors import UserError

_KINDS: dict[str, Kind] = {"depth": "gray", "seg": "gray", "mask": "alpha"}


@dataclass(frozen=True)
class FootageLayer:
    """One inspected input of `vacetune bundle`: its rgb, depth, seg, mask or normal."""

    sequence: FrameSequence
    info: VideoInfo

    @classmethod
    def open(cls, name: str, path: Path) -> "FootageLayer":
        """Decodes and returns the layer of that name. Raises `UserError` if it is damaged or cut short."""
        sequence = FrameSequence.at(path, holds_ids=name == "seg")
        info = sequence.inspect(_KINDS.get(name, "rgb"))
        if info.cut_short:
            raise UserError(f"{path} is cut short: it ends after {info.frames} frames. Copy it again.")
        return cls(replace(sequence, seek_points=info.seek_points), info)

    @property
    def path(self) -> Path:
        return self.sequence.path

    def colours(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the frames as H x W x 3 uint8 RGB."""
        return self.sequence.read(indices, "rgb")

    def values(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the frames as H x W stored numbers, from the first channel."""
        return self.sequence.read(indices, "gray")

    def opacities(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the frames' H x W alpha channels."""
        return self.sequence.read(indices, "alpha")
