"""Dividing work among the ranks as they become free."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from vacetune.distributed import launcher
from vacetune.distributed.ranks import Ranks


@dataclass(frozen=True)
class WorkQueue:
    """A work-stealing queue of numbered pieces of work, each of which is done by one sequence group.

    Each group starts on its own segment of consecutive pieces, and the segments cost about the same. When that is done,
    it takes what the others have not begun, from the ends of their segments. Taking a piece is not a collective, so
    nobody waits.
    """

    ranks: Ranks
    runs: list[list[int]]  # the segment of each group, as the numbers of its pieces
    reserved: frozenset[int]  # the first pieces of each segment, which no other group takes
    name: str  # the prefix of this queue's keys in the launcher's store

    @classmethod
    def of(cls, costs: Sequence[float], ranks: Ranks, head_start: float = 0) -> "WorkQueue":
        """Returns a queue with a piece for each of the `costs`, which must be positive. Every rank must call it.

        `head_start` is the cost of the pieces that a group asks for at once because it reads ahead. Those are reserved
        for it, even if it starts late.
        """
        runs, total = [list[int]() for _ in range(ranks.replicas)], sum(costs)
        starts = [0, *accumulate(costs)]
        for number, cost in enumerate(costs):
            runs[int((starts[number] + cost / 2) / total * ranks.replicas)].append(number)
        reserved = frozenset(each for run in runs for each in run if starts[each] - starts[run[0]] <= head_start)
        return cls(ranks, runs, reserved, ranks.run_on_first(lambda: secrets.token_hex(8)))

    @property
    def own(self) -> list[int]:
        """The pieces with which this rank's group starts."""
        return self.runs[self.ranks.replica]

    def __iter__(self) -> Iterator[int]:
        """Yields the pieces that fall to this group, taking each only when asked. All its ranks get the same."""
        me, groups = self.ranks.replica, self.ranks.replicas
        yield from (number for number in self.own if groups == 1 or self._taker(number) == me)
        for other in ((me + step) % groups for step in range(1, groups)):
            for number in reversed(self.runs[other]):
                if number in self.reserved or (taker := self._taker(number)) == other:
                    break
                if taker == me:
                    yield number

    def _taker(self, number: int) -> int:
        """Tries to take a piece, and returns the group that asked for it first, which is this one if none has."""
        return int(launcher.store().compare_set(f"{self.name}/{number}", "", str(self.ranks.replica)))
