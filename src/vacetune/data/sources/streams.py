"""Clips whose layers are each a video file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from vacetune.data.media.video import Kind, VideoInfo, disagreements, inspect_video, read_frames
from vacetune.data.sources.base import binary_mask
from vacetune.data.types import Clip, Entry
from vacetune.errors import Faults

_MASKS = ("fg_mask", "vace_mask")


def _kind(layer: str) -> Kind:
    return "gray" if layer in ("depth", "seg", *_MASKS) else "rgb"


def inspect_streams(files: Mapping[str, Path], faults: Faults, known_frames: int | None = None) -> dict[str, VideoInfo]:
    """The videos that decode. What is wrong with any of them, or between them, goes to `faults`."""
    videos = {}
    for layer, path in files.items():
        with faults.collect():
            videos[layer] = info = inspect_video(path, _kind(layer))
            if info.cut_short and known_frames is None:
                faults.add(
                    f"{path} is cut short: it ends after {info.frames} frames, before its stated end. Copy it again."
                )
    # A video of the wrong length has a fault of its own, and is no measure for the others.
    if comparable := {files[layer]: info for layer, info in videos.items() if known_frames in (None, info.frames)}:
        faults.messages += disagreements(comparable)
    return videos


def clip_of_streams(
    entry: Entry, files: Mapping[str, Path], videos: Mapping[str, VideoInfo], caption: str, references: Sequence[Path]
) -> Clip:
    """A clip whose layers are these checked videos. The first gives its length, size and rate."""
    lead = next(iter(videos.values()))
    return Clip(
        id=entry.id,
        episode=entry.episode,
        files=dict(files),
        layers=frozenset(videos),
        frames=lead.frames,
        size=lead.size,
        fps=lead.fps,
        caption=caption,
        references=tuple(references),
        times=lead.times,
        details={layer: {"peak": info.peak} for layer, info in videos.items()},
        seek_hints={layer: [list(each) for each in info.seek_points] for layer, info in videos.items()},
    )


def read_stream(clip: Clip, layer: str, indices: Sequence[int]) -> Iterator[np.ndarray]:
    for frame in read_frames(clip.files[layer], indices, _kind(layer), clip.seek_hints[layer]):
        yield binary_mask(frame, clip.details[layer]["peak"]) if layer in _MASKS else frame.astype(np.uint8, copy=False)
