"""Degrades a continuation's given frames to resemble generated ones, so that the model learns not to copy faults."""

from dataclasses import dataclass

import cv2
import numpy as np

from vacetune.randomness import generator

# The upper limit of each fault. Sizes are fractions of the frame's height, so they mean the same at any resolution.
MOST_BLUR = 1 / 50
MOST_BLOTCH_LEVELS = 16
_BLOTCH_ROWS = 12


@dataclass(frozen=True)
class Degradation:
    """A blur and coloured blotches, with their strengths chosen.

    Both keep a frame's mean colour, which a later window has no other way to know.
    """

    blur: float  # the Gaussian's sigma, as a fraction of the frame's height
    blotch_levels: float  # the blotches' standard deviation, in levels out of 255
    seed: int

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Degradation":
        return cls(rng.uniform(0, MOST_BLUR), rng.uniform(0, MOST_BLOTCH_LEVELS), int(rng.integers(2**31)))

    def apply(self, frames: np.ndarray) -> np.ndarray:
        """Returns a degraded copy of T x H x W x 3 uint8 frames.

        All frames get the same blotches, because a model's errors last from frame to frame.
        """
        height, width = frames.shape[1:3]
        grid = _BLOTCH_ROWS, max(1, round(_BLOTCH_ROWS * width / height)), 3
        blotches = generator("blotches", self.seed).normal(0, self.blotch_levels, grid).astype(np.float32)
        blotches = cv2.resize(blotches - blotches.mean(axis=(0, 1)), (width, height), interpolation=cv2.INTER_CUBIC)
        blurred = np.stack([cv2.GaussianBlur(frame, (0, 0), max(self.blur * height, 0.01)) for frame in frames])
        return (blurred + blotches).round().clip(0, 255).astype(np.uint8)
