"""Signals that ask a run to save and stop at the end of its step."""

import signal
from types import FrameType
from typing import Any, Self

from vacetune.distributed.ranks import Ranks
from vacetune.errors import Stopped

# submitit announces a preemption or a time limit with SIGUSR2.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class StopSignals:
    """While it is entered, a stop signal is noted for `requested` and doesn't end the process."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._received: list[int] = []
        self._was_interrupted = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # `nohup` ignores SIGHUP so that the run outlives its terminal.
        hangup = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
        self._handlers = {number: signal.signal(number, self._note) for number in (*_SIGNALS, *hangup)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def requested(self) -> int:
        """Collective. A signal that reached any rank, or 0."""
        return max(self._ranks.gather(self._received.pop(0) if self._received else 0))

    def obey(self, number: int, step: int) -> None:
        """Call this once the checkpoint is safe."""
        handler = self._handlers[number]
        if getattr(handler, "__module__", "").startswith("submitit"):
            # It requeues the job and exits. SIGTERM it ignores, because Slurm sends one ahead of a preemption.
            handler(number, None)
            if number == signal.SIGTERM:
                return
        raise Stopped(number, step)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True
        self._received.append(number)
