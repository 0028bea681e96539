"""Spoiling a continuation's given frames as generated ones are spoiled, so that the model learns not to copy faults."""

from dataclasses import dataclass

import cv2
import numpy as np

from vacetune.randomness import generator

# The most of each fault. Sizes are shares of the frame's height, so that they mean the same at any resolution.
MOST_BLUR = 1 / 50
MOST_BLOTCH_LEVELS = 16
_BLOTCH_ROWS = 12


@dataclass(frozen=True)
class Degradation:
    """Blur and coloured blotches. Both keep a frame's mean colour, which a later window has no other way to know."""

    blur: float
    blotch_levels: float
    seed: int

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Degradation":
        return cls(rng.uniform(0, MOST_BLUR), rng.uniform(0, MOST_BLOTCH_LEVELS), int(rng.integers(2**31)))

    def apply(self, frames: np.ndarray) -> np.ndarray:
        """Of T x H x W x 3 uint8. All frames get the same blotches, as a model's errors last from frame to frame."""
        height, width = frames.shape[1:3]
        grid = _BLOTCH_ROWS, max(1, round(_BLOTCH_ROWS * width / height)), 3
        blotches = generator("blotches", self.seed).normal(0, self.blotch_levels, grid).astype(np.float32)
        blotches = cv2.resize(blotches - blotches.mean(axis=(0, 1)), (width, height), interpolation=cv2.INTER_CUBIC)
        blurred = np.stack([cv2.GaussianBlur(frame, (0, 0), max(self.blur * height, 0.01)) for frame in frames])
        return (blurred + blotches).round().clip(0, 255).astype(np.uint8)
