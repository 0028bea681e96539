"""What stays the same from one denoising step to the next."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Constants:
    """Tensors that follow from one caption or one context alone, each computed once.

    It is no dict or dataclass, because FSDP hands a module copies of those.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]


def once(constants: Constants | None, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Training keeps no constants, because its weights change."""
    return compute() if constants is None else constants.get(key, compute)
