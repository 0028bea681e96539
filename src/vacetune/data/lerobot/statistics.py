"""Computes the statistics by which lerobot normalises a feature, for an episode and for a whole dataset."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

Statistics = dict[str, Any]  # nested lists, by name: min, max, mean, std, count, and quantiles such as q01
BASIC_NAMES = ("min", "max", "mean", "std", "count")
_LEVELS = np.arange(256) / 255


def histogram_of(frames: Iterable[np.ndarray]) -> np.ndarray:
    """Returns 3 x 256 counts of the pixels at each level of each channel, over H x W x 3 uint8 frames."""
    counts = np.zeros((3, 256))
    for frame in frames:
        counts += [cv2.calcHist([frame], [channel], None, [256], [0, 256]).ravel() for channel in range(3)]
    return counts


def image_statistics(histogram: np.ndarray, frames: int, names: Iterable[str]) -> Statistics:
    """Returns a camera's statistics over all its pixels, in [0, 1] and in lerobot's shape of 3 x 1 x 1.

    Args:
        histogram: 3 x 256 pixel counts, as from `histogram_of`.
        frames: The number of frames, which is stored as `count`.
        names: The names of the source's statistics. Quantiles among them are computed as well as the basic ones.
    """
    fractions = histogram / histogram.sum(axis=1, keepdims=True)
    mean, present = fractions @ _LEVELS, np.where(histogram > 0, _LEVELS, np.nan)
    spread = np.sqrt((fractions * (_LEVELS - mean[:, None]) ** 2).sum(axis=1))
    found = {"min": np.nanmin(present, axis=1), "max": np.nanmax(present, axis=1), "mean": mean, "std": spread}
    found |= {
        name: _LEVELS[(fractions.cumsum(axis=1) >= quantile).argmax(axis=1)]
        for name, quantile in _quantiles(names).items()
    }
    return {name: values.reshape(3, 1, 1).tolist() for name, values in found.items()} | {"count": [frames]}


def column_statistics(values: np.ndarray, like: Statistics) -> Statistics:
    """Returns the statistics of rows x width `values`, with the names and shapes of the source's in `like`.

    An entry of `like` that is unknown, or is of another size, is kept unchanged.
    """
    found = {"min": values.min(axis=0), "max": values.max(axis=0)}
    found |= {"mean": values.mean(axis=0, dtype=float), "std": values.std(axis=0, dtype=float)}
    found |= {name: np.quantile(values.astype(float), quantile, axis=0) for name, quantile in _quantiles(like).items()}
    fitting = {name: each for name, each in found.items() if name in like and np.size(like[name]) == each.size}
    counted = {"count": [len(values)]} if "count" in like else {}
    return like | {name: each.reshape(np.shape(like[name])).tolist() for name, each in fitting.items()} | counted


def pooled(episodes: Sequence[Mapping[str, Any]]) -> Statistics:
    """Returns one feature's statistics over several episodes, from those of each episode.

    Quantiles can't be combined exactly, so they are averaged by count, as lerobot does.
    """
    counts = np.array([np.ravel(each["count"])[0] for each in episodes])
    stacked = {name: np.array([each[name] for each in episodes], float) for name in episodes[0] if name != "count"}
    found = {name: np.average(values, axis=0, weights=counts) for name, values in stacked.items()}
    variances = stacked["std"] ** 2 + (stacked["mean"] - found["mean"]) ** 2
    found |= {"min": stacked["min"].min(axis=0), "max": stacked["max"].max(axis=0)}
    found["std"] = np.sqrt(np.average(variances, axis=0, weights=counts))
    return {name: values.tolist() for name, values in found.items()} | {"count": [int(counts.sum())]}


def _quantiles(names: Iterable[str]) -> dict[str, float]:
    """Returns the fraction for each name that is a quantile's, such as 0.01 for `q01`."""
    return {name: int(name[1:]) / 100 for name in names if re.fullmatch(r"q\d\d", name)}
