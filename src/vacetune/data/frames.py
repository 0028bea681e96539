"""Which frames of a clip are used. One list of indices serves all its streams."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import PositiveFloat, PositiveInt, field_validator

from vacetune.data.types import Clip
from vacetune.settings import Mark, Settings


def round_down_to_4k1(frames: int) -> int:
    return (frames - 1) // 4 * 4 + 1


class FramePolicy(Settings):
    """Chooses `count` frames, `stride` apart, after resampling the clip to `fps` if that is set."""

    count: Annotated[PositiveInt | None, Mark.DECIDES_VIDEOS]
    stride: PositiveInt
    fps: PositiveFloat | None

    @field_validator("count")
    @classmethod
    def _is_4k1(cls, count: int | None) -> int | None:
        if count is not None and count % 4 != 1:
            below = round_down_to_4k1(count)
            raise ValueError(f"Wan needs 4k+1 frames. Use {below} or {below + 4}.")
        return count

    @abstractmethod
    def positions(self, total: int, count: int, rng: np.random.Generator | None) -> Sequence[int]:
        """At most `count` rising positions below `total`. There is no `rng` in validation."""

    def choose(self, clip: Clip, rng: np.random.Generator | None) -> tuple[tuple[int, ...], int]:
        """`count` frame indices, and how many of them are not padding."""
        assert self.count is not None
        timeline = self._timeline(clip)
        chosen = [int(timeline[position]) for position in self.positions(len(timeline), self.count, rng)]
        return (*chosen, *[chosen[-1]] * (self.count - len(chosen))), len(chosen)

    def windows_in(self, clip: Clip) -> float:
        """How many windows' lengths of the clip training can choose among."""
        return 1

    def choose_at(self, clip: Clip, place: float) -> tuple[tuple[int, ...], int]:
        """As `choose`, for a clip of several windows: the one at `place`, from 0 at its start to 1 at its end."""
        timeline = self._timeline(clip)
        start = round(place * (len(timeline) - self._reach))
        return tuple(timeline[start : start + self._reach : self.stride].tolist()), self.count or 0

    @property
    def _reach(self) -> int:
        return ((self.count or 1) - 1) * self.stride + 1

    def filled_count(self, clips: Sequence[Clip], most: int) -> int:
        """The largest 4k+1, up to `most`, that more than half of the clips fill. Photos among videos don't count."""
        clips = [clip for clip in clips if clip.frames > 1] or clips
        lengths = sorted((len(self.positions(len(self._timeline(clip)), most, None)) for clip in clips), reverse=True)
        return round_down_to_4k1(lengths[len(lengths) // 2])

    def rate(self, clip: Clip) -> float:
        """Chosen frames per second of footage."""
        return (self.fps or clip.fps) / self.stride

    def _timeline(self, clip: Clip) -> np.ndarray:
        """The clip's frame for each tick of `fps`: the nearest in time."""
        if self.fps is None:
            return np.arange(clip.frames)
        times = np.array(clip.times) if clip.times else np.arange(clip.frames) / clip.fps
        ticks = np.arange(int((times[-1] + 0.5 / clip.fps) * self.fps - 1e-9) + 1) / self.fps
        return np.searchsorted((times[:-1] + times[1:]) / 2, ticks - 1e-9)


class FirstN(FramePolicy):
    """From the clip's start."""

    def positions(self, total: int, count: int, rng: np.random.Generator | None) -> Sequence[int]:
        return range(0, total, self.stride)[:count]


class LastN(FramePolicy):
    """From its end."""

    def positions(self, total: int, count: int, rng: np.random.Generator | None) -> Sequence[int]:
        return range(max(0, total - count * self.stride), total, self.stride)


class RandomN(FramePolicy):
    """From a seeded start in training, and from the clip's start in validation."""

    def positions(self, total: int, count: int, rng: np.random.Generator | None) -> Sequence[int]:
        starts = max(1, total - (count - 1) * self.stride)
        return range(int(rng.integers(starts)) if rng else 0, total, self.stride)[:count]

    def windows_in(self, clip: Clip) -> float:
        return max(1, len(self._timeline(clip)) / self._reach)


class Uniform(FramePolicy):
    """Spread evenly from the first frame to the last."""

    def positions(self, total: int, count: int, rng: np.random.Generator | None) -> Sequence[int]:
        if total <= count:
            return range(total)
        return [point * (total - 1) // max(1, count - 1) for point in range(count)]

    def rate(self, clip: Clip) -> float:
        indices, real = self.choose(clip, None)
        return clip.fps * (real - 1) / indices[-1] if indices[-1] else clip.fps
