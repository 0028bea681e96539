"""The peak memory of full-size steps, traced with tensors that hold no data, beside the estimate. Needs no GPU."""

import weakref
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_check import MEMORY_CASES
from benchmarks.models import RECIPE_LORA, Models, our_state, random_batch
from benchmarks.step import parse_shape
from vacetune import console
from vacetune.data.types import Shape
from vacetune.wan import denoiser, loading
from vacetune.wan.memory import GB, HEADROOM, Recomputation
from vacetune.wan.objective import schedule, training_loss
from vacetune.wan.random_weights import RandomWeights
from vacetune.wan.settings import Adapter


class Allocations(TorchDispatchMode):
    """Counts the bytes that are alive on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.alive, self.peak = device, 0, 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, operation: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device == self.device:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.alive += storage.nbytes()
            self.peak = max(self.peak, self.alive)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())

    def _forget(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.alive -= size


def _empty(weights: RandomWeights, name: str) -> torch.Tensor:
    return torch.empty(weights.shapes[name], dtype=torch.bfloat16)


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: None) -> torch.Tensor:
    """The kernel that a GPU would choose. Left alone, the meta device would write out the whole score matrix."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]


def trace(
    size: str, shape: Shape, adapter: Adapter = RECIPE_LORA, **options: Any
) -> tuple[float, float, Recomputation]:
    """The traced and the estimated peak in GB, and the plan."""
    device = torch.device("meta")  # stands for the GPU, so that the CPU can stand for the host
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    fill = loading._fill

    def fill_with_fakes(*arguments: Any) -> None:
        with fake:
            fill(*arguments)

    # peft can't add its layers to fake tensors, so only the filling is faked.
    with patch.object(loading, "_fill", fill_with_fakes), patch.object(RandomWeights, "__getitem__", _empty):
        state, plan, estimate = our_state(Models(size, device), shape, adapter=adapter, **options)
    try:
        with fake, patch("torch.nn.functional.scaled_dot_product_attention", _flash):
            moments = [torch.zeros_like(weight) for weight in state.trainable.values() for _ in range(2)]
            with Allocations(device) as allocations:
                for tensor in (*state.denoiser.parameters(), *moments):
                    if tensor.device == device:
                        allocations.count(tensor.untyped_storage())
                training_loss(state.denoiser, random_batch(state.denoiser, shape, 0).to(device)).backward()
    finally:
        schedule.cache_clear()
        denoiser._rope.cache_clear()
    return allocations.peak / GB, estimate, plan


if __name__ == "__main__":
    rows = []
    for size, card_gb, options in [("1.3b", 80, {}), ("1.3b", 24, {}), *MEMORY_CASES, ("14b", 48, {"fp8": True})]:
        traced, estimate, plan = trace(size, parse_shape("81x480x832"), budget_gb=HEADROOM * card_gb, **options)
        rows.append((size, card_gb, " ".join(options), plan.full, plan.selective, f"{traced:.1f}", f"{estimate:.1f}"))
    console.table(["model", "card GB", "options", "blocks in full", "selective", "traced GB", "estimated GB"], rows)
