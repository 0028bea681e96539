"""The model and optimizer of a run, set up for this rank."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch

from vacetune.distributed.ranks import Ranks
from vacetune.training.ema import Ema
from vacetune.training.optimizer import build_optimizer
from vacetune.training.settings import EmaConfig, OptimConfig
from vacetune.wan.model.denoiser import Denoiser


@dataclass
class TrainState:
    """All that training changes: the denoiser's trainable weights, their optimizer and average, and the step count."""

    denoiser: Denoiser
    optim: OptimConfig
    ranks: Ranks
    averaging: EmaConfig = field(default_factory=EmaConfig)
    step: int = 0  # the last one that was completed
    gradients_seen: bool = False  # whether a step of this process has had a non-zero loss and gradient

    def __post_init__(self) -> None:
        # Listed now, because after a forward pass FSDP leaves gathered copies in the place of some shards.
        self.trainable = {name: weight for name, weight in self.denoiser.named_parameters() if weight.requires_grad}
        self.ema = Ema(self.trainable, self.averaging.decay) if self.averaging.decay else None

    @cached_property
    def trainable_is_sharded(self) -> bool:
        return any(hasattr(weight, "to_local") for weight in self.trainable.values())

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.optim, self.trainable.values(), self.ranks.device)

    def as_exported(self) -> AbstractContextManager[None]:
        """Returns a context in which the denoiser has the weights that an adapter of this step would hold.

        Those are the moving averages if the run uses them, and otherwise the current weights.
        """
        return self.ema.swapped_into(self.denoiser) if self.ema and self.averaging.is_used else nullcontext()
