"""What happens to a window's frames on the host, once the model has made them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vacetune.data.grid import Region
from vacetune.data.types import Plates
from vacetune.rendering.drift import ColourAnchor, ColourMatch

# Changes one H x W x 3 frame in place, given its place in the window. It keeps no state, so frames may come in any
# order and on any thread.
FrameStep = Callable[[np.ndarray, int], None]


class Window(NamedTuple):
    """The frames that one window adds to its video, and the source's own if it has any."""

    frames: np.ndarray
    target: np.ndarray | None


@dataclass(frozen=True)
class DecodedWindow:
    """A window as the VAE gave it, with the steps that finish its frames.

    The next window needs only the last few, so the device's thread finishes those and leaves the rest to another.
    """

    decoded: np.ndarray  # T x H x W x 3, without padding
    plates: Plates
    inherited: Sequence[np.ndarray]  # its first frames, as the window before wrote them
    steps: Sequence[FrameStep]

    def last_frames(self, count: int) -> np.ndarray:
        return self._finished(range(len(self.decoded))[-count:])

    def finished(self) -> Window:
        new, target = range(len(self.inherited), len(self.decoded)), self.plates.target
        return Window(self._finished(new), None if target is None else target[new.start : new.stop])

    def _finished(self, places: range) -> np.ndarray:
        frames = self.decoded[places.start : places.stop].copy()
        for frame, place in zip(frames, places, strict=True):
            if place < len(self.inherited):
                frame[:] = self.inherited[place]
            else:
                for step in self.steps:
                    step(frame, place)
        return frames


def colour_matching(decoded: np.ndarray, given: np.ndarray, camera: Region) -> FrameStep:
    """The step that matches one camera's colours to the frames that its window was given."""
    match = ColourMatch(decoded[: len(given), *camera], given[:, *camera])

    def step(frame: np.ndarray, place: int) -> None:
        frame[camera] = match.matched(frame[camera])

    return step


def anchoring(anchor: ColourAnchor, guides: np.ndarray, camera: Region) -> FrameStep:
    """The step that holds one camera's still places at their first colours. `guides` are of the whole window."""

    def step(frame: np.ndarray, place: int) -> None:
        frame[camera] = anchor.pulled(frame[camera], guides[place][camera])

    return step
