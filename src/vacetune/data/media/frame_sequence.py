"""A video file or a folder of numbered images, read alike."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vacetune.data.media.stills import IMAGE_SUFFIXES, open_still, read_still
from vacetune.data.media.video import VideoInfo, channel_spread, first_channel, inspect_video, read_frames
from vacetune.data.types import Size
from vacetune.errors import UserError
from vacetune.storage.files import visible_entries


class FrameSequence:
    """Footage whose frames can be read as colours, or as the numbers that are stored."""

    def __init__(self, path: Path, fps: float, values: bool, ids: bool) -> None:
        """`values` asks for a look at the stored numbers, which depth, ids and masks need. `fps` is for images."""
        self.path, self._images, self._indexed = path, [], False
        if path.is_dir():
            self._images = [each for each in visible_entries(path) if each.suffix.lower() in IMAGE_SUFFIXES]
            self._indexed = ids and _share_one_palette(self._images)
            self.info = self._inspect_images(fps)
        else:
            self.info = inspect_video(path, "gray" if values else "rgb")
        if self.info.cut_short:
            raise UserError(f"{path} is cut short: it ends after {self.info.frames} frames. Copy it again.")

    def colours(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        if self._images:
            return (read_still(self._images[index])[0] for index in indices)
        return read_frames(self.path, indices, "rgb", self.info.seek_points)

    def values(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        if self._images:
            return (first_channel(self._stored(self._images[index])) for index in indices)
        return read_frames(self.path, indices, "gray", self.info.seek_points)

    def _inspect_images(self, fps: float) -> VideoInfo:
        if not self._images:
            raise UserError(f"{self.path} holds no images. Give a video, or a folder of numbered images.")
        first, peak, spread = self._stored(self._images[0]), 0, 0
        for path in self._images:
            pixels = self._stored(path)
            if pixels.shape[:2] != first.shape[:2] or pixels.dtype != first.dtype:
                raise UserError(f"{path} differs from {self._images[0].name} in size or bit depth. Export them alike.")
            peak, spread = max(peak, int(np.nan_to_num(pixels, posinf=0).max())), max(spread, channel_spread(pixels))
        suffixes = {path.suffix.lower() for path in self._images}
        return VideoInfo(
            frames=len(self._images),
            size=Size(*first.shape[:2]),
            fps=fps,
            times=None,
            seek_points=(),
            encoding=" ".join(sorted(suffixes)),
            keeps_values=suffixes <= {".png", ".bmp", ".tif", ".tiff"},
            deep=first.dtype != np.uint8,
            cut_short=False,
            peak=peak,
            spread=spread,
        )

    def _stored(self, path: Path) -> np.ndarray:
        image = open_still(path)
        as_it_is = self._indexed or image.mode in ("L", "F") or image.mode.startswith("I")
        return np.asarray(image if as_it_is else image.convert("RGB"))


def _share_one_palette(paths: Sequence[Path]) -> bool:
    """Then the indices are ids, as annotation tools write them. An optimiser gives each image a palette of its own."""
    palettes = {tuple(image.getpalette() or ()) if image.mode == "P" else () for image in map(open_still, paths)}
    return len(palettes) == 1 and () not in palettes
