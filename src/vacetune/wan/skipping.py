"""Sampling with fewer passes: the model is asked at some steps, and its velocity at the others is extrapolated.

The solver still takes every step. Which steps are computed is fixed in advance, so the cost is known before a job
starts, nothing is fitted to the weights, and the ranks of a sequence group need no agreement.
"""

from collections import deque

import numpy as np
from torch import Tensor


def computed_steps(steps: int, fraction: float) -> set[int]:
    """Returns the indices of those of one expert's `steps` at which the denoiser runs.

    `fraction` of them run, in (0, 1]. The count is rounded down, but the first step is always among them. About a
    fifth of them lie at each end, where the velocity bends most. The rest are spread evenly.
    """
    count = max(1, int(steps * fraction))
    if count <= 2:
        return set([0, steps - 1][:count])
    first, last = max(2, round(count / 5)), max(1, round(count / 5))
    between = np.linspace(first - 1, steps - last, count - first - last + 2).round().astype(int)
    return {*range(first), *between.tolist(), *range(steps - last, steps)}


class Extrapolation:
    """An estimate of the velocity at skipped steps, linear in the timestep through the last two computed velocities."""

    def __init__(self) -> None:
        self._known: deque[tuple[float, Tensor]] = deque(maxlen=2)

    def add(self, timestep: float, velocity: Tensor) -> None:
        """Records the velocity that the denoiser computed at `timestep`."""
        self._known.append((timestep, velocity))

    def at(self, timestep: float) -> Tensor:
        """Returns the estimated velocity at `timestep`. If only one velocity is known, it returns that one."""
        (earlier, before), (later, last) = self._known[0], self._known[-1]
        return last if earlier == later else last + (last - before) * ((timestep - later) / (later - earlier))
