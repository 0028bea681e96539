"""Layers that a model derives from a clip's frames, such as depth or object ids, as lossless videos in the cache."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from vacetune.console import counted, progress, say
from vacetune.data.dataset import require_unchanged
from vacetune.data.identity import with_derived
from vacetune.data.media.inspection import inspect_video
from vacetune.data.media.video_writer import video_writer
from vacetune.data.types import Clip, DerivedVideo
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.storage.memo import Memo
from vacetune.threads import cores, prefetch_map


class LayerMaker(Protocol):
    """A model, with its settings, that makes one grey video from a clip. It loads on first use."""

    name: str  # of what it makes, which is also its folder in the cache
    made_by: str  # as in `DerivedVideo`
    summary: str  # a line for the user, in which {clips} and {new} stand for counts

    def layers_for(self, clip: Clip) -> frozenset[str]:
        """Returns the layers that it would give the clip, which are none if the clip has its own."""
        ...

    def key(self, clip: Clip) -> str:
        """Returns a digest of all that decides the clip's video."""
        ...

    def frames(self, clip: Clip) -> Iterator[np.ndarray]:
        """Yields an H x W uint8 frame for each of the clip's, in memory that doesn't grow with its length."""
        ...

    def release(self) -> None:
        """Frees the model's memory."""
        ...


def derive(maker: LayerMaker, clips: Sequence[Clip], cache_dir: Path, ranks: Ranks) -> list[Clip]:
    """Returns the clips with the maker's layers added to those that lack them. Every rank must call it.

    The videos that the cache lacks are divided among the ranks. Each is stored as soon as it is made, so a job that is
    stopped goes on from the next.
    """
    memo, lacking = Memo(cache_dir), ranks.shard([clip for clip in clips if maker.layers_for(clip)])
    shards = ranks.run_on_all(lambda: list(prefetch_map(lambda clip: (clip.id, maker.key(clip)), lacking, cores())))
    keys = dict(pair for shard in shards for pair in shard)
    paths = {id: cache_dir / maker.name / key[:2] / f"{key}.mkv" for id, key in keys.items()}
    work = list({paths[clip.id]: clip for clip in clips if clip.id in paths}.items())
    found = ranks.run_on_all(lambda: [each for each in ranks.shard(work) if not _is_complete(*each, memo)])
    missing = [each for shard in found for each in shard]

    def make() -> None:
        own = ranks.shard(missing)
        with progress(f"Deriving {maker.name}", sum(clip.frames for _, clip in own)) as advance:
            for path, clip in own:
                with video_writer(path, clip.fps) as add:
                    for frame in maker.frames(clip):
                        add(frame)
                        advance(clip.id)
                    require_unchanged(clip)
                _is_complete(path, clip, memo)  # noted now, so that the next start decodes nothing
        maker.release()

    if missing:
        ranks.run_on_all(make)
    say(maker.summary.format(clips=counted(len(work), "clip"), new=len(missing)))
    return [
        with_derived(clip, DerivedVideo(paths[clip.id], maker.layers_for(clip), maker.made_by))
        if clip.id in paths
        else clip
        for clip in clips
    ]


def _is_complete(path: Path, clip: Clip, memo: Memo) -> bool:
    """Returns whether `path` is a readable video with as many frames as the clip. The count is remembered in `memo`."""
    try:
        return (
            path.exists() and memo.recall("frames", [path], lambda: inspect_video(path, "gray").frames) == clip.frames
        )
    except UserError:
        return False
