"""The checks of one segment of a render against its source. Each gives a score that is higher for a worse match.

A check that has too little to go on, such as timing where nothing moves, gives no score.
"""

from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vacetune.data.types import Size
from vacetune.verification.features import Scores, Segment, cosine, differences, dots, doubled, grown, shrunk, worst_of
from vacetune.verification.motion import least_gap, motion_scores

_CALM, _SAME_COLOUR = 6, 10  # grey levels
_LEAST_AROUND = 0.05  # the fraction of the frame that must lie outside the mask for that part to be judged
_FLOW_GAPS = 3, 8  # the second is for slow motion, in which a second arm would be as slow
_PLAINLY_STILL = 4  # grey levels; below this, no optical flow is needed to clear a pair
_INEXACT = 0.1  # of a change; optical flow leaves this much of it even where it is right
_CONTRAST, _FAINT = 30, 4  # grey levels: that to which detail is raised, and that below which it fades out
_LEAST_OBJECT = 120  # pixels in a frame
_DISTINCT = 0.3  # by which an object's edges must fit their own place better than any other, in the source itself


def segment_scores(source: Segment, render: Segment, mask: np.ndarray | None) -> Scores:
    """Returns the scores by the name of each check. `mask` is T x H/2 x W/2 bool, and marks the source's objects."""
    around = np.ones(source.colours.shape[:3], bool) if mask is None else ~grown(mask, 2)
    scores = _look(source, render, around) | _flicker(source, render)
    gap = least_gap(source)
    scores |= motion_scores(source, render, None if mask is None else around, gap)
    for own_gap in _FLOW_GAPS[: 1 + (gap >= _FLOW_GAPS[1])]:
        scores = worst_of(scores, _unexplained(source, render, around, own_gap))
    return scores | (_object(source, render, mask) if mask is not None else {})


def _look(source: Segment, render: Segment, around: np.ndarray) -> Scores:
    """`unchanged` is the fraction of the picture, around the objects, that has the source's colours."""
    alike = differences(source.colours[::4], render.colours[::4])[around[::4]] < _SAME_COLOUR
    return {"unchanged": float(alike.mean())} if alike.size > _LEAST_AROUND * around[::4].size else {}


def _flicker(source: Segment, render: Segment) -> Scores:
    """`flicker` is how much the brightness of most of the picture jitters beyond the source's, as a ratio."""
    if len(source.grey) < 6:
        return {}
    theirs, ours = (np.log(np.stack([shrunk(x, Size(6, 8)) for x in each.grey]) + 10.0) for each in (source, render))
    of_source, of_render = (np.abs(np.median(np.diff(x, 2, axis=0), axis=(1, 2))).mean() for x in (theirs, ours))
    # A look with more contrast makes more of a jitter that the source has too.
    return {"flicker": float(of_render - 2 * of_source)}


def _unexplained(source: Segment, render: Segment, around: np.ndarray, gap: int) -> Scores:
    """Measures the render's changes that neither the source's motion nor standing still explains.

    `added` is the most change of detail that a motion of the render's own explains where the source is calm. `noise` is
    the median of what is left around the objects, beyond what is left of the source, in grey levels.
    """
    starts = range(0, len(source.grey) - gap, gap)
    if not starts:
        return {}
    added, noise = [], []
    for start in starts:
        theirs, ours = ((each.grey[start], each.grey[start + gap]) for each in (source, render))
        of_source, left = _residual(*theirs), _residual(*ours)
        explained = np.zeros_like(left)
        is_calm = cv2.dilate(of_source, np.ones((9, 9), np.uint8)) < _CALM
        if max(cv2.blur(left * is_calm, (25, 25)).max(), 4 * np.median(left[::4, ::4])) > _PLAINLY_STILL:
            along_source = _flow(*theirs)
            followed = _residual(*ours, along_source) - _INEXACT * left
            of_source, left = _residual(*theirs, along_source), cv2.min(left, followed.clip(min=0))
            one, later = map(_detail, ours)
            by_source = cv2.min(_residual(one, later), _residual(one, later, along_source))
            explained = by_source - _residual(one, later, _flow(*ours))
        added.append(cv2.blur(explained * is_calm, (25, 25)))
        if around[start].mean() > _LEAST_AROUND and np.median(of_source[::4, ::4]) < _CALM:
            noise.append(np.median((left - of_source)[::4, ::4][around[start, ::2, ::2]]))
    lasting = sliding_window_view(np.stack(added), min(3, len(added)), axis=0).mean(axis=-1)
    scores = {"added": float(lasting.max())} if len(added) > 1 else {}
    return scores | ({"noise": float(np.mean(noise))} if noise else {})


def _detail(frame: np.ndarray) -> np.ndarray:
    """Returns a grey frame's fine detail at an even contrast. The soft shadows and beams of a new light have none."""
    detail = frame - cv2.blur(frame.astype(np.float32), (5, 5))
    return _CONTRAST * detail / (cv2.blur(np.abs(detail), (5, 5)) + _FAINT)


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
    frames, rows, columns = np.nonzero(doubled(grown(mask[::2], 1)))
    if len(frames) < _LEAST_OBJECT * len(mask[::2]):
        return {}
    thinned = slice(None, None, 1 + len(frames) // 8000)
    frames, rows, columns = 2 * frames[thinned], rows[thinned], columns[thinned]
    theirs, (height, width) = source.edges_at(frames, rows, columns), source.grey.shape[1:]
    steps = range(-16, 17, 4)
    shifts = [(down, across) for down in steps for across in steps if max(abs(down), abs(across)) > 4]

    def lead_of_elsewhere(video: Segment) -> float:
        def fit(down: int, across: int) -> float:
            ours = video.edges_at(frames, (rows + down).clip(0, height - 1), (columns + across).clip(0, width - 1))
            return float(cosine(dots(theirs, ours), dots(theirs, theirs), dots(ours, ours)))

        return max(fit(*shift) for shift in shifts) - fit(0, 0)

    has_edges = np.square(theirs).mean() > 0.003
    return {"object": lead_of_elsewhere(render)} if has_edges and lead_of_elsewhere(source) < -_DISTINCT else {}
