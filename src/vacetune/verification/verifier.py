"""Checks a render of any length against its source, frame by frame and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.data.media.video import Kind, all_frames
from vacetune.data.types import Size
from vacetune.errors import UserError
from vacetune.verification.checks import Scores, segment_scores
from vacetune.verification.features import Frame, Segment, frame_of, shrunk, working_size
from vacetune.verification.verdicts import Verification, limits_with

_SEGMENT = 48  # frames that are judged together
# The plainest faults show in far fewer frames, so a doomed render can be stopped sooner.
_FIRST_LOOK, _PLAIN_FAULTS = 16, ("noise", "flicker", "frozen")

VideoLike = np.ndarray | str | os.PathLike[str]


class Verifier:
    """Takes the frames of a source and its render in order. Each check keeps its worst score of any segment."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        self._limits, self._count, self._worst, self._unchanged = limits, 0, Scores(), list[float]()
        self._recent: deque[tuple[Frame, Frame, np.ndarray | None]] = deque(maxlen=_SEGMENT)

    def add(self, source: np.ndarray, render: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Takes two H x W x 3 uint8 frames of any sizes, and perhaps the H x W bool mask of the source's objects."""
        size = working_size(Size(*source.shape[:2]))
        if mask is not None:
            mask = shrunk(mask * np.uint8(255), Size(size.height // 2, size.width // 2)) > 127
        self._recent.append((frame_of(source, size), frame_of(render, size), mask))
        self._count += 1
        if self._count == _FIRST_LOOK:
            self._keep_worst({name: value for name, value in self._scores().items() if name in _PLAIN_FAULTS})
        elif self._count % _SEGMENT == 0:
            self._keep_worst(self._scores())

    def so_far(self) -> Verification:
        """Returns the verdict on the segments that are complete. No later frame can undo a failure."""
        return Verification.of(self._worst, self._limits)

    def finish(self) -> Verification:
        """Returns the verdict on all the frames. The last segment overlaps the one before it."""
        if self._count % _SEGMENT:
            self._keep_worst(self._scores())
        # A look may start from the source's own frame, so only one that never changes fails.
        unchanged = {"unchanged": round(min(self._unchanged), 3)} if self._unchanged else {}
        return Verification.of(self._worst | unchanged, self._limits)

    def _scores(self) -> Scores:
        source, render, masks = zip(*self._recent, strict=True)
        return segment_scores(Segment.of(source), Segment.of(render), None if masks[0] is None else np.stack(masks))

    def _keep_worst(self, scores: Scores) -> None:
        self._unchanged += [scores.pop("unchanged")] if "unchanged" in scores else []
        self._worst |= {name: round(max(value, self._worst.get(name, value)), 3) for name, value in scores.items()}


def verify(
    source: VideoLike, render: VideoLike, mask: VideoLike | None = None, limits: Mapping[str, float] | None = None
) -> Verification:
    """Returns whether a render still matches its source, whatever its look.

    Args:
        source: A video's path, or a T x H x W x 3 uint8 array.
        render: The same, at any size.
        mask: The source's robot or objects, as a path or a T x H x W array that is true or above 0 on them.
        limits: Other limits for some checks, by name.
    """
    verifier, surplus = Verifier(settled := limits_with(limits)), 0
    masks = None if mask is None else _masks(mask)
    for theirs, ours in zip_longest(_frames(source, "source", "rgb"), _frames(render, "render", "rgb")):
        if theirs is None or ours is None:
            surplus += 1
        elif masks and (own := next(masks, None)) is None:
            raise UserError("The mask has fewer frames than the source. Give it one for each.")
        else:
            verifier.add(theirs, ours, own if masks else None)
    return Verification.of(verifier.finish().scores | {"length": surplus}, settled)


def _masks(mask: VideoLike) -> Iterator[np.ndarray]:
    """Yields bool masks. A frame with bright pixels is taken for black and white, perhaps blurred by compression."""
    return (frame > (127 if frame.max() > 200 else 0) for frame in _frames(mask, "mask", "gray"))


def _frames(video: Any, name: str, kind: Kind) -> Iterator[np.ndarray]:
    if isinstance(video, str | os.PathLike):
        return all_frames(Path(video).expanduser(), kind)
    try:
        array = np.asarray(video)
    except ValueError:
        raise UserError(f"The {name} has frames of several sizes. Give it one size.") from None
    if kind == "gray" and array.ndim in (3, 4) and array.size and array.dtype.kind in "buif":
        return iter(array if array.ndim == 3 else array[..., 0])
    if kind == "gray" or array.dtype != np.uint8 or array.shape[3:] != (3,) or not array.size:
        wanted = "T x H x W" if kind == "gray" else "uint8, T x H x W x 3"
        raise UserError(f"The {name} is {array.dtype} of shape {array.shape}. It must be a path, or {wanted}.")
    return map(np.ascontiguousarray, array)
