"""Reads the pixels that a look keeps of its source, and pastes them into new frames."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from vacetune.data.dataset import PlateDataset, require_unchanged
from vacetune.data.fit import View
from vacetune.data.grid import tile_size, tiled
from vacetune.data.tasks import with_kept_pixels
from vacetune.data.types import Clip, Layers, Plates, Size
from vacetune.data.whole_clips import WholeClip
from vacetune.masks.objects import FOREGROUND
from vacetune.rendering.windows import in_spans


class KeptFrame(NamedTuple):
    """One frame of the source at its own size, with the H x W bool mask of what is kept."""

    pixels: np.ndarray
    mask: np.ndarray

    def pasted_over(self, frame: np.ndarray) -> np.ndarray:
        """Returns the frame with the source's very pixels within the mask, and a soft edge of them outside it."""
        edge = int(np.clip(round(min(self.mask.shape) / 120), 1, 4))
        distance = cv2.distanceTransform((~self.mask).view(np.uint8), cv2.DIST_L2, 3)
        opacity = (1 - distance / (edge + 1)).clip(0, 1) * self.mask.any()
        pasted = cv2.blendLinear(self.pixels, np.ascontiguousarray(frame), opacity, 1 - opacity)
        return cv2.copyTo(self.pixels, self.mask.view(np.uint8), pasted)


@dataclass(frozen=True)
class Kept:
    """What one look keeps of one clip, which may be a grid."""

    dataset: PlateDataset
    whole: WholeClip  # the footage with its masks
    what: tuple[str, ...]  # `FOREGROUND`, or ids

    @property
    def cameras(self) -> int:
        return len(self.whole.first.tiles) or 1

    def frames(self, camera: int) -> Generator[KeptFrame, None, None]:
        """Yields each frame of the camera at that place in the grid."""
        for frame in self._read(camera, {"target"}):
            yield KeptFrame(np.ascontiguousarray(frame["target"]), self._mask_in(frame))

    def masks(self, camera: int) -> Iterator[np.ndarray]:
        """Yields only the masks of `frames`."""
        return map(self._mask_in, self._read(camera, set()))

    def given_to(self, windows: Iterable[Plates], spans: Sequence[range], size: Size) -> Iterator[Plates]:
        """Yields each window's plates with the kept pixels given to the model."""
        view = View.whole(tile_size(size, self.cameras) if self.whole.first.tiles else size)
        by_camera = (
            (view.apply("fg_mask", mask.view(np.uint8)) for mask in self.masks(camera))
            for camera in range(self.cameras)
        )
        frames = (tiled(each, size) if self.whole.first.tiles else each[0] for each in zip(*by_camera, strict=True))
        for plates, masks in zip(windows, in_spans(frames, spans), strict=True):
            padded = np.stack(masks + masks[-1:] * (len(plates.control) - len(masks)))
            yield with_kept_pixels(plates, padded > 0)

    def _read(self, camera: int, also: set[str]) -> Iterator[Layers]:
        for grid, indices in self.whole.pieces:
            clip: Clip = grid.tiles[camera] if grid.tiles else grid
            layers = {"fg_mask"} if FOREGROUND in self.what and "fg_mask" in clip.layers else set()
            layers |= {"seg"} if not layers or len(self.what) > 1 else set()
            yield from self.dataset.read(clip, frozenset(layers | also), indices)
            require_unchanged(clip)

    def _mask_in(self, frame: Layers) -> np.ndarray:
        ids = [int(id) for id in self.what if id != FOREGROUND]
        masks = [np.isin(frame["seg"], ids)] if ids else []
        masks += [frame["fg_mask" if "fg_mask" in frame else "seg"] > 0] if FOREGROUND in self.what else []
        return np.logical_or.reduce(masks)
