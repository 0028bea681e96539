"""An exponential moving average of the trained weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn


class Ema:
    """The moving average of a set of weights. `averages` are named and sharded as the weights are."""

    def __init__(self, weights: Mapping[str, nn.Parameter], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self.averages = {name: weight.detach().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Adds the current weights to the average. `step` counts from 1.

        Each step so far has the weight decay ** age, divided by the sum of those, so the untrained weights never count.
        """
        fraction = (1 - self._decay) / (1 - self._decay**step)
        for name, average in self.averages.items():
            average.lerp_(self._weights[name], fraction)

    @contextmanager
    def swapped_into(self, model: nn.Module) -> Iterator[None]:
        """Gives the model the averaged weights within the block, and its own again afterwards."""
        self._swap(model)
        try:
            yield
        finally:
            self._swap(model)

    @torch.no_grad()
    def _swap(self, model: nn.Module) -> None:
        # After a pass without gradients, FSDP keeps some gathered copies, and would use them in the next pass.
        for module in model.modules():
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]
        for name, average in self.averages.items():
            own = self._weights[name].clone()
            self._weights[name].copy_(average)
            average.copy_(own)
