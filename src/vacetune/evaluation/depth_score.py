"""Scoring how well a generated video follows the depth that it was given."""

from dataclasses import replace

import numpy as np

from vacetune.data.control import Depth
from vacetune.data.dataset import PlateDataset
from vacetune.data.grid import regions
from vacetune.data.recipe import Recipe
from vacetune.data.types import Size
from vacetune.depth.estimates import depth_bytes
from vacetune.depth.estimator import DepthEstimator
from vacetune.evaluation.metrics import Scores


def depth_scores(dataset: PlateDataset, estimator: DepthEstimator, recipe: Recipe, generated: np.ndarray) -> Scores:
    """Returns the correlation of the depth that is estimated in `generated` with the clip's own.

    It is a correlation because an estimate has no scale. A clip that has no depth is judged by the estimate for its
    target, and a grid by the mean over its tiles. `generated` is T x H x W x 3 uint8.
    """
    has_depth, found = "depth" in recipe.clip.layers, []
    plates = (replace(dataset, control=Depth()) if has_depth else dataset)[recipe]
    assert plates.target is not None
    for rows, columns in regions(recipe.view.size, len(recipe.clip.tiles) or 1):
        tile = np.s_[: len(generated), rows, columns]
        wanted = plates.control[tile][..., 0] if has_depth else _estimated(plates.target[tile], estimator)
        valid = wanted > 0
        found.append(_correlation(_estimated(generated[tile], estimator)[valid], wanted[valid]))
    return {"depth_correlation": float(np.mean(found))}


def _estimated(video: np.ndarray, estimator: DepthEstimator) -> np.ndarray:
    return np.stack(list(depth_bytes(video, estimator, Size(*video.shape[1:3]))))


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Returns Pearson's correlation, or 0 if either array is empty or constant."""
    return float(np.corrcoef(one, other)[0, 1]) if one.size and np.ptp(one) and np.ptp(other) else 0.0
