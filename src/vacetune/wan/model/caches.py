"""What stays the same from one denoising step to the next."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class PassCache:
    """Tensors that follow from one caption or one context alone, each computed once.

    It is no dict or dataclass, because FSDP hands a module copies of those.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]


def once(caches: PassCache | None, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Training keeps no caches, because its weights change."""
    return compute() if caches is None else caches.get(key, compute)
