"""Computes the statistics by which lerobot normalises a feature, for an episode and for a whole dataset."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

Statistics = dict[str, Any]  # nested lists, by name: min, max, mean, std, count, and quantiles such as q01
BASIC_NAMES = ("min", "max", "mean", "std", "count")
_NAMES = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")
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


class ColumnSummary:
    """The statistics of one numeric column for each episode, and for all together.

    They are exact, except that a large dataset's quantiles come from an even sample of its rows.
    """

    def __init__(self, sampled_fraction: float) -> None:
        self._stride, self._rows = max(1, math.ceil(1 / sampled_fraction)), 0
        self._episodes: dict[int, np.ndarray] = {}  # a row for each of `_NAMES`
        self._counts: dict[int, int] = {}
        self._sample: list[np.ndarray] = []
        self._is_whole_numbers = True

    def add(self, number: int, values: np.ndarray) -> None:
        """Measures an episode's rows x width `values`."""
        self._is_whole_numbers &= values.dtype.kind in "iu"
        ordered = np.sort(values.astype(float), axis=0)
        moments = [ordered[0], ordered[-1], ordered.mean(axis=0), ordered.std(axis=0)]
        self._episodes[number], self._counts[number] = np.vstack([*moments, _quantiles_of(ordered)]), len(values)
        self._sample.append(values[-self._rows % self._stride :: self._stride].copy())
        self._rows += len(values)

    def covers(self, episodes: int) -> bool:
        """Returns whether that many episodes were measured, all with the same width."""
        return len(self._episodes) == episodes and len({each.shape for each in self._episodes.values()}) == 1

    def of_episode(self, number: int, like: Statistics) -> Statistics:
        """Returns an episode's statistics, with the names and shapes of the source's in `like`."""
        return self._shaped(dict(zip(_NAMES, self._episodes[number], strict=True)), self._counts[number], like)

    def of_all(self, like: Statistics) -> Statistics:
        """Returns the statistics of all episodes, with the names and shapes of the source's in `like`."""
        episodes = [
            dict(zip(_NAMES[:4], each, strict=False)) | {"count": self._counts[number]}
            for number, each in self._episodes.items()
        ]
        found = {name: np.array(values) for name, values in pooled(episodes).items() if name != "count"}
        sample, quantiles = np.concatenate(self._sample).astype(float), _quantiles(like)
        found |= {name: np.quantile(sample, fraction, axis=0) for name, fraction in quantiles.items()}
        return self._shaped(found, self._rows, like)

    def _shaped(self, found: dict[str, np.ndarray], count: int, like: Statistics) -> Statistics:
        """An entry of `like` that is unknown or of another size is kept. One that is None takes the column's width."""
        found |= {name: found[name].astype(int) for name in ("min", "max") if self._is_whole_numbers}
        shapes = {name: np.shape(each) if each is not None else (len(found["min"]),) for name, each in like.items()}
        fitting = {name: each for name, each in found.items() if name in like and math.prod(shapes[name]) == each.size}
        own = {name: each.reshape(shapes[name]).tolist() for name, each in fitting.items()}
        own |= {"count": [count]} if "count" in like else {}
        return {name: each for name, each in (like | own).items() if each is not None}


def _quantiles_of(ordered: np.ndarray) -> np.ndarray:
    """Returns lerobot's quantiles of values that are sorted along their first axis, as `np.quantile` gives them."""
    places = np.array(list(_quantiles(_NAMES).values())) * (len(ordered) - 1)
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    return ordered[below] + (ordered[above] - ordered[below]) * (places - below)[:, None]


def pooled(episodes: Sequence[Mapping[str, Any]]) -> Statistics:
    """Returns one feature's statistics over several episodes, from those of each episode.

    Quantiles can't be combined exactly, so they are averaged by count.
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
