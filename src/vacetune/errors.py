"""Failures that are reported as a message and not as a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An error that the user can fix. Each line of the message says where, what and what to do."""


class Diverged(UserError):
    """The error for a loss or gradient that is not finite. All ranks raise it at the same step."""


class ControlMissing(UserError):
    """The error for data from which the control can't be made.

    Its arguments are the problem, the other controls that the user might choose, and what would give the data the
    missing layers, which may be empty. They stay apart because a trained adapter can't change its control.
    """

    def __str__(self) -> str:
        problem, other_controls, remedy = self.args
        return f"{problem} {other_controls}" + f" Or {remedy}." * bool(remedy)


class CacheLost(UserError):
    """The error for a cache entry that has gone or been damaged since the cache was filled."""


class Stopped(Exception):
    """The exception that ends a job after a stop signal. `step` is that of the checkpoint saved first, or 0."""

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
        """Records a `UserError` from the block instead of letting it propagate."""
        try:
            yield
        except UserError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        """Raises one `UserError` with all the recorded messages, if there are any."""
        if self.messages:
            raise UserError("\n".join(self.messages))
