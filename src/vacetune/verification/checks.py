"""The checks of one segment of a render against its source. Each gives a score that is higher for a worse match.

A check that has too little to go on, such as timing where nothing moves, gives no score.
"""

from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vacetune.data.types import Size
from vacetune.verification.features import Segment, shrunk

Scores = dict[str, float]

_GAPS = (2, 4, 8, 16)  # frames between the two of a pair; slow motion needs a wide one
_CHANGED, _CALM, _SAME_COLOUR = 14, 6, 10  # grey levels
# Fractions of the frame: what must move for a pair to be judged, and for a gap to be wide enough.
_LEAST_MOVING, _WELL_MOVING = 0.004, 0.02
_LEAST_AROUND = 0.05  # and what must lie outside the mask for that part to be judged
_PAIRS_TO_FREEZE, _PAIRS_TO_FOLLOW = 8, 12  # that are judged together
_LEAST_ENERGY = 0.1  # of the source's; a render with less has no motion to compare
_MOST_LAG = 8
_FLOW_GAPS = 3, 8  # the least and the most
_PLAINLY_STILL = 4  # grey levels; below this, no optical flow is needed to clear a pair
_LEAST_OBJECT = 30  # pixels in a frame
_DISTINCT = 0.3  # by which an object's edges must fit their own place better than any other, in the source itself


def segment_scores(source: Segment, render: Segment, mask: np.ndarray | None) -> Scores:
    """Returns the scores by the name of each check. `mask` is T x H/2 x W/2 bool, and marks the source's objects."""
    around = np.ones(source.edges.shape[:3], bool) if mask is None else ~_grown(mask, 2)
    scores = _look(source, render, around) | _flicker(source, render)
    gap, moving = _gap_and_moving(source)
    if moving is not None:
        scores |= _motion(source, render, gap, moving)
        if mask is not None and (moving & around[:-gap]).mean() > 10 * _WELL_MOVING:
            # The camera moves, and a pasted robot that follows it must not excuse a scene that doesn't.
            of_scene = _motion(source, render, gap, moving & around[:-gap] & around[gap:])
            scores |= {name: max(value, scores.get(name, value)) for name, value in of_scene.items()}
    scores |= _unexplained(source, render, around, int(np.clip(gap, *_FLOW_GAPS)))
    return scores | (_object(source, render, mask) if mask is not None else {})


def _grown(masks: np.ndarray, by: int) -> np.ndarray:
    square = np.ones((2 * by + 1,) * 2, np.uint8)
    return np.stack([cv2.dilate(each.view(np.uint8), square) for each in masks]).view(bool)


def _differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the largest difference of any channel between two T x H x W x 3 uint8 videos."""
    red, green, blue = cv2.split(cv2.absdiff(*(each.reshape(-1, *each.shape[2:]) for each in (one, other))))
    return cv2.max(cv2.max(red, green), blue).reshape(one.shape[:3])


def _look(source: Segment, render: Segment, around: np.ndarray) -> Scores:
    """`unchanged` is the fraction of the picture, around the objects, that has the source's colours."""
    alike = _differences(source.colours[::4], render.colours[::4])[around[::4]] < _SAME_COLOUR
    return {"unchanged": float(alike.mean())} if alike.size > _LEAST_AROUND * around[::4].size else {}


def _gap_and_moving(source: Segment) -> tuple[int, np.ndarray | None]:
    """Returns the least gap over which the source moves well, and where each frame differs from the one that gap later.

    A segment that is too short for any gap gives None.
    """
    gap, moving = _GAPS[0], None
    for gap in (each for each in _GAPS if each <= len(source.edges) // 3):
        moving = _grown(_differences(source.colours[gap:], source.colours[:-gap]) > _CHANGED, 1)
        if moving.mean() > _WELL_MOVING:
            break
    return gap, moving


def _motion(source: Segment, render: Segment, gap: int, moving: np.ndarray) -> Scores:
    """Compares how edges change over the gap, at the places where the source is `moving`.

    `other_motion` is 1 less the cosine of the two changes, and `frozen` 1 less the ratio of their energies, each where
    it is worst. `late` and `early` are how much the cosine gains if the render is shifted by two frames or more.
    """
    theirs, ours = ((each.edges[gap:] - each.edges[:-gap]).reshape(len(moving), -1) for each in (source, render))
    weights = moving.reshape(len(moving), -1).repeat(2, axis=1).astype(np.float32)
    theirs *= weights
    # Each has a row for a pair of the source, and a column for a pair of the render.
    products, energies = theirs @ ours.T, weights @ np.square(ours).T
    anywhere = np.einsum("ti,ti->t", ours, ours)
    own, area = np.einsum("ti,ti->t", theirs, theirs), moving.mean(axis=(1, 2))

    def in_blocks(pairs: int) -> np.ndarray:
        """Returns the four sums over each run of that many pairs in which enough moves."""
        series = np.stack([np.diagonal(products), own, np.diagonal(energies), anywhere, area])
        means = sliding_window_view(series, min(pairs, len(own)), axis=1).mean(axis=2)
        return means[:4, means[4] > max(_LEAST_MOVING, area.mean() / 4)]

    (both, of_source, of_render, of_all_render), short = in_blocks(_PAIRS_TO_FOLLOW), in_blocks(_PAIRS_TO_FREEZE)
    if not (both.size and short.size):
        return {}
    has_motion = of_all_render > _LEAST_ENERGY * of_source
    scores = {
        "other_motion": 1 - _cosine(both, of_source, of_render)[has_motion].min(initial=1),
        "frozen": 1 - (short[2] / (short[1] + 1e-6)).min(),
    }
    if (reach := min(_MOST_LAG, (len(own) - 2) // 4)) >= 2:
        rows, lags = np.arange(reach, len(own) - reach), np.arange(-reach, reach + 1)[:, None]
        fits = _cosine(products[rows, rows + lags].sum(1), own[rows].sum(), energies[rows, rows + lags].sum(1))
        if area[rows].mean() > _LEAST_MOVING:
            scores |= {"late": fits[reach + 2 :].max() - fits[reach], "early": fits[: reach - 1].max() - fits[reach]}
    return {name: float(value) for name, value in scores.items()}


def _cosine(product: Any, energy: Any, other_energy: Any) -> np.ndarray:
    return product / np.sqrt(energy * other_energy + 1e-6)


def _flicker(source: Segment, render: Segment) -> Scores:
    """`flicker` is how much the brightness of most of the picture jitters against the source's, as a ratio."""
    if len(source.grey) < 6:
        return {}
    theirs, ours = (np.log(np.stack([shrunk(x, Size(6, 8)) for x in each.grey]) + 10.0) for each in (source, render))
    jitter = [np.abs(np.median(np.diff(each, 2, axis=0), axis=(1, 2))) for each in (ours, ours - theirs)]
    return {"flicker": float(min(each.mean() for each in jitter))}


def _unexplained(source: Segment, render: Segment, around: np.ndarray, gap: int) -> Scores:
    """Measures the render's changes that neither the source's motion nor standing still explains, in grey levels.

    `added` is the most that a motion of the render's own explains where the source is calm. `noise` is the median of
    what is left around the objects, beyond what is left of the source.
    """
    starts = range(0, len(source.grey) - gap, gap)
    if not starts:
        return {}
    added, noise = [], []
    for start in starts:
        theirs, ours = ((each.grey[start], each.grey[start + gap]) for each in (source, render))
        of_source, left, explained = _residual(*theirs), _residual(*ours), np.float32(0)
        is_calm = cv2.dilate(of_source, np.ones((9, 9), np.uint8)) < _CALM
        if max(cv2.blur(left * is_calm, (25, 25)).max(), 4 * np.median(left[::4, ::4])) > _PLAINLY_STILL:
            along_source = _flow(*theirs)
            of_source, left = _residual(*theirs, along_source), cv2.min(left, _residual(*ours, along_source))
            explained = _residual(*ours, _flow(*ours))
        added.append(cv2.blur((left - explained) * is_calm, (25, 25)))
        if around[start].mean() > _LEAST_AROUND:
            noise.append(np.median((left - of_source)[::4, ::4][around[start, ::2, ::2]]))
    lasting = sliding_window_view(np.stack(added), min(3, len(added)), axis=0).mean(axis=-1)
    scores = {"added": float(lasting.max())} if len(added) > 1 else {}
    return scores | ({"noise": float(np.mean(noise))} if noise else {})


def _flow(frame: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Returns, as H x W x 2, the place in the later grey frame to which each pixel has moved."""
    method: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    method.setFinestScale(1)
    method.setVariationalRefinementIterations(0)  # it would take most of the checks' time
    return np.indices(frame.shape, np.float32)[::-1].transpose(1, 2, 0) + method.calc(frame, later, None)


def _residual(frame: np.ndarray, later: np.ndarray, places: np.ndarray | None = None) -> Any:
    """Returns how a grey frame differs from a later one, which is sampled at `places` if there are any."""
    if places is not None:
        later = cv2.remap(later, places[..., 0], places[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return cv2.blur(cv2.absdiff(later, frame).astype(np.float32), (3, 3))


def _object(source: Segment, render: Segment, mask: np.ndarray) -> Scores:
    """`object` is how much better the masked edges fit the render some way off than in their own place."""
    frames, rows, columns = np.nonzero(_grown(mask[::2], 1))
    if len(frames) < _LEAST_OBJECT * len(mask[::2]):
        return {}
    thinned = slice(None, None, 1 + len(frames) // 8000)
    frames, rows, columns = 2 * frames[thinned], rows[thinned], columns[thinned]
    theirs, (height, width) = source.edges[frames, rows, columns], mask.shape[1:]
    steps = range(-8, 9, 2)
    shifts = [(down, across) for down in steps for across in steps if max(abs(down), abs(across)) > 2]

    def lead_of_elsewhere(edges: np.ndarray) -> float:
        def fit(down: int, across: int) -> float:
            ours = edges[frames, (rows + down).clip(0, height - 1), (columns + across).clip(0, width - 1)]
            return float(_cosine(np.vdot(theirs, ours), np.vdot(theirs, theirs), np.vdot(ours, ours)))

        return max(fit(*shift) for shift in shifts) - fit(0, 0)

    has_edges = np.square(theirs).mean() > 0.003
    return (
        {"object": lead_of_elsewhere(render.edges)}
        if has_edges and lead_of_elsewhere(source.edges) < -_DISTINCT
        else {}
    )
