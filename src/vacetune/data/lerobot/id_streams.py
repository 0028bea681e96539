"""Checks and reads one episode's object ids, from a video or from images."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from vacetune.data.lerobot.matching import StreamSpec, match_rows
from vacetune.data.lerobot.streams import Stream, StreamLocation, location_of, places_in
from vacetune.data.lerobot.tables import episode_rows, read_images
from vacetune.data.media.inspection import inspect_video
from vacetune.data.media.video import SeekPoints, read_frames
from vacetune.data.shared_files import once
from vacetune.data.types import Size
from vacetune.errors import UserError
from vacetune.storage.files import digest

# A lossy video is a black and white mask if hardly any of its pixels lie between these levels.
_GREY, _MOST_GREY = (64, 192), 0.03


def inspect_ids(path: Path, spec: StreamSpec, timestamps: np.ndarray) -> Stream:
    """Checks a stream of ids. Its location has their `peak`, and `is_binary` if it is a mask of black and white."""
    if "column" in spec:
        return _inspect_images(path, spec)
    info = once("ids", path, partial(inspect_video, path, "gray", with_checksums=True))
    match, is_binary = match_rows(path, info, spec, timestamps), info.peak > _GREY[1]
    grey = (info.thumbnails > (0 if info.keeps_values else _GREY[0])) & (info.thumbnails < _GREY[1])
    is_binary &= bool(grey.mean() <= (0 if info.keeps_values else _MOST_GREY))
    if info.deep or not (is_binary or (info.keeps_values and not info.spread)):
        raise UserError(
            f"{path} is {info.encoding}, which doesn't keep ids as one exact byte. Store ids without loss as grey, "
            "or a mask as black and white, or track the objects with data.objects."
        )
    assert info.checksums is not None
    location = location_of(match) | {"peak": 1 if is_binary else info.peak, "is_binary": is_binary}
    seek_points = info.cut(range(match.places[0], match.places[-1] + 1)).seek_points
    return Stream(location, info.size, seek_points, digest([info.checksums[match.places].tolist(), is_binary]))


def _inspect_images(path: Path, spec: StreamSpec) -> Stream:
    rows, sizes, values, checksums = episode_rows(path, spec["episode"]).rows, set(), set[int](), []
    location = {"first": rows.start, "frames": len(rows), "column": spec["column"], "is_binary": False}
    for ids in read_ids(path, location, range(len(rows))):
        sizes.add(Size(*ids.shape))
        values.update(np.flatnonzero(np.bincount(ids.ravel())).tolist())
        checksums.append(zlib.crc32(ids.tobytes()))
    if len(sizes) > 1:
        raise UserError(f"{path} has images of several sizes for {spec['column']}. Export them at one size.")
    is_binary = values - {0} == {255}
    location |= {"peak": 1 if is_binary else max(values), "is_binary": is_binary}
    return Stream(location, sizes.pop(), (), digest(checksums))


def read_ids(
    path: Path, location: StreamLocation, indices: Sequence[int], seek_points: SeekPoints = ()
) -> Iterator[np.ndarray]:
    """Yields H x W uint8 ids. A black and white mask gives 0 and 1."""
    places = places_in(location, indices)
    if "column" in location:
        frames = (_ids_of(np.asarray(image), path) for image in read_images(path, location["column"], places))
    else:
        frames = (frame for frame in read_frames(path, places, "gray", seek_points))
    return ((frame > 127).view(np.uint8) if location["is_binary"] else frame for frame in frames)


def _ids_of(pixels: np.ndarray, path: Path) -> np.ndarray:
    ids = pixels if pixels.ndim == 2 else pixels[..., 0]
    if (pixels.ndim == 3 and (pixels[..., :3] != pixels[..., :1]).any()) or not 0 <= ids.min() <= ids.max() <= 255:
        raise UserError(f"{path} has images of ids that are in colour, or above 255. Store each id as one grey byte.")
    return ids.astype(np.uint8)
