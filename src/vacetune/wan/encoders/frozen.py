"""What the text encoder and the VAE have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vacetune.wan.weights.files import Weights
from vacetune.wan.weights.storage import WeightStorage


@dataclass
class FrozenEncoder:
    """A frozen model that is loaded on first use, as `module`, and freed by `release`."""

    open_weights: Callable[[], Weights]
    storage: WeightStorage
    weights_digest: str  # identifies the weights in cache keys

    def release(self) -> None:
        """Frees the model's memory. The next use loads it again."""
        self.__dict__.pop("module", None)
        torch.cuda.empty_cache()

    def _identity(self, compute_dtype: torch.dtype) -> list[Any]:
        return [self.weights_digest, str(self.storage.dtype), str(compute_dtype), self.storage.device.type]
