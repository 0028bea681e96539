"""One layer of loose footage, inspected."""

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
    """The rgb, depth, seg, mask or normal that `vacetune bundle` was given."""

    sequence: FrameSequence
    info: VideoInfo

    @classmethod
    def open(cls, name: str, path: Path) -> "FootageLayer":
        sequence = FrameSequence.at(path, holds_ids=name == "seg")
        info = sequence.inspect(_KINDS.get(name, "rgb"))
        if info.cut_short:
            raise UserError(f"{path} is cut short: it ends after {info.frames} frames. Copy it again.")
        return cls(replace(sequence, seek_points=info.seek_points), info)

    @property
    def path(self) -> Path:
        return self.sequence.path

    def colours(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        return self.sequence.read(indices, "rgb")

    def values(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        return self.sequence.read(indices, "gray")

    def opacities(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        return self.sequence.read(indices, "alpha")
