"""Recolours a scene at random, so that footage of one scene teaches a model to take its colours from the reference."""

from dataclasses import dataclass

import numpy as np

_GAIN, _OFFSET = 0.4, 70  # the most by which a channel is scaled and shifted
_Colour = tuple[float, ...]


@dataclass(frozen=True)
class Tint:
    """A gain and an offset for each channel, at the top of the frame and at its bottom.

    The two differ because a new look changes the wall and the table apart.
    """

    gains: tuple[_Colour, _Colour]
    offsets: tuple[_Colour, _Colour]
    horizon: float  # the height, as a fraction, around which the one turns into the other

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Tint":
        gains, offsets = 1 + rng.uniform(-_GAIN, _GAIN, (2, 3)), rng.uniform(-_OFFSET, _OFFSET, (2, 3))
        (top, bottom), (lift, other_lift) = map(tuple, gains.tolist()), map(tuple, offsets.tolist())
        return cls((top, bottom), (lift, other_lift), float(rng.uniform(0.25, 0.6)))

    def apply(self, pixels: np.ndarray, foreground: np.ndarray | None = None) -> np.ndarray:
        """Returns ... x H x W x 3 uint8 pixels, tinted but for where the ... x H x W `foreground` is above 0."""
        heights = np.linspace(0, 1, pixels.shape[-3], dtype=np.float32)[:, None, None]
        lower = ((heights - self.horizon) / 0.3 + 0.5).clip(0, 1)
        gain, offset = (
            top * (1 - lower) + bottom * lower for top, bottom in np.array([self.gains, self.offsets], np.float32)
        )
        tinted = (pixels * gain + offset).round().clip(0, 255).astype(np.uint8)
        return tinted if foreground is None else np.where(foreground[..., None] > 0, pixels, tinted)
