"""Holding out whole episodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vacetune.data.types import Clip
from vacetune.randomness import seed_for

_CAMERA = re.compile(r"(front|back|rear|left|right|top|side|wrist|hand|head|overhead|ego|exterior|cam|camera|view)\d*")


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

    @classmethod
    def recorded(cls, clips: Sequence[Clip], held_out_ids: Collection[str]) -> "Split":
        """The split of a stored run."""
        held_out = set(held_out_ids)
        return cls([clip for clip in clips if clip.id not in held_out], [clip for clip in clips if clip.id in held_out])

    def sibling_cameras(self) -> list[tuple[Clip, Clip]]:
        """Held-out clips, each with a training clip whose name and length suggest another camera of the same take."""
        groups = defaultdict(list)
        for clip in (*self.held_out, *self.training):
            words = re.findall(r"[^\W_]+", clip.id.lower()) if clip.episode == clip.id else []
            words = re.sub(r"\b(cam|camera|view) (\d)", r"\1\2", " ".join(words)).split()
            for place, word in enumerate(words):
                groups[(*words[:place], "*", *words[place + 1 :], clip.frames)].append((word, clip))
        # Any words may name cameras if several takes have just the same ones.
        repeats = Counter(frozenset(word for word, _ in group) for group in groups.values())
        held_out, pairs = {clip.id for clip in self.held_out}, []
        for group in groups.values():
            names = frozenset(word for word, _ in group)
            if all(map(_CAMERA.fullmatch, names)) or (repeats[names] > 1 and all(map(str.isalpha, names))):
                trained = [clip for _, clip in group if clip.id not in held_out]
                pairs += [(clip, trained[0]) for _, clip in group if trained and clip.id in held_out]
        return pairs

    def scored(self, most: int | None) -> list[Clip]:
        """The clips that validation scores, taken from the episodes in turn, so that a few of them differ most."""
        seen: dict[str, int] = {}
        turns = []
        for clip in self.held_out or self.training:
            seen[clip.episode] = seen.get(clip.episode, 0) + 1
            turns.append((seen[clip.episode], clip))
        return [clip for _, clip in sorted(turns, key=lambda turn: turn[0])][:most]
