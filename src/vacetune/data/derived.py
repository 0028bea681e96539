"""Reads a clip's layers from its own files and from the videos that models have derived from them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from vacetune.data.geometry import normals_from_inverse_depth
from vacetune.data.media.video import read_frames
from vacetune.data.sources.base import Source
from vacetune.data.types import Clip, DerivedVideo, Layers
from vacetune.errors import UserError

# How each layer follows from a derived video's H x W uint8 frame.
_FROM_GREY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "depth": lambda depth: depth,
    "normal": normals_from_inverse_depth,
}


def read_layers(source: Source, clip: Clip, layers: frozenset[str], indices: Sequence[int]) -> Iterator[Layers]:
    """Yields raw layers as `Source.read` does, but takes those that were derived from their videos."""
    frames = source.read(clip, layers.difference(*(video.layers for video in clip.derived)), indices)
    for video in clip.derived:
        if wanted := layers & video.layers:
            frames = _with_layers(frames, clip, video, wanted, indices)
    return frames


def _with_layers(
    frames: Iterator[Layers], clip: Clip, video: DerivedVideo, layers: frozenset[str], indices: Sequence[int]
) -> Iterator[Layers]:
    if not video.path.exists():
        raise UserError(f"The {min(layers)} of {clip.id} was deleted from the cache while it was needed. Start again.")
    for frame, grey in zip(frames, read_frames(video.path, indices, "gray"), strict=True):
        yield frame | {name: _FROM_GREY[name](grey) for name in layers}
