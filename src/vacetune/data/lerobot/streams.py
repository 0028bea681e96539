"""Locates, checks and reads streams. A stream is one episode's frames of one camera or depth map."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.data import symptoms
from vacetune.data.geometry import depth_range, frame_depth_range, joined_ranges, valid_or_nan
from vacetune.data.lerobot.features import DepthCodes
from vacetune.data.lerobot.metadata import Metadata, checked
from vacetune.data.lerobot.tables import read_images, rows_by_episode
from vacetune.data.media.inspection import VideoInfo, inspect_video
from vacetune.data.media.stills import colours_of
from vacetune.data.media.video import SeekPoints, read_frames
from vacetune.data.shared_files import once
from vacetune.data.types import Size
from vacetune.errors import UserError
from vacetune.notices import notice

# What the metadata says of a stream, as JSON that is not yet checked against the file:
#   episode, length  the episode's index and its number of rows
#   column           for images, their column in the data file
#   seconds          for a video, the start and end times (the end may be None)
#   first, total     for a video with no times, the episode's first frame and the file's number of frames
#   codes            for a depth video, its `DepthCodes`
#   overlaps         the index of an episode whose times overlap this one's, if any
StreamSpec = dict[str, Any]
# What is needed to read a checked stream, as JSON:
#   first, frames    its first frame or row in the file, and its number of frames
#   column, codes    as above
#   depth_range      for depth, the two ends of the episode's range, in the unit of `read_depths`
StreamLocation = dict[str, Any]
_FRAME_TOLERANCE = 0.3  # how far, in frames, an episode's start time may lie from a frame


def stream_specs(metadata: Metadata, feature: str, is_depth: bool) -> list[StreamSpec]:
    """Returns what the metadata says of the feature's stream in each episode, in the order of `metadata.episodes`."""
    about = metadata.info.features[feature]
    specs: list[StreamSpec] = [{"episode": each.episode_index, "length": each.length} for each in metadata.episodes]
    if about.dtype == "image":
        return [spec | {"column": feature} for spec in specs]
    place = f"{metadata.root / 'meta/info.json'} {feature}"
    codes = {"codes": checked(DepthCodes, about.info, place).model_dump(by_alias=True)} if is_depth else {}
    files = defaultdict(list)
    for episode, spec in zip(metadata.episodes, specs, strict=True):
        seconds = [episode.column(f"videos/{feature}/{end}_timestamp") for end in ("from", "to")]
        spec |= codes | ({"seconds": seconds} if metadata.is_v3 and seconds[0] is not None else {})
        files[metadata.picture_file(episode, feature)].append(spec)
    for in_one_file in files.values():
        _place_within_a_file(in_one_file, metadata.info.fps)
    return specs


def _place_within_a_file(specs: Sequence[StreamSpec], fps: float) -> None:
    """Completes, in place, the specs of the episodes in one video file.

    Episodes with no times lie end to end, and get `first` and `total`. Those whose times overlap get `overlaps`.
    """
    first, total = 0, sum(spec["length"] for spec in specs)
    for spec in specs:
        spec |= {} if "seconds" in spec else {"first": first, "total": total}
        first += spec["length"]
    timed = sorted((spec for spec in specs if "seconds" in spec and spec["length"]), key=lambda x: x["seconds"][0])
    for before, after in pairwise(timed):
        if (after["seconds"][0] - before["seconds"][0]) * fps < before["length"] - 0.5:
            before["overlaps"], after["overlaps"] = after["episode"], before["episode"]


def inspect_stream(path: Path, spec: StreamSpec, is_depth: bool) -> tuple[StreamLocation, Size, SeekPoints]:
    """Checks a stream against its file, and returns its location, frame size and seek points.

    A video is decoded only once in a scan, however many episodes it holds. Raises a UserError if the file doesn't match
    `spec`.
    """
    if "column" in spec:
        return _inspect_images(path, spec, is_depth)
    file_info = once(
        "depth" if is_depth else "colours", path, partial(inspect_video, path, "gray" if is_depth else "rgb")
    )
    span = _span_in_video(path, file_info, spec)
    location, info = {"first": span.start, "frames": len(span)}, file_info.cut(span)
    if not is_depth:
        for text in symptoms.video_symptoms(info):
            notice(text)
        return location, info.size, info.seek_points
    if "gray12" not in info.encoding:
        raise UserError(f"{path} is {info.encoding}, and lerobot's depth codes are gray12le. Export it again.")
    file_location = {"first": 0, "codes": spec["codes"]}
    ranges = once(
        "ranges", path, lambda: list(map(frame_depth_range, read_depths(path, file_location, range(file_info.frames))))
    )
    return (
        _with_range(location | {"codes": spec["codes"]}, joined_ranges(ranges[span.start : span.stop]), path, spec),
        info.size,
        info.seek_points,
    )


def _span_in_video(path: Path, info: VideoInfo, spec: StreamSpec) -> range:
    """Returns the indices of the episode's frames in the video. Raises a UserError if they don't match `spec`."""
    length, episode = spec["length"], f"Episode {spec['episode']}"
    if "overlaps" in spec:
        raise UserError(f"{episode} overlaps episode {spec['overlaps']} in {path}, by meta/episodes. Mend its times.")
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
            f"which has {info.frames}. Download the dataset again, or mend meta/episodes."
        )
    return span


def _frame_at(info: VideoInfo, seconds: float) -> float:
    """Returns the fractional frame index at a time in the video, whose frames may be unevenly spaced."""
    if info.times is None:
        return seconds * info.fps
    beyond = max(0, seconds - info.times[-1]) * info.fps
    after = min(max(1, bisect(info.times, seconds)), info.frames - 1)
    return float(np.interp(seconds, info.times[after - 1 : after + 1], (after - 1, after))) + beyond


def _inspect_images(path: Path, spec: StreamSpec, is_depth: bool) -> tuple[StreamLocation, Size, SeekPoints]:
    """Does the work of `inspect_stream` for images in a data file, by decoding each of the episode's."""
    found = once("rows", path, partial(rows_by_episode, path)).get(spec["episode"])
    if found is None or len(found.rows) != spec["length"]:
        raise UserError(
            f"{path} doesn't have the {spec['length']} rows of episode {spec['episode']}. Download it again."
        )
    location, sizes = {"first": found.rows.start, "frames": len(found.rows), "column": spec["column"]}, set()

    def frames() -> Iterator[np.ndarray]:
        for frame in (read_depths if is_depth else read_colours)(path, location, range(spec["length"])):
            sizes.add(Size(*frame.shape[:2]))
            yield frame

    if is_depth:
        location = _with_range(location, depth_range(frames()), path, spec)
    else:
        deque(frames(), maxlen=0)
    if len(sizes) > 1:
        raise UserError(f"{path} has images of several sizes for {spec['column']}. Export them at one size.")
    return location, sizes.pop(), ()


def _with_range(
    location: StreamLocation, ends: tuple[float, float] | None, path: Path, spec: StreamSpec
) -> StreamLocation:
    """Returns `location` with `ends` as its `depth_range`. None means no valid depth, and raises a UserError."""
    if ends is None:
        raise UserError(f"{path} has no valid depth for episode {spec['episode']}. Check the recording.")
    return location | {"depth_range": list(ends)}


def read_colours(
    path: Path, location: StreamLocation, indices: Sequence[int], seek_points: SeekPoints = ()
) -> Iterator[np.ndarray]:
    """Yields H x W x 3 uint8 RGB frames. `indices` count from the episode's first frame, and never decrease."""
    places = [location["first"] + index for index in indices]
    if "column" in location:
        return (colours_of(image, path)[0] for image in read_images(path, location["column"], places))
    return read_frames(path, places, "rgb", seek_points)


def read_depths(
    path: Path, location: StreamLocation, indices: Sequence[int], seek_points: SeekPoints = ()
) -> Iterator[np.ndarray]:
    """Yields H x W float depth maps, with NaN where depth is invalid. `indices` are as for `read_colours`.

    Depth from a video is in metres. Depth from images is in the unit in which it was stored.
    """
    places = [location["first"] + index for index in indices]
    if "column" not in location:
        metres = DepthCodes.model_validate(location["codes"]).metres()
        yield from (valid_or_nan(metres[codes]) for codes in read_frames(path, places, "gray", seek_points))
        return
    for image in read_images(path, location["column"], places):
        if image.mode != "F" and not image.mode.startswith("I"):
            raise UserError(
                f"{path} has 8-bit images for {location['column']}, which are no metric depth. "
                "Set data.depth_features=[]."
            )
        yield valid_or_nan(np.asarray(image))
