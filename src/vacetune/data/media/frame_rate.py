"""Works out a video's frame rate from its timestamps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A cut by stream copy can keep a frame and lose the B-frames before it, so this many at either end may be out of step.
_FRAMES_AT_A_CUT = 3


class Timing(NamedTuple):
    """The spacing of a video's frames in time."""

    fps: float
    times: tuple[float, ...] | None = None  # of each frame, in seconds; only at a variable rate
    missing: int = 0  # how many frames would fit into the gaps in an otherwise constant rate


def timing_of(seconds: np.ndarray | None, stated_rates: Sequence[float], reorders: bool) -> Timing:
    """Returns the timing at a stated rate if the frames' times fit one, and otherwise at the measured rate.

    Args:
        seconds: Each frame's time since the first, or None if the timestamps are unusable.
        stated_rates: The rates that the file states, in frames per second, the most trusted first.
        reorders: Whether the video has B-frames.
    """
    if seconds is None:
        return Timing(stated_rates[0])
    for rate in stated_rates:
        if np.abs(seconds * rate - np.arange(len(seconds))).max() < 0.25:
            return Timing(rate)
    measured = Timing(float((len(seconds) - 1) / seconds[-1]), tuple(seconds.tolist()))
    for rate in stated_rates:
        ticks = np.round(seconds * rate)
        steps = np.diff(ticks)
        if np.abs(seconds * rate - ticks).max() < 0.25 and np.median(steps) == steps.min() == 1:
            missing, inner = int(ticks[-1]) + 1 - len(ticks), steps[_FRAMES_AT_A_CUT:-_FRAMES_AT_A_CUT]
            is_a_cut = reorders and (inner == 1).all() and steps.max() <= 16
            return Timing(rate, None, missing) if is_a_cut else measured._replace(missing=missing)
    return measured
