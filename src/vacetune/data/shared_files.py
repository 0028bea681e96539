"""Looking just once at a file that many entries share, such as a video of a hundred episodes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from vacetune.errors import UserError
from vacetune.storage.memo import stamp

Answer = TypeVar("Answer")

_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def sharing() -> Iterator[None]:
    """Within it, this thread's calls of `once` remember their answers."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def once(question: Hashable, path: Path, work_out: Callable[[], Answer]) -> Answer:
    """What `work_out` gives for this question about the file. A fault is remembered like an answer."""
    if (answers := _answers.get()) is None:
        return work_out()
    if (key := (question, stamp([path]))) not in answers:
        try:
            answers[key] = work_out()
        except UserError as error:
            answers[key] = error
    if isinstance(answers[key], UserError):
        raise UserError(str(answers[key]))
    return answers[key]
