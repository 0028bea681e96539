"""Estimated depth in the cache: a lossless video for each clip, named by the clip's content and the model's weights."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from vacetune.console import counted, say, with_progress
from vacetune.data.dataset import require_unchanged
from vacetune.data.identity import with_estimate
from vacetune.data.media.inspection import inspect_video
from vacetune.data.media.video_writer import write_video
from vacetune.data.sources.base import Source
from vacetune.data.types import DEPTH_LAYERS, Clip, Size
from vacetune.depth.estimator import DepthEstimator
from vacetune.depth.steadying import steadied
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.storage.files import digest
from vacetune.storage.memo import Memo

# Raise it when the same frames and weights would give other depth.
ESTIMATE_VERSION = 1
_OUTLIER_FRACTION = 0.002  # of a frame's pixels at each end of its depth range, which don't set the scale


def with_estimated_depth(
    clips: Sequence[Clip], source: Source, estimator: DepthEstimator, cache_dir: Path, ranks: Ranks
) -> list[Clip]:
    """Returns the clips with depth and normals among their layers, and the path of each one's estimated depth.

    Every rank must call it. The estimates that the cache lacks are divided among the ranks.
    """
    memo = Memo(cache_dir)
    weights = ranks.run_on_first(lambda: estimator.digest(memo))
    keys = [digest([ESTIMATE_VERSION, weights, source.pixel_identity(), clip.digest]) for clip in clips]
    paths = [cache_dir / "depth" / key[:2] / f"{key}.mkv" for key in keys]
    work = list(dict(zip(paths, clips, strict=True)).items())
    found = ranks.run_on_all(
        lambda: [(path, clip) for path, clip in ranks.shard(work) if not _is_complete(path, clip, memo)]
    )
    missing = [each for shard in found for each in shard]

    def estimate() -> None:
        for path, clip in with_progress("Estimating depth", own := ranks.shard(missing), len(own)):
            write_video(path, _depth_of(clip, source, estimator), clip.fps)
            _is_complete(path, clip, memo)  # noted now, so that the next start decodes nothing
        estimator.release()

    if missing:
        ranks.run_on_all(estimate)
    kind = "metric" if estimator.is_metric else "inverse"
    say(f"Depth: estimated for {counted(len(work), 'clip')} ({len(missing)} new), with the output read as {kind}")
    return [
        replace(clip, layers=clip.layers | DEPTH_LAYERS, estimated_depth=path, digest=with_estimate(clip.digest, path))
        for clip, path in zip(clips, paths, strict=True)
    ]


def depth_bytes(frames: Iterable[np.ndarray], estimator: DepthEstimator, size: Size) -> Iterator[np.ndarray]:
    """Yields the steadied inverse depth of each H x W x 3 uint8 frame, as a uint8 map of `size`.

    One scale serves all the frames: the nearest is 255, and the farthest 1. So the first map comes only after the last
    frame is estimated.
    """
    ends, shape = [], (0, 0)
    # The scale is known only at the end, and a long clip's maps don't fit in memory.
    with tempfile.TemporaryFile() as maps:
        for depth in steadied(estimator.inverse_depths(frames), estimator.is_metric):
            ends.append(np.quantile(depth, (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION)))
            shape = depth.shape
            maps.write(depth.astype(np.float32).tobytes())
        far, near = np.min(ends), np.max(ends)
        maps.seek(0)
        for _ in ends:
            depth = np.frombuffer(maps.read(4 * shape[0] * shape[1]), np.float32).reshape(shape)
            nearness = (cv2.resize(depth, size[::-1]) - far) / (near - far or 1)
            yield np.round(1 + 254 * nearness.clip(0, 1)).astype(np.uint8)


def _depth_of(clip: Clip, source: Source, estimator: DepthEstimator) -> Iterator[np.ndarray]:
    """Yields `depth_bytes` of a clip's frames, and then checks that its files did not change meanwhile."""
    frames = (frame["target"] for frame in source.read(clip, frozenset({"target"}), range(clip.frames)))
    yield from depth_bytes(frames, estimator, clip.size)
    require_unchanged(clip)


def _is_complete(path: Path, clip: Clip, memo: Memo) -> bool:
    """Returns whether `path` is a readable video with as many frames as the clip. The count is remembered in `memo`."""
    try:
        return (
            path.exists() and memo.recall("frames", [path], lambda: inspect_video(path, "gray").frames) == clip.frames
        )
    except UserError:
        return False
