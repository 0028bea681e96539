"""A store on disk with one safetensors file for each key.

Files appear atomically and never change, so several jobs can use one store with no lock.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from vacetune.storage.files import atomic_write
from vacetune.storage.memo import Memo
from vacetune.storage.tensors import save_tensors, tensors_digest

Parts = dict[str, Tensor]


@dataclass(frozen=True)
class TensorStore:
    """A folder of entries by key. Each entry holds named tensors and their checksum."""

    folder: Path

    def path(self, key: str) -> Path:
        return self.folder / "entries" / key[:2] / f"{key}.safetensors"

    def put(self, key: str, parts: Parts) -> None:
        # Not flushed: what a power cut damages fails its checksum and is encoded again.
        with atomic_write(self.path(key), durable=False) as scratch:
            save_tensors(scratch, {**parts, "checksum": _checksum(key, parts)})

    def get(self, key: str) -> Parts | None:
        """Returns the entry's tensors on the CPU, or None if it is absent or damaged."""
        try:
            parts = load(self.path(key).read_bytes())
            return parts if torch.equal(parts.pop("checksum"), _checksum(key, parts)) else None
        except (FileNotFoundError, SafetensorError, KeyError):
            return None

    def has(self, key: str) -> bool:
        """Returns whether the entry exists and is intact. The answer is remembered while its file is unchanged."""
        path = self.path(key)
        return path.exists() and Memo(self.folder).recall("whole", [path], lambda: self.get(key) is not None)


def _checksum(key: str, parts: Parts) -> Tensor:
    return torch.tensor(list(bytes.fromhex(tensors_digest(parts, key))), dtype=torch.uint8)
