"""How a LeRobot dataset is read under `data.reading_rules=2`, where row i is frame i. Stored runs resume with it.

The specs that these functions take are those of `matching.stream_specs`.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.data.media.inspection import VideoInfo
from vacetune.errors import UserError
from vacetune.notices import notice

_FRAME_TOLERANCE = 0.3  # how far, in frames, an episode's start time may lie from a frame


def mark_overlaps(timed: Sequence[dict[str, Any]], fps: float) -> None:
    """Adds `overlaps` to the specs of one file's episodes, sorted by their start, where their rows would overlap."""
    for before, after in pairwise(timed):
        if (after["seconds"][0] - before["seconds"][0]) * fps < before["length"] - 0.5:
            before["overlaps"], after["overlaps"] = after["episode"], before["episode"]


def span_in_video(path: Path, info: VideoInfo, spec: dict[str, Any]) -> range:
    """Returns the indices of the episode's frames in the video. Raises a UserError if they don't match `spec`."""
    length, episode = spec["length"], f"Episode {spec['episode']}"
    if "overlaps" in spec:
        raise UserError(f"{episode} overlaps episode {spec['overlaps']} in {path}, by meta/episodes. Fix its times.")
    if "seconds" not in spec:
        if info.frames > spec["total"] == length:
            notice("has a video with more frames than it has rows. Those at the end are left out.")
        elif info.frames != spec["total"]:
            raise UserError(
                f"{path} has {info.frames} frames, and the metadata gives it {spec['total']}. Download it again."
            )
        return range(spec["first"], spec["first"] + length)
    first, end = (None if time is None else _frame_at(info, time) for time in spec["seconds"])
    assert first is not None
    span = range(round(first), round(first) + length)
    if (
        abs(first - span.start) > _FRAME_TOLERANCE
        or span.stop > info.frames
        or (end is not None and round(end) < span.stop)
    ):
        times = " to ".join(f"{time:.6g}" for time in spec["seconds"] if time is not None)
        raise UserError(
            f"{episode} has {length} rows, and its times ({times} s) don't give as many whole frames of {path}, "
            f"which has {info.frames}. Download the dataset again, or fix meta/episodes."
        )
    return span


def _frame_at(info: VideoInfo, seconds: float) -> float:
    """Returns the fractional frame index at a time in the video, whose frames may be unevenly spaced."""
    if info.times is None:
        return seconds * info.fps
    beyond = max(0, seconds - info.times[-1]) * info.fps
    after = min(max(1, bisect(info.times, seconds)), info.frames - 1)
    return float(np.interp(seconds, info.times[after - 1 : after + 1], (after - 1, after))) + beyond


def task_text(listed: list[list[Any]], task_indices: Sequence[int]) -> str:
    """Returns the text, among the [task index, text] pairs that an episode lists, of the task of its first row.

    Failing that it is the first that has words, or else empty.
    """
    own = [text for index, text in listed if [index] == task_indices[:1]] or [text for _, text in listed]
    return next((text.strip() for text in own if any(map(str.isalpha, text))), "")
