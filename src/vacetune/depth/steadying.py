"""Making the depth of single frames steady enough for a video."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

_STILL_LEVELS = 8  # a pixel whose colour changes by far fewer 8-bit levels is taken not to have moved
_MEMORY = 0.7  # the fraction of the last frame's depth that such a pixel keeps
_MOVED_WEIGHT = 0.01  # so that a frame in which all has moved can still be aligned


def steadied(
    estimates: Iterable[tuple[np.ndarray, np.ndarray]], is_metric: bool, fades: bool = False
) -> Iterator[np.ndarray]:
    """Yields each frame's inverse depth, blended with the previous frame's wherever the picture holds still.

    `estimates` are pairs of an H x W x 3 uint8 frame and its map, which may be smaller.

    A relative model picks a new scale and shift for each frame, so each map is first fitted to the one before, as
    that was before its blending. Blending narrows a map's range a little, and a fit to the blended one would add that
    up until the depth has faded. `fades` asks for just that, for the runs that were trained on it.
    """
    last_picture, blended, unblended = None, np.empty(0), np.empty(0)
    for frame, depth in estimates:
        small = cv2.resize(frame, depth.shape[::-1], interpolation=cv2.INTER_AREA)
        picture = cv2.GaussianBlur(small.astype(np.float32), (0, 0), 1)
        if last_picture is not None:
            stillness = np.exp(-np.square(np.abs(picture - last_picture).max(axis=2) / _STILL_LEVELS))
            depth = depth if is_metric else _fitted(depth, blended if fades else unblended, stillness + _MOVED_WEIGHT)
            blended = depth + _MEMORY * stillness * (blended - depth)
        else:
            blended = depth
        last_picture, unblended = picture, depth
        yield blended


def _fitted(depth: np.ndarray, wanted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `depth`, scaled and shifted to the weighted mean and standard deviation of `wanted`.

    A least-squares fit would shrink the depth a little at every frame.
    """
    (mean, spread), (wanted_mean, wanted_spread) = (_moments(each, weights) for each in (depth, wanted))
    return (depth - mean) * (wanted_spread / spread if spread and wanted_spread else 1) + wanted_mean


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Returns the weighted mean and standard deviation."""
    mean = np.average(values.astype(float), weights=weights)
    return float(mean), float(np.sqrt(np.average(np.square(values - mean), weights=weights)))
