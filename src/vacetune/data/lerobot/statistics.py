"""The statistics by which lerobot normalises a feature, for an episode and for a whole dataset."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

Statistics = dict[str, Any]  # nested lists, by name: min, max, mean, std, count, and quantiles such as q01
BASIC_NAMES = ("min", "max", "mean", "std", "count")
_LEVELS = np.arange(256) / 255


def histogram_of(frames: Iterable[np.ndarray]) -> np.ndarray:
    """3 x 256: how many pixels have each level in each channel."""
    counts = np.zeros((3, 256))
    for frame in frames:
        counts += [cv2.calcHist([frame], [channel], None, [256], [0, 256]).ravel() for channel in range(3)]
    return counts


def image_statistics(histogram: np.ndarray, frames: int, names: Iterable[str]) -> Statistics:
    """Of every pixel, in [0, 1] and in lerobot's shape of 3 x 1 x 1."""
    shares = histogram / histogram.sum(axis=1, keepdims=True)
    mean, present = shares @ _LEVELS, np.where(histogram > 0, _LEVELS, np.nan)
    spread = np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1))
    found = {"min": np.nanmin(present, axis=1), "max": np.nanmax(present, axis=1), "mean": mean, "std": spread}
    found |= {
        name: _LEVELS[(shares.cumsum(axis=1) >= share).argmax(axis=1)] for name, share in _quantiles(names).items()
    }
    return {name: values.reshape(3, 1, 1).tolist() for name, values in found.items()} | {"count": [frames]}


def column_statistics(values: np.ndarray, like: Statistics) -> Statistics:
    """Of rows x width values, under the names and in the shapes that the source has."""
    found = {"min": values.min(axis=0), "max": values.max(axis=0)}
    found |= {"mean": values.mean(axis=0, dtype=float), "std": values.std(axis=0, dtype=float)}
    found |= {name: np.quantile(values.astype(float), share, axis=0) for name, share in _quantiles(like).items()}
    fitting = {name: each for name, each in found.items() if name in like and np.size(like[name]) == each.size}
    counted = {"count": [len(values)]} if "count" in like else {}
    return like | {name: each.reshape(np.shape(like[name])).tolist() for name, each in fitting.items()} | counted


def pooled(episodes: Sequence[Mapping[str, Any]]) -> Statistics:
    """From those of the episodes. Quantiles can only be averaged, which is what lerobot does."""
    counts = np.array([np.ravel(each["count"])[0] for each in episodes])
    stacked = {name: np.array([each[name] for each in episodes], float) for name in episodes[0] if name != "count"}
    found = {name: np.average(values, axis=0, weights=counts) for name, values in stacked.items()}
    variances = stacked["std"] ** 2 + (stacked["mean"] - found["mean"]) ** 2
    found |= {"min": stacked["min"].min(axis=0), "max": stacked["max"].max(axis=0)}
    found["std"] = np.sqrt(np.average(variances, axis=0, weights=counts))
    return {name: values.tolist() for name, values in found.items()} | {"count": [int(counts.sum())]}


def _quantiles(names: Iterable[str]) -> dict[str, float]:
    return {name: int(name[1:]) / 100 for name in names if re.fullmatch(r"q\d\d", name)}
