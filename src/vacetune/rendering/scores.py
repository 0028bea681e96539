"""How well a video holds together from window to window. All scores are in grey levels, and need no target."""

from dataclasses import dataclass, field

import cv2
import numpy as np


@dataclass
class Continuity:
    """The scores of each window that has been added."""

    seam: list[float | None] = field(default_factory=list)  # the mean change at its first frame; the first has none
    motion: list[float | None] = field(default_factory=list)  # the same between its other frames
    drift: list[float] = field(default_factory=list)  # how far its colours' means and spreads are from the first's
    _last_frame: np.ndarray | None = None
    _first_moments: np.ndarray | None = None

    def add(self, frames: np.ndarray) -> None:
        """Those that one window adds, as T x H x W x 3 uint8."""
        moments = np.hstack(cv2.meanStdDev(np.ascontiguousarray(frames).reshape(-1, frames.shape[2], 3)))
        if self._first_moments is None:
            self._first_moments = moments
        self.seam.append(None if self._last_frame is None else _change(self._last_frame, frames[0]))
        self.motion.append(_change(frames[:-1], frames[1:]) if len(frames) > 1 else None)
        self.drift.append(round(float(np.abs(moments - self._first_moments).sum(axis=1).mean()), 2))
        self._last_frame = frames[-1].copy()


def _change(before: np.ndarray, after: np.ndarray) -> float:
    return round(float((np.maximum(before, after) - np.minimum(before, after)).mean()), 2)
