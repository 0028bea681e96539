"""Sampling with fewer passes: the model is asked at some steps, and its velocity at the others is extrapolated.

The solver still takes every step. Which steps are computed is fixed in advance, so the cost is known before a job
starts, nothing is fitted to the weights, and the ranks of a sequence group need no agreement.
"""

from collections import deque

import numpy as np
from torch import Tensor


def computed_steps(steps: int, share: float) -> set[int]:
    """Which of one expert's steps ask the model: `share` of them, rounded down, and at least the first.

    About a fifth of them lie at each end, where the velocity bends most. The rest are spread evenly.
    """
    count = max(1, int(steps * share))
    if count <= 2:
        return set([0, steps - 1][:count])
    first, last = max(2, round(count / 5)), max(1, round(count / 5))
    between = np.linspace(first - 1, steps - last, count - first - last + 2).round().astype(int)
    return {*range(first), *between.tolist(), *range(steps - last, steps)}


class Extrapolation:
    """Continues the straight line through the last two velocities that were computed, over the timestep."""

    def __init__(self) -> None:
        self._known: deque[tuple[float, Tensor]] = deque(maxlen=2)

    def add(self, timestep: float, velocity: Tensor) -> None:
        self._known.append((timestep, velocity))

    def at(self, timestep: float) -> Tensor:
        (earlier, before), (later, last) = self._known[0], self._known[-1]
        return last if earlier == later else last + (last - before) * ((timestep - later) / (later - earlier))
