"""Remedies for drift: the errors that each window inherits from the last, and adds to. Frames are uint8 RGB."""

import cv2
import numpy as np

# The anchor works on a coarse grid, so that it moves colours and can't paste any detail.
_GRID_ROWS = 32
# In grey levels. A larger change of colour is an object or a shadow that the control doesn't show, and not drift.
_STILL_CONTROL, _MOST_DRIFT = 8, 48
# With less of the frame still than the first share, the camera has moved. Then only the frame's mean colour is
# pulled, and only part of the way, which bounds its drift and still lets another view have other colours.
_LOOSE_SHARE, _FIRM_SHARE, _LOOSE_PULL = 0.2, 0.4, 0.25
# Makes the correction fade out with the distance from the nearest still cell.
_FADE = 0.05


class ColourAnchor:
    """Holds each place at the colour that it had in one early frame, for as long as its control shows no change."""

    def __init__(self, frame: np.ndarray, guide: np.ndarray) -> None:
        """`guide` is what tells whether a place has changed: the frame's control, or the picture it is made from."""
        self._colours, self._guide = _coarse(frame), _coarse(guide)

    def pulled(self, frame: np.ndarray, guide: np.ndarray) -> np.ndarray:
        """A later H x W x 3 frame, with its still places pulled back to the anchored colours."""
        change = cv2.dilate(np.abs(_coarse(guide) - self._guide).max(axis=2), np.ones((3, 3), np.uint8))
        error, is_still = self._colours - _coarse(frame), change < _STILL_CONTROL
        trusted = (is_still & (np.abs(error).max(axis=2) < _MOST_DRIFT)).astype(np.float32)
        correction = _smoothed(error * trusted[..., None]) / (_smoothed(trusted)[..., None] + _FADE)
        firmness = float(np.interp(is_still.mean(), (_LOOSE_SHARE, _FIRM_SHARE), (0, 1)))
        correction = firmness * correction + (1 - firmness) * _LOOSE_PULL * error.mean(axis=(0, 1))
        return _as_bytes(frame + cv2.resize(correction, frame.shape[1::-1], interpolation=cv2.INTER_LINEAR))


class ColourMatch:
    """Scales and shifts each channel, so that a window's first frames get the statistics of those that it was given."""

    def __init__(self, first_frames: np.ndarray, given: np.ndarray) -> None:
        own, wanted = (each.reshape(-1, 3).astype(np.float32) for each in (first_frames, given))
        self._gain = (wanted.std(axis=0) + 1) / (own.std(axis=0) + 1)
        self._own_mean, self._wanted_mean = own.mean(axis=0), wanted.mean(axis=0)

    def matched(self, frame: np.ndarray) -> np.ndarray:
        return _as_bytes((frame - self._own_mean) * self._gain + self._wanted_mean)


def _coarse(frame: np.ndarray) -> np.ndarray:
    columns = max(1, round(_GRID_ROWS * frame.shape[1] / frame.shape[0]))
    return cv2.resize(frame.astype(np.float32), (columns, _GRID_ROWS), interpolation=cv2.INTER_AREA)


def _smoothed(grid: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(grid, (0, 0), 1)


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)
