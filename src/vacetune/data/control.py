"""The control formats: how one frame's layers become the RGB image that the model follows."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cache
from typing import Annotated, ClassVar

import cv2
import numpy as np
from pydantic import Field, NonNegativeInt

from vacetune.data.types import MID_GREY, Layers, Size
from vacetune.settings import Settings

# The least upper threshold, as Canny measures gradients, and the ratio of the lower threshold to the upper.
# With a smaller upper threshold, a flat picture's noise would be drawn.
_WEAKEST_STRONG_EDGE, _WEAK_TO_STRONG = 30, 0.4


@cache
def seg_levels(max_seg_id: int) -> np.ndarray:
    """Returns a lookup table of 256 bytes: the grey level of each id, with `max_seg_id` and above at 255."""
    return np.round(np.arange(256, dtype=np.float32).clip(0, max_seg_id) * np.float32(255 / max_seg_id)).astype(
        np.uint8
    )


def unit_normals(normal: np.ndarray) -> np.ndarray:
    """Returns H x W x 3 uint8 normals, brought back to unit length."""
    vectors = normal / np.float32(127.5) - 1
    return normal_bytes(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def normal_bytes(vectors: np.ndarray) -> np.ndarray:
    """Returns the components of normals, which are in [-1, 1], as uint8."""
    return np.round((vectors * 0.5 + 0.5) * 255).astype(np.uint8)


def box_pixels(boxes: np.ndarray, size: Size) -> list[list[int]]:
    """Returns the visible part of each box as x0, y0, x1, y1 in integer pixels, ends excluded.

    `boxes` is N x 4, in fractions of the frame. A box outside the frame is dropped, and any other is at least one pixel
    wide and high.
    """
    limits = np.array(size[::-1] * 2)
    visible = boxes[(boxes[:, :2] < 1).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1)]
    corners = np.round(visible.clip(0, 1) * limits).astype(int)
    corners[:, :2] = np.minimum(corners[:, :2], limits[:2] - 1)
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2] + 1)
    return corners.tolist()


def _three_channels(gray: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)


class Control(Settings):
    """A control format. It names the layers that it needs, and draws one frame from them."""

    name: ClassVar[str]
    layers: ClassVar[frozenset[str]]
    channels: ClassVar[tuple[str, ...]] = ()  # the layer in each of R, G and B, if they differ
    starts_anew: ClassVar[bool] = False  # whether a frame's control depends on where its window starts

    @abstractmethod
    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        """Returns one H x W x 3 uint8 frame of the control, from layers that are already at `size`."""

    def for_data(self, has_depth: bool) -> "Control":
        """Returns the control that a run uses and records, once it is known whether all its data has depth."""
        return self

    def for_clip(self, targets: Iterable[np.ndarray]) -> "Control":
        """Returns the control that draws one clip. `targets` are a few of its frames, decoded only if iterated."""
        return self


class Composite(Control):
    """Inverse depth in red, the segmentation id in green, and the normal's Z in blue."""

    name = "composite"
    channels = ("depth", "seg", "normal")
    layers = frozenset(channels)
    renormalize: bool  # whether normals are brought back to unit length

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        normal = unit_normals(frame["normal"]) if self.renormalize else frame["normal"]
        return cv2.merge([frame["depth"], cv2.LUT(frame["seg"], seg_levels(max_seg_id)), cv2.extractChannel(normal, 2)])


class Depth(Control):
    """Inverse depth as grey; near is bright."""

    name = "depth"
    layers = frozenset({"depth"})

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return _three_channels(frame["depth"])


class Seg(Control):
    """Segmentation ids as grey levels, spread evenly up to `max_seg_id`."""

    name = "seg"
    layers = frozenset({"seg"})

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return _three_channels(cv2.LUT(frame["seg"], seg_levels(max_seg_id)))


class Normal(Control):
    """Unit normals, with XYZ as RGB."""

    name = "normal"
    layers = frozenset({"normal"})
    renormalize: bool  # whether normals are brought back to unit length

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return unit_normals(frame["normal"]) if self.renormalize else frame["normal"]


class Given(Control):
    """The user's own control video. A clip without one shows what its mask keeps, or plain grey."""

    name = "given"
    layers = frozenset({"given", "kept"})

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        if "given" in frame:
            return frame["given"]
        return _grey_where_generated(frame) if "kept" in frame else np.full((*size, 3), MID_GREY, np.uint8)


class Warp(Control):
    """The first frame, seen from each later camera."""

    name = "warp"
    layers = frozenset({"kept", "cameras"})
    starts_anew = True

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return _grey_where_generated(frame)


def _grey_where_generated(frame: Layers) -> np.ndarray:
    return hide(frame["kept"], frame["vace_mask"])


def hide(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the pixels with mid-grey wherever `mask` is above 0. The mask has their shape, without channels."""
    return np.where(mask[..., None] > 0, np.uint8(MID_GREY), pixels)


class Boxes(Control):
    """VACE's layout control: black outlines, 2 pixels wide, on white."""

    name = "boxes"
    layers = frozenset({"boxes"})

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        canvas = np.full((*size, 3), 255, np.uint8)
        for x0, y0, x1, y1 in box_pixels(frame["boxes"], size):
            box = canvas[y0:y1, x0:x1]
            box[:2] = box[-2:] = box[:, :2] = box[:, -2:] = 0
        return canvas


class Edges(Control):
    """Canny edges of the target, white on black."""

    name = "edges"
    layers = frozenset({"target"})
    low: NonNegativeInt  # Canny's lower and upper gradient thresholds
    high: NonNegativeInt

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return _three_channels(cv2.Canny(cv2.cvtColor(frame["target"], cv2.COLOR_RGB2GRAY), self.low, self.high))


class AdaptiveEdges(Control):
    """Canny edges of the target, white on black, with thresholds that follow the clip's contrast."""

    name = "adaptive_edges"
    layers = frozenset({"target"})

    strong_share: Annotated[float, Field(gt=0, lt=1)]  # the fraction of pixels above the upper threshold

    def for_clip(self, targets: Iterable[np.ndarray]) -> Edges:
        """Returns `Edges` with thresholds from the targets' gradients.

        One pair of thresholds serves all frames, so that the edges don't flicker.
        """
        greys = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in targets)
        gradients = [np.abs(cv2.spatialGradient(grey)).sum(axis=0) for grey in greys]
        high = max(_WEAKEST_STRONG_EDGE, round(np.quantile(gradients, 1 - self.strong_share)))
        return Edges(low=round(high * _WEAK_TO_STRONG), high=high)

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return self.for_clip([frame["target"]]).draw(frame, size, max_seg_id)


class DepthOrEdges(AdaptiveEdges):
    """Stands for depth if all the data has some, and otherwise for adaptive edges."""

    name = "auto"
    layers = frozenset()

    def for_data(self, has_depth: bool) -> Control:
        return Depth() if has_depth else AdaptiveEdges(strong_share=self.strong_share)


class Blur(Control):
    """The target under a Gaussian blur, which keeps its colours and layout and none of its detail."""

    name = "blur"
    layers = frozenset({"target"})

    sigma: Annotated[float, Field(gt=0, le=0.25)]  # as a fraction of the shorter side

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return cv2.GaussianBlur(frame["target"], (0, 0), self.sigma * min(size))


class Gray(Control):
    """The target's brightness, without its colours."""

    name = "gray"
    layers = frozenset({"target"})

    def draw(self, frame: Layers, size: Size, max_seg_id: int) -> np.ndarray:
        return _three_channels(cv2.cvtColor(frame["target"], cv2.COLOR_RGB2GRAY))


CONTROLS: tuple[type[Control], ...] = (
    Composite,
    Depth,
    Seg,
    Normal,
    Given,
    Boxes,
    Warp,
    Edges,
    AdaptiveEdges,
    Blur,
    Gray,
)
