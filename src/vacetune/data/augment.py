"""The augmentations. Each draws its values once, into a Recipe, and then applies them with no randomness left."""

import re
from typing import Annotated, Any, ClassVar

import cv2
import numpy as np
from pydantic import Field

from vacetune.data.fit import View
from vacetune.data.letterbox import Placement
from vacetune.data.types import Size
from vacetune.settings import Probability, Settings

Values = dict[str, Any]
Strength = Annotated[float, Field(ge=0, lt=1)]


class Augmentation(Settings):
    """The base class of augmentations.

    Override `draw`, and the `on_` hooks that you need. Each hook gets the values that `draw` returned.
    """

    # Layers that hold the colours of the target. What changes one of them must change them all.
    COLOUR_LAYERS: ClassVar[frozenset[str]] = frozenset({"target", "kept", "reference"})

    enabled: bool = True

    def draw(self, rng: np.random.Generator) -> Values | None:
        """Returns the JSON values for one variant of one clip, or None to leave that variant alone."""
        return None

    def on_view(self, values: Values, view: View) -> View:
        """Returns the resize and crop that all layers get in place of `view`."""
        return view

    def on_frame(self, values: Values, layer: str, frame: np.ndarray) -> np.ndarray:
        """Returns one augmented frame of the named layer. It must not change `frame` in place.

        Layers come at the training size, except `reference` and `reference_alpha`, which come at their own.
        """
        return frame

    def on_control(self, values: Values, control: np.ndarray, channels: tuple[str, ...]) -> np.ndarray:
        """Returns one augmented H x W x 3 uint8 frame of the drawn control. `channels` is `Control.channels`."""
        return control

    def on_placement(self, values: Values, placement: Placement) -> Placement:
        """Returns the scale and position of the references on their canvas."""
        return placement

    def on_caption(self, values: Values, caption: str) -> str:
        """Returns the caption that matches the augmented pixels."""
        return caption

    def possible_captions(self, caption: str) -> set[str] | None:
        """Returns all that `on_caption` can make of a caption, or None if only drawing every variant can tell."""
        return {caption} if type(self).on_caption is Augmentation.on_caption else None


class Dropout(Augmentation):
    """Leaves a whole input out. That needs no new encoding, so it is drawn afresh at each step."""

    probability: Probability

    def drops_caption(self, rng: np.random.Generator) -> bool:
        """Returns whether a sample gets the empty caption. It is called for each sample of each step."""
        return False

    def drops_references(self, rng: np.random.Generator) -> bool:
        """Returns whether a step has no references. It is called once a step, because it changes the batch's shape."""
        return False


class ZoomedCrop(Augmentation):
    """Zooms in by a factor from 1 to `max_zoom`, and crops anywhere."""

    max_zoom: Annotated[float, Field(ge=1, le=4)]

    def draw(self, rng: np.random.Generator) -> Values:
        return {"zoom": rng.uniform(1, self.max_zoom), "y": rng.random(), "x": rng.random()}

    def on_view(self, values: Values, view: View) -> View:
        scaled = Size(*(round(side * values["zoom"]) for side in view.scaled))
        top = int((scaled.height - view.size.height + 1) * values["y"])
        return View(scaled, view.size, top, int((scaled.width - view.size.width + 1) * values["x"]))


class Flip(Augmentation):
    """Mirrors every layer and the normals' X, and swaps "left" and "right" in the caption."""

    probability: Probability

    def draw(self, rng: np.random.Generator) -> Values | None:
        return {} if rng.random() < self.probability else None

    def on_frame(self, values: Values, layer: str, frame: np.ndarray) -> np.ndarray:
        if layer == "boxes":
            return frame[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0)
        flipped = cv2.flip(frame, 1)
        if layer == "normal":
            flipped[..., 0] = 255 - flipped[..., 0]
        return flipped

    def on_caption(self, values: Values, caption: str) -> str:
        def mirrored(match: re.Match[str]) -> str:
            word = match[0]
            other = "right" if word.lower() == "left" else "left"
            return other.upper() if word.isupper() else other.title() if word.istitle() else other

        return re.sub(r"\b(left|right)(?=(most|wards?)?\b)", mirrored, caption, flags=re.IGNORECASE)

    def possible_captions(self, caption: str) -> set[str] | None:
        return {caption, self.on_caption({}, caption)} if type(self) is Flip else None


class ColourJitter(Augmentation):
    """Scales brightness, contrast and saturation, each by a factor within 1 plus or minus its strength."""

    brightness: Strength
    contrast: Strength
    saturation: Strength

    def draw(self, rng: np.random.Generator) -> Values:
        return {name: 1 + rng.uniform(-1, 1) * getattr(self, name) for name in ("brightness", "contrast", "saturation")}

    def on_frame(self, values: Values, layer: str, frame: np.ndarray) -> np.ndarray:
        if layer not in self.COLOUR_LAYERS:
            return frame
        # One fixed matrix, so that a colour maps to the same colour in every frame and in the reference.
        mix = values["saturation"] * np.eye(3) + (1 - values["saturation"]) * np.array([0.299, 0.587, 0.114])
        offset = np.full((3, 1), 127.5 * (1 - values["contrast"]))
        return cv2.transform(frame, np.hstack([mix * values["contrast"], offset]) * values["brightness"])


class DepthScaleShift(Augmentation):
    """Scales and shifts inverse depth, as another sensor or estimator would."""

    scale: Strength
    shift: Strength  # as a fraction of the full range

    def draw(self, rng: np.random.Generator) -> Values:
        return {"scale": 1 + rng.uniform(-1, 1) * self.scale, "shift": rng.uniform(-1, 1) * self.shift * 255}

    def on_frame(self, values: Values, layer: str, frame: np.ndarray) -> np.ndarray:
        if layer != "depth":
            return frame
        levels = np.round(np.arange(256) * values["scale"] + values["shift"]).clip(1, 255).astype(np.uint8)
        levels[0] = 0  # no depth stays no depth
        return cv2.LUT(frame, levels)


class ShuffleIds(Augmentation):
    """Permutes the object ids. The background (0) and the robot (1) keep theirs."""

    probability: Probability
    max_seg_id: int

    def draw(self, rng: np.random.Generator) -> Values | None:
        if rng.random() >= self.probability:
            return None
        return {"objects": rng.permutation(np.arange(2, self.max_seg_id + 1)).tolist()}

    def on_frame(self, values: Values, layer: str, frame: np.ndarray) -> np.ndarray:
        if layer != "seg":
            return frame
        return cv2.LUT(frame, np.array([0, 1, *values["objects"], *range(self.max_seg_id + 1, 256)], np.uint8))


class ChannelDropout(Augmentation):
    """Blanks one channel of a composite control."""

    probability: Probability

    def draw(self, rng: np.random.Generator) -> Values | None:
        return {"channel": int(rng.integers(3))} if rng.random() < self.probability else None

    def on_control(self, values: Values, control: np.ndarray, channels: tuple[str, ...]) -> np.ndarray:
        return control * (np.arange(3) != values["channel"]) if channels else control


class ReferencePlacement(Augmentation):
    """Shrinks the reference to between `min_scale` and all of its size, and moves it on its canvas."""

    probability: Probability
    min_scale: Annotated[float, Field(gt=0, le=1)]

    def draw(self, rng: np.random.Generator) -> Values | None:
        if rng.random() >= self.probability:
            return None
        return {"scale": rng.uniform(self.min_scale, 1), "x": rng.random(), "y": rng.random()}

    def on_placement(self, values: Values, placement: Placement) -> Placement:
        return Placement(**values)


class ReferenceDropout(Dropout):
    """Leaves the references out of a whole step."""

    def drops_references(self, rng: np.random.Generator) -> bool:
        return rng.random() < self.probability


class CaptionDropout(Dropout):
    """Gives a sample the empty caption, as classifier-free guidance needs."""

    def drops_caption(self, rng: np.random.Generator) -> bool:
        return rng.random() < self.probability
