"""Holding out whole episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from vacetune.data.types import Clip
from vacetune.randomness import seed_for


@dataclass(frozen=True)
class Split:
    """The clips to train on, and those of the episodes that are held out for validation."""

    training: list[Clip]
    held_out: list[Clip]

    @classmethod
    def of(cls, clips: Sequence[Clip], fraction: float) -> "Split":
        """The run's seed plays no part, so that every job of a sweep is scored on the same clips."""
        episodes = sorted({clip.episode for clip in clips}, key=lambda episode: seed_for("split", episode))
        count = min(max(1, round(fraction * len(episodes))), len(episodes) - 1) if fraction else 0
        held_out = set(episodes[:count])
        return cls(
            [clip for clip in clips if clip.episode not in held_out],
            [clip for clip in clips if clip.episode in held_out],
        )

    def scored(self, most: int | None) -> list[Clip]:
        """The clips that validation scores, taken from the episodes in turn, so that a few of them differ most."""
        seen: dict[str, int] = {}
        turns = []
        for clip in self.held_out or self.training:
            seen[clip.episode] = seen.get(clip.episode, 0) + 1
            turns.append((seen[clip.episode], clip))
        return [clip for _, clip in sorted(turns, key=lambda turn: turn[0])][:most]
