"""Sharing work among the ranks as they become free."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from vacetune.distributed import launcher
from vacetune.distributed.ranks import Ranks


@dataclass(frozen=True)
class WorkQueue:
    """Numbered pieces of work, each of which is done by one sequence group.

    Each group starts on a run of neighbouring pieces with about its part of the cost. When that is done, it takes what
    the others have not begun, from the ends of their runs. Taking a piece is no collective, so nobody waits.
    """

    ranks: Ranks
    runs: list[list[int]]  # for each group
    reserved: frozenset[int]  # the first pieces of each run, which no other group takes
    name: str  # in the ranks' store

    @classmethod
    def of(cls, costs: Sequence[float], ranks: Ranks, head_start: float = 0) -> "WorkQueue":
        """Collective. `costs` has one positive number for each piece.

        A group that reads ahead asks at once for pieces of the cost `head_start`. They stay its own if it is late.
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
        """The pieces that fall to this group, each taken only when it is asked for. All its ranks get the same."""
        me, groups = self.ranks.replica, self.ranks.replicas
        yield from (number for number in self.own if groups == 1 or self._taker(number) == me)
        for other in ((me + step) % groups for step in range(1, groups)):
            for number in reversed(self.runs[other]):
                if number in self.reserved or (taker := self._taker(number)) == other:
                    break
                if taker == me:
                    yield number

    def _taker(self, number: int) -> int:
        """The group that asked for the piece first, which is this one if none has."""
        return int(launcher.store().compare_set(f"{self.name}/{number}", "", str(self.ranks.replica)))
