"""Finds the frames at which a tracked object may have been lost."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

_JUMP = 0.12  # of the frame's diagonal, by which an object's centre moves in one frame
_BURST = 3  # the ratio by which its area changes in one frame
_SMALL = 0.001  # of the frame; an object that small may come and go behind another


class Doubt(NamedTuple):
    """A reason to look at one frame of a clip's masks."""

    severity: int  # the higher, the likelier that something is wrong
    frame: int
    text: str


class _Sighting(NamedTuple):
    area: float  # as a fraction of the frame
    centre: tuple[float, float]  # as a fraction of the diagonal
    is_at_the_edge: bool


def doubts_about(ids: Iterable[np.ndarray], names: Mapping[int, str]) -> list[Doubt]:
    """Returns the first doubt of each kind about each object, worst first. `ids` are a clip's H x W frames."""
    tracks: dict[int, list[_Sighting | None]] = {id: [] for id in names}
    for frame in ids:
        for id, track in tracks.items():
            track.append(_sighting(frame == id))
    found: dict[tuple[int, int], Doubt] = {}
    for id, track in tracks.items():
        for doubt in _doubts(names[id], track):
            found.setdefault((id, doubt.severity), doubt)
    return sorted(found.values(), key=lambda doubt: -doubt.severity)


def _sighting(mask: np.ndarray) -> _Sighting | None:
    moments = cv2.moments(mask.view(np.uint8), binaryImage=True)
    if not moments["m00"]:
        return None
    scale = moments["m00"] * math.hypot(*mask.shape)
    is_at_the_edge = bool(mask[[0, -1]].any() or mask[:, [0, -1]].any())
    return _Sighting(moments["m00"] / mask.size, (moments["m10"] / scale, moments["m01"] / scale), is_at_the_edge)


def _doubts(name: str, track: list[_Sighting | None]) -> Iterator[Doubt]:
    if not any(track):
        yield Doubt(3, 0, f"{name} is never found")
    for frame, (before, now) in enumerate(pairwise(track), 1):
        if before and not now and not (before.is_at_the_edge and before.area < 10 * _SMALL):
            yield Doubt(2, frame, f"{name} vanishes at frame {frame}")
        elif before and now:
            smaller, larger = sorted((before.area, now.area))
            if math.dist(before.centre, now.centre) > _JUMP or (larger > _BURST * max(smaller, _SMALL)):
                yield Doubt(1, frame, f"{name} jumps at frame {frame}")
