"""Describes a full-length clip for a render: its windows, their size, its output files and its inputs in each look."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vacetune.data.dataset import PlateDataset
from vacetune.data.fit import View
from vacetune.data.grid import Region, camera_name, grid_size, regions, tile_size
from vacetune.data.media.stills import read_still
from vacetune.data.recipe import Recipe
from vacetune.data.types import Clip, Plates, Shape, Size
from vacetune.data.whole_clips import WholeClip
from vacetune.rendering.chain import Appearance
from vacetune.rendering.keeping import Kept
from vacetune.rendering.looks import Look, Picture
from vacetune.rendering.pictures import as_first_frame, as_reference
from vacetune.rendering.settings import RenderConfig
from vacetune.rendering.windows import generation_size, read_windows, window_spans
from vacetune.storage.files import digest
from vacetune.wan.settings import SamplingConfig


class Output(NamedTuple):
    """One video file to write, and the region of the generated frames that goes into it."""

    id: str
    clip: Clip  # gives its size, rate and camera
    times: tuple[float, ...] | None  # each frame's time in seconds, or None if they are evenly spaced
    region: Region


@dataclass(frozen=True)
class Footage:
    """A full-length clip to render, with its division into windows. Pixels are read only when they are asked for."""

    dataset: PlateDataset
    whole: WholeClip
    settings: RenderConfig

    @cached_property
    def size(self) -> Size:
        """The frame size at which the clip is generated: near the trained area, at the source's aspect."""
        clip = self.whole.first
        trained = self.dataset.size.for_training(clip.size)
        if not (count := len(clip.tiles)):
            return generation_size(clip.size, trained)
        return grid_size(generation_size(clip.tiles[0].size, tile_size(trained, count)), count)

    @cached_property
    def outputs(self) -> list[Output]:
        """The video files that the clip becomes: one, or one for each camera of a grid."""
        whole, tiles = self.whole, self.whole.first.tiles
        if not tiles:
            return [Output(whole.id, whole.first, whole.times, np.s_[:, :])]
        places = zip(tiles, regions(self.size, len(tiles)), strict=True)
        return [Output(f"{whole.id}/{camera_name(str(tile.camera))}", tile, tile.times, at) for tile, at in places]

    @property
    def window_length(self) -> int:
        """The number of frames in a window, which is 1 for a still image."""
        assert self.dataset.frames.count is not None
        return self.dataset.frames.count if self.whole.frames > 1 else 1

    @cached_property
    def spans(self) -> list[range]:
        """The range of the clip's frames that each window covers."""
        return window_spans(self.whole.frames, self.window_length, self.settings.overlap_within(self.window_length))

    def shape_in(self, look: Look) -> Shape:
        """Returns the frame count, size and number of references of a window in that look."""
        own = self._opening.shape.references
        return Shape(self.window_length, self.size, sum(own if each == "source" else 1 for each in look.references))

    def plates(self) -> Iterator[Plates]:
        """Yields the plates of each window, decoding the clip as they are asked for."""
        return read_windows(self.dataset, self.whole, self.size, self.spans, self.window_length)

    def appearance(self, look: Look, sampling: SamplingConfig) -> Appearance:
        """Returns the look resolved for this clip: its prompt, noise key and images at the generated size."""
        return Appearance(
            look.prompt_for(self.whole.first.caption, sampling.prompt),
            (sampling.seed if look.seed is None else look.seed, look.name, self.whole.id),
            [image for picture in look.references for image in self._references(picture)],
            None if look.first_frame is None else self._first_frame(look.first_frame),
            [output.region for output in self.outputs],
            look.keep or (),
        )

    @cached_property
    def _opening(self) -> Recipe:
        """The recipe of the first window, from which a look's `source` references and first frame are read."""
        clip, frames = self.whole.pieces[0]
        indices = tuple(frames[: self.window_length])
        stand_in = self.dataset.source_of(clip).stand_in_frame(clip, indices, None)
        return Recipe(clip, indices, len(indices), View.whole(self.size), clip.caption, stand_in, whole_tiles=True)

    def _references(self, picture: Picture) -> list[np.ndarray]:
        if not isinstance(picture, Path):
            return list(self.dataset.references(self._opening))
        return [as_reference(*read_still(picture), self.whole.first, self.size, self.dataset.letterbox)]

    def _first_frame(self, picture: Picture) -> np.ndarray:
        if not isinstance(picture, Path):
            return next(self.dataset.stream(self._opening))["target"]
        return as_first_frame(read_still(picture)[0], self.whole.first, self.size)


class Video(NamedTuple):
    """One clip in one look. A grid is generated as one video, and written as one for each camera."""

    footage: Footage
    look: Look
    kept: Kept | None = None
    attempt: int = 0  # each has other noise

    @property
    def source_digest(self) -> str:
        """A digest of the footage that decides the video. That of a look with a background involves no control."""
        if self.kept is None:
            return self.footage.whole.digest
        return digest([self.kept.whole.digest, self.look.chosen if self.look.background else self.footage.whole.digest])

    def appearance(self, sampling: SamplingConfig) -> Appearance:
        first = self.footage.appearance(self.look, sampling)
        return replace(first, noise_key=(*first.noise_key, f"attempt {self.attempt}")) if self.attempt else first

    @property
    def episode(self) -> str:
        return self.footage.whole.first.episode

    @property
    def key(self) -> tuple[str, str]:
        """The clip's id and the look's name."""
        return self.footage.whole.id, self.look.name
