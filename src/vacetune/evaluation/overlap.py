"""Finds the clips that a run was trained on by their frames, whatever their files, ids, captions or grids."""

from collections.abc import Iterator, Sequence

from vacetune.data.derived import frame_checksums
from vacetune.data.sources.base import Source
from vacetune.data.types import Clip
from vacetune.storage.memo import Memo
from vacetune.threads import cores, prefetch_map

# Of a camera's distinct frames. Episodes of a simulator may all begin with the same one.
_SHARED_FRACTION = 0.25


def count_trained_on(
    judged: Sequence[Clip], judged_source: Source, trained: Sequence[Clip], trained_source: Source, memo: Memo
) -> int:
    """Returns how many of the `judged` clips have a camera many of whose frames are in the `trained` clips."""
    sizes = {camera.size for camera in _cameras(judged)}
    candidates = [camera for camera in _cameras(trained) if camera.size in sizes]
    seen = set[int]().union(*prefetch_map(lambda each: _checksums(trained_source, each, memo), candidates, cores()))

    def is_seen(camera: Clip) -> bool:
        own = _checksums(judged_source, camera, memo)
        return len(own & seen) > _SHARED_FRACTION * len(own)

    return sum(any(map(is_seen, _cameras([clip]))) for clip in judged)


def _cameras(clips: Sequence[Clip]) -> Iterator[Clip]:
    return (camera for clip in clips for camera in clip.tiles or [clip])


def _checksums(source: Source, clip: Clip, memo: Memo) -> set[int]:
    return set(frame_checksums(source.members[clip.source], clip, memo))
