"""Caches for the tensors that stay the same from one denoising step to the next."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class PassCache:
    """A cache of the tensors that depend on one caption or one context alone, so that each is computed once.

    It is not a dict or a dataclass, because FSDP hands a module copies of those.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]


def once(caches: PassCache | None, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Returns `compute()`, cached under `key` if there is a cache. Training has none, because its weights change."""
    return compute() if caches is None else caches.get(key, compute)
