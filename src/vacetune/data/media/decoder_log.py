"""Captures the errors that FFmpeg logs. For many kinds of damage it only logs a line, and goes on decoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from av import logging

_lock = Lock()
# One item for each open `decoder_errors` block: PyAV's log settings from before the first block opened.
_listeners: list[tuple[int | None, bool]] = []


@contextmanager
def decoder_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Gathers the level, source and text of each error that is logged on this thread.

    The log is on only while somebody listens: a threaded decoder that logs as it is closed would deadlock on the GIL.
    """
    with _lock:
        _listeners.append(_listeners[0] if _listeners else (logging.get_level(), logging.get_skip_repeated()))
        logging.set_level(logging.ERROR)
        # PyAV would drop a line that equals the last one, even if that came from another thread and another file.
        logging.set_skip_repeated(False)
    try:
        with logging.Capture() as errors:
            yield errors
    finally:
        with _lock:
            level, skips_repeated = _listeners.pop()
            if not _listeners:
                logging.set_level(level)
                logging.set_skip_repeated(skips_repeated)
