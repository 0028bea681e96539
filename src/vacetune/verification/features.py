"""What the checks see of a frame: small pictures of it in which a change of look counts for little."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from vacetune.data.types import Size

Scores = dict[str, float]

LEAST_AROUND = 0.05  # the fraction of the frame that must lie outside the mask for that part to be judged
_AREA = 256 * 176  # pixels; the checks' distances are measured at this size
_WEAK_EDGE = 300  # squared gradient; weaker edges than this fade out, so that a flat area's noise has no direction


class Frame(NamedTuple):
    """One frame at the checks' size."""

    colours: np.ndarray  # H/2 x W/2 x 3 uint8
    grey: np.ndarray  # H x W uint8
    # H x W x 2 float32: the direction of edges at twice its angle, so that contrast, colour and polarity drop out.
    # At a lower resolution, edges that lie close together merge, and a slow motion's timing is lost.
    edges: np.ndarray


def working_size(size: Size) -> Size:
    """Returns the size, with even sides and this aspect, at which a video is checked."""
    scale = math.sqrt(_AREA / math.prod(size))
    return Size(*(max(32, 2 * round(side * scale / 2)) for side in size))


def shrunk(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Returns a frame or a uint8 mask at `size`."""
    # Halving is several times faster than averaging areas of any other size.
    while pixels.shape[0] >= 2 * size.height and pixels.shape[1] >= 2 * size.width:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR)


def frame_of(pixels: np.ndarray, size: Size) -> Frame:
    """Returns the features of an H x W x 3 uint8 frame of any size."""
    smooth = cv2.GaussianBlur(shrunk(pixels, size), (3, 3), 0.6)
    across, down = cv2.Sobel(smooth, cv2.CV_32F, 1, 0), cv2.Sobel(smooth, cv2.CV_32F, 0, 1)
    channel_sum = np.ones((1, 3), np.float32)
    xx, yy, xy = (
        cv2.transform(one * other, channel_sum) for one, other in ((across, across), (down, down), (across, down))
    )
    energy = xx + yy
    strength = energy + cv2.blur(energy, (7, 7)) + _WEAK_EDGE
    edges = cv2.GaussianBlur(cv2.merge([(xx - yy) / strength, 2 * xy / strength]), (3, 3), 0.7)
    grey = cv2.GaussianBlur(cv2.cvtColor(smooth, cv2.COLOR_RGB2GRAY), (3, 3), 0.7)
    return Frame(shrunk(smooth, Size(size.height // 2, size.width // 2)), grey, edges)


class Segment(NamedTuple):
    """Consecutive frames of one video, stacked."""

    colours: np.ndarray
    grey: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> "Segment":
        return cls(*map(np.stack, zip(*frames, strict=True)))

    def edges_at(self, frames: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the edges at those places, with the two values of each place side by side in the last axis."""
        _, height, width = self.grey.shape
        found = self.edges.view(np.complex64).take((frames * height + rows) * width + columns)
        return found.view(np.float32)


def grown(masks: np.ndarray, by: int) -> np.ndarray:
    """Returns T x H x W bool masks that reach `by` pixels further."""
    square = np.ones((2 * by + 1,) * 2, np.uint8)
    return np.stack([cv2.dilate(each.view(np.uint8), square) for each in masks]).view(bool)


def doubled(masks: np.ndarray) -> np.ndarray:
    """Returns masks with twice as many rows and columns."""
    return masks.repeat(2, axis=-2).repeat(2, axis=-1)


def differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the largest difference of any channel between two T x H x W x 3 uint8 videos."""
    red, green, blue = cv2.split(cv2.absdiff(*(each.reshape(-1, *each.shape[2:]) for each in (one, other))))
    return cv2.max(cv2.max(red, green), blue).reshape(one.shape[:3])


def cosine(product: Any, energy: Any, other_energy: Any) -> np.ndarray:
    """Returns the cosine between two vectors, from their dot product and their squared lengths."""
    return product / np.sqrt(energy * other_energy + 1e-6)


def dots(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the dot products along the last axis. Unlike `@`, it leaves no threads spinning on the other cores."""
    return np.einsum("...i,...i->...", one, other)


def worst_of(scores: Scores, others: Scores) -> Scores:
    """Returns the scores of both, with the higher one for a check that both have."""
    return scores | {name: max(value, scores.get(name, value)) for name, value in others.items()}
