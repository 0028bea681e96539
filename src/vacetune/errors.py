"""Failures that are reported as a message and not as a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user can mend. Each line of the message says where, what and what to do."""


class Diverged(UserError):
    """The loss or the gradient is not finite. All ranks raise it at the same step."""


class CacheLost(UserError):
    """An entry that a fill had made is gone or damaged."""


class Stopped(Exception):
    """A signal ended the job. `step` is that of the checkpoint that it saved first, or 0."""

    def __init__(self, signal: int, step: int = 0) -> None:
        super().__init__(signal, step)
        self.signal, self.step = signal, step


class Faults:
    """Collects independent mistakes, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        if self.messages:
            raise UserError("\n".join(self.messages))
