"""One episode's frames of one camera or depth map: where they lie in their file, and reading them."""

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

Claim = dict[str, Any]  # JSON: what the metadata says of a stream
How = dict[str, Any]  # JSON: what is needed to read it, once that has been checked
_FRAME_TOLERANCE = 0.3


def claims_of(metadata: Metadata, feature: str, is_depth: bool) -> list[Claim]:
    """For each episode, in order."""
    about = metadata.info.features[feature]
    claims: list[Claim] = [{"episode": each.episode_index, "length": each.length} for each in metadata.episodes]
    if about.dtype == "image":
        return [claim | {"column": feature} for claim in claims]
    place = f"{metadata.root / 'meta/info.json'} {feature}"
    codes = {"codes": checked(DepthCodes, about.info, place).model_dump(by_alias=True)} if is_depth else {}
    files = defaultdict(list)
    for episode, claim in zip(metadata.episodes, claims, strict=True):
        seconds = [episode.column(f"videos/{feature}/{end}_timestamp") for end in ("from", "to")]
        claim |= codes | ({"seconds": seconds} if metadata.is_v3 and seconds[0] is not None else {})
        files[metadata.picture_file(episode, feature)].append(claim)
    for sharing in files.values():
        _place_within_a_file(sharing, metadata.info.fps)
    return claims


def _place_within_a_file(claims: Sequence[Claim], fps: float) -> None:
    """Episodes that have no times lie end to end. Those whose times overlap are marked."""
    first, total = 0, sum(claim["length"] for claim in claims)
    for claim in claims:
        claim |= {} if "seconds" in claim else {"first": first, "total": total}
        first += claim["length"]
    timed = sorted((claim for claim in claims if "seconds" in claim and claim["length"]), key=lambda x: x["seconds"][0])
    for before, after in pairwise(timed):
        if (after["seconds"][0] - before["seconds"][0]) * fps < before["length"] - 0.5:
            before["overlaps"], after["overlaps"] = after["episode"], before["episode"]


def inspect_stream(path: Path, claim: Claim, is_depth: bool) -> tuple[How, Size, SeekPoints]:
    """Decodes the file, unless another episode of this scan has. A claim that it doesn't bear out is a fault."""
    if "column" in claim:
        return _inspect_images(path, claim, is_depth)
    whole = once("depth" if is_depth else "colours", path, partial(inspect_video, path, "gray" if is_depth else "rgb"))
    span = _span_in_video(path, whole, claim)
    how, info = {"first": span.start, "frames": len(span)}, whole.cut(span)
    if not is_depth:
        for text in symptoms.video_symptoms(info):
            notice(text)
        return how, info.size, info.seek_points
    if "gray12" not in info.encoding:
        raise UserError(f"{path} is {info.encoding}, and lerobot's depth codes are gray12le. Export it again.")
    of_the_file = {"first": 0, "codes": claim["codes"]}
    ranges = once(
        "ranges", path, lambda: list(map(frame_depth_range, read_depths(path, of_the_file, range(whole.frames))))
    )
    return (
        _with_range(how | {"codes": claim["codes"]}, joined_ranges(ranges[span.start : span.stop]), path, claim),
        info.size,
        info.seek_points,
    )


def _span_in_video(path: Path, info: VideoInfo, claim: Claim) -> range:
    length, episode = claim["length"], f"Episode {claim['episode']}"
    if "overlaps" in claim:
        raise UserError(f"{episode} overlaps episode {claim['overlaps']} in {path}, by meta/episodes. Mend its times.")
    if "seconds" not in claim:
        if info.frames > claim["total"] == length:
            notice("has a video with more frames than it has rows. Those at the end are left out.")
        elif info.frames != claim["total"]:
            raise UserError(
                f"{path} has {info.frames} frames, and the metadata gives it {claim['total']}. Download it again."
            )
        return range(claim["first"], claim["first"] + length)
    first, end = (None if time is None else _frame_at(info, time) for time in claim["seconds"])
    assert first is not None
    span = range(round(first), round(first) + length)
    if (
        abs(first - span.start) > _FRAME_TOLERANCE
        or span.stop > info.frames
        or (end is not None and round(end) < span.stop)
    ):
        times = " to ".join(f"{time:.6g}" for time in claim["seconds"] if time is not None)
        raise UserError(
            f"{episode} has {length} rows, and its times ({times} s) don't give as many whole frames of {path}, "
            f"which has {info.frames}. Download the dataset again, or mend meta/episodes."
        )
    return span


def _frame_at(info: VideoInfo, seconds: float) -> float:
    if info.times is None:
        return seconds * info.fps
    beyond = max(0, seconds - info.times[-1]) * info.fps
    after = min(max(1, bisect(info.times, seconds)), info.frames - 1)
    return float(np.interp(seconds, info.times[after - 1 : after + 1], (after - 1, after))) + beyond


def _inspect_images(path: Path, claim: Claim, is_depth: bool) -> tuple[How, Size, SeekPoints]:
    found = once("rows", path, partial(rows_by_episode, path)).get(claim["episode"])
    if found is None or len(found.rows) != claim["length"]:
        raise UserError(
            f"{path} doesn't have the {claim['length']} rows of episode {claim['episode']}. Download it again."
        )
    how, sizes = {"first": found.rows.start, "frames": len(found.rows), "column": claim["column"]}, set()

    def frames() -> Iterator[np.ndarray]:
        for frame in (read_depths if is_depth else read_colours)(path, how, range(claim["length"])):
            sizes.add(Size(*frame.shape[:2]))
            yield frame

    if is_depth:
        how = _with_range(how, depth_range(frames()), path, claim)
    else:
        deque(frames(), maxlen=0)
    if len(sizes) > 1:
        raise UserError(f"{path} has images of several sizes for {claim['column']}. Export them at one size.")
    return how, sizes.pop(), ()


def _with_range(how: How, ends: tuple[float, float] | None, path: Path, claim: Claim) -> How:
    if ends is None:
        raise UserError(f"{path} has no valid depth for episode {claim['episode']}. Check the recording.")
    return how | {"depth_range": list(ends)}


def read_colours(path: Path, how: How, indices: Sequence[int], seek_points: SeekPoints = ()) -> Iterator[np.ndarray]:
    places = [how["first"] + index for index in indices]
    if "column" in how:
        return (colours_of(image, path)[0] for image in read_images(path, how["column"], places))
    return read_frames(path, places, "rgb", seek_points)


def read_depths(path: Path, how: How, indices: Sequence[int], seek_points: SeekPoints = ()) -> Iterator[np.ndarray]:
    """Metres from a video, and the stored unit from images. Invalid depth is NaN."""
    places = [how["first"] + index for index in indices]
    if "column" not in how:
        metres = DepthCodes.model_validate(how["codes"]).metres()
        yield from (valid_or_nan(metres[codes]) for codes in read_frames(path, places, "gray", seek_points))
        return
    for image in read_images(path, how["column"], places):
        if image.mode != "F" and not image.mode.startswith("I"):
            raise UserError(
                f"{path} has 8-bit images for {how['column']}, which are no metric depth. Set data.depth_features=[]."
            )
        yield valid_or_nan(np.asarray(image))
