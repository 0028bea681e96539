"""What the checks see of a frame: small pictures of it in which a change of look counts for little."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from vacetune.data.types import Size

_AREA = 256 * 176  # pixels; the checks' distances are measured at this size
_WEAK_EDGE = 300  # squared gradient; weaker edges than this fade out, so that a flat area's noise has no direction


class Frame(NamedTuple):
    """One frame at the checks' size."""

    colours: np.ndarray  # H/2 x W/2 x 3 uint8
    grey: np.ndarray  # H x W uint8
    # H/2 x W/2 x 2 float32: the direction of edges at twice its angle, so that contrast, colour and polarity drop out.
    edges: np.ndarray


def working_size(size: Size) -> Size:
    """Returns the size, with even sides and this aspect, at which a video is checked."""
    scale = math.sqrt(_AREA / math.prod(size))
    return Size(*(max(32, 2 * round(side * scale / 2)) for side in size))


def shrunk(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Returns a frame or a uint8 mask at `size`."""
    is_smaller = size.width < pixels.shape[1]
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA if is_smaller else cv2.INTER_LINEAR)


def frame_of(pixels: np.ndarray, size: Size) -> Frame:
    """Returns the features of an H x W x 3 uint8 frame of any size."""
    smooth = cv2.GaussianBlur(shrunk(pixels, size), (5, 5), 0.9)
    across, down = cv2.Sobel(smooth, cv2.CV_32F, 1, 0), cv2.Sobel(smooth, cv2.CV_32F, 0, 1)
    channel_sum, half = np.ones((1, 3), np.float32), Size(size.height // 2, size.width // 2)
    xx, yy, xy = (
        shrunk(cv2.transform(one * other, channel_sum), half)
        for one, other in ((across, across), (down, down), (across, down))
    )
    strength = xx + yy + cv2.blur(xx + yy, (7, 7)) + _WEAK_EDGE
    edges = cv2.GaussianBlur(cv2.merge([(xx - yy) / strength, 2 * xy / strength]), (3, 3), 0.7)
    return Frame(shrunk(smooth, half), cv2.cvtColor(smooth, cv2.COLOR_RGB2GRAY), edges)


class Segment(NamedTuple):
    """Consecutive frames of one video, stacked."""

    colours: np.ndarray
    grey: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> "Segment":
        return cls(*map(np.stack, zip(*frames, strict=True)))
