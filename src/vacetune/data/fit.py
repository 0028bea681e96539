"""Scaling and cropping, the same for every stream of a clip."""

from dataclasses import dataclass

import cv2
import numpy as np

from vacetune.data.types import Size

# Nearest, because a blend of ids 1 and 3 would read as object 2.
_LABEL_LAYERS = frozenset({"seg", "fg_mask", "vace_mask"})


@dataclass(frozen=True)
class View:
    """Scale a frame to `scaled`, then cut `size` out of it at (`top`, `left`)."""

    scaled: Size
    size: Size
    top: int
    left: int

    @classmethod
    def covering(cls, source: Size, cover: Size, size: Size) -> "View":
        """The centre `size` of a frame that is scaled until it just covers both `cover` and `size`."""
        scale = max(max(cover.height, size.height) / source.height, max(cover.width, size.width) / source.width)
        scaled = Size(round(source.height * scale), round(source.width * scale))
        return cls(scaled, size, (scaled.height - size.height) // 2, (scaled.width - size.width) // 2)

    @classmethod
    def whole(cls, size: Size) -> "View":
        """All of a frame, stretched to `size`."""
        return cls(size, size, 0, 0)

    def apply(self, layer: str, frame: np.ndarray) -> np.ndarray:
        """One frame of a layer, from the clip's own size to `size`. Boxes stay fractions of the frame."""
        if layer == "boxes":
            pixels = frame.reshape(-1, 2, 2) * self.scaled[::-1] - (self.left, self.top)
            return (pixels / self.size[::-1]).reshape(-1, 4)
        if frame.shape[:2] != self.scaled:
            smooth = cv2.INTER_AREA if self.scaled.width < frame.shape[1] else cv2.INTER_LINEAR
            method = cv2.INTER_NEAREST_EXACT if layer in _LABEL_LAYERS else smooth
            frame = cv2.resize(frame, self.scaled[::-1], interpolation=method)
        return frame[self.top : self.top + self.size.height, self.left : self.left + self.size.width]
