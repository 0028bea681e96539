"""A thread on each rank that keeps in touch with the first rank, whatever the main thread is doing.

A collective can't tell a rank that is busy for hours from one that is lost, and these heartbeats can. The same
connections pass on stop signals. They are plain sockets, because torch's store blocks when a link is cut.
"""

import secrets
import selectors
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from vacetune.distributed import stop
from vacetune.distributed.ranks import Ranks

SECONDS_BETWEEN_BEATS = 1.0
# Loading a library holds up all of Python's threads, for seconds on a busy machine.
_LEAST_PATIENCE = 10.0
_MESSAGE = struct.Struct("!HH")  # its kind, and a signal's or a rank's number
_TOKEN_BYTES = 16

# Called on the heartbeat thread with a text that says which rank was lost and how. It has to end the process, which
# only a command may do, so the command line replaces this default.
on_loss: Callable[[str], None] = lambda cause: None  # noqa: E731


class _Kind(IntEnum):
    BEAT = 0
    SIGNAL = 1
    LOST = 2
    GOODBYE = 3


class Watch:
    """The heartbeat thread of one rank, which runs from its creation until `close`. Every rank must create one.

    `address` is this rank's IP address. A rank counts as lost once it has been silent for `timeout` seconds, or for
    `_LEAST_PATIENCE` if that is longer.
    """

    def __init__(self, ranks: Ranks, address: str, timeout: float) -> None:
        self._patience, self._is_hub = max(timeout, _LEAST_PATIENCE), ranks.is_main
        self._peers = _connections(ranks, address, self._patience)
        self._silence = dict.fromkeys(self._peers, 0.0)  # seconds, by rank
        self._closed = threading.Event()
        # Python's handlers wait for the main thread, which may be in a collective. This socket hears a signal at once.
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._selector = selectors.DefaultSelector()
        for rank, connection in [(None, self._signals), *self._peers.items()]:
            self._selector.register(connection, selectors.EVENT_READ, rank)
        threading.Thread(target=self._run, name="vacetune-watch", daemon=True).start()

    def close(self) -> None:
        """Stops the thread, and tells the peers that this rank ends on purpose. They have the timeout to end too."""
        self._closed.set()
        signal.set_wakeup_fd(self._earlier_wakeup)
        self._tell_peers(_Kind.GOODBYE)

    def _run(self) -> None:
        cause, last_beat = None, time.monotonic()
        while not (cause or self._closed.is_set()):
            for key, _ in self._selector.select(SECONDS_BETWEEN_BEATS / 2):
                if key.data is None:
                    self._pass_on_signals()
                else:
                    cause = cause or self._hear(key.data)
            if (elapsed := time.monotonic() - last_beat) >= SECONDS_BETWEEN_BEATS:
                # Time in which this process was itself suspended, with the whole job, is no one's silence.
                cause, last_beat = cause or self._beat(min(elapsed, 2 * SECONDS_BETWEEN_BEATS)), last_beat + elapsed
        if cause and not self._closed.is_set():
            on_loss(cause)

    def _beat(self, elapsed: float) -> str | None:
        """Sends a heartbeat and adds `elapsed` seconds to each peer's silence. Returns the cause if one is lost."""
        self._tell_peers(_Kind.BEAT)
        for rank in self._silence:
            self._silence[rank] += elapsed
            if self._silence[rank] > self._patience:
                return self._lose(rank, f"has not answered for {self._patience:.0f} seconds")
        return None

    def _hear(self, rank: int) -> str | None:
        """Handles one message from `rank`. Returns the cause if it shows that a rank is lost."""
        try:
            kind, number = _MESSAGE.unpack(self._peers[rank].recv(_MESSAGE.size))
        except (OSError, struct.error):
            return self._lose(rank, "has ended, or its connection broke")
        self._silence[rank] = 0
        if kind == _Kind.GOODBYE:
            self._selector.unregister(self._peers[rank])
        if kind == _Kind.SIGNAL:
            stop.note(number)
            if self._is_hub:
                self._tell_peers(_Kind.SIGNAL, number)
        return f"rank {number} has ended or can't be reached" if kind == _Kind.LOST else None

    def _pass_on_signals(self) -> None:
        for number in set(self._signals.recv(256)) & set(stop.STOP_SIGNALS):
            stop.note(number)
            self._tell_peers(_Kind.SIGNAL, number)

    def _lose(self, rank: int, how: str) -> str:
        if self._is_hub:
            self._tell_peers(_Kind.LOST, rank)
        return f"rank {rank} {how}"

    def _tell_peers(self, kind: _Kind, number: int = 0) -> None:
        for connection in self._peers.values():
            with suppress(OSError):  # reading from it will show why
                connection.sendall(_MESSAGE.pack(kind, number))


def _connections(ranks: Ranks, address: str, timeout: float) -> dict[int, socket.socket]:
    """Connects the ranks, and returns this one's sockets by the rank at their other end.

    The first rank has one to each of the others, and listens only until they have all come.
    """
    peers: dict[int, socket.socket] = {}
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family) as server:
        if ranks.is_main:
            server.bind((address, 0))
            server.listen(ranks.world_size)
        hub, token = ranks.gather((server.getsockname()[:2], secrets.token_bytes(_TOKEN_BYTES)))[0]
        if not ranks.is_main:
            connection = socket.create_connection(hub, timeout)
            connection.sendall(token + _MESSAGE.pack(_Kind.BEAT, ranks.rank))
            return {0: connection}
        server.settimeout(timeout)
        while len(peers) < ranks.world_size - 1:
            connection, _ = server.accept()
            connection.settimeout(timeout)
            greeting = connection.recv(_TOKEN_BYTES + _MESSAGE.size)
            if secrets.compare_digest(greeting[:_TOKEN_BYTES], token):
                peers[_MESSAGE.unpack(greeting[_TOKEN_BYTES:])[1]] = connection
    return peers
