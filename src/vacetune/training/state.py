"""The model and optimizer of a run, set up for this rank."""

from dataclasses import dataclass
from functools import cached_property

import torch

from vacetune.distributed.ranks import Ranks
from vacetune.training.settings import OptimConfig
from vacetune.wan.denoiser import Denoiser


@dataclass
class TrainState:
    """All that training changes: the denoiser's trainable weights, their optimizer, and the step count."""

    denoiser: Denoiser
    optim: OptimConfig
    ranks: Ranks
    step: int = 0  # the last one that was completed
    gradients_seen: bool = False

    def __post_init__(self) -> None:
        # Listed now, because after a forward pass FSDP leaves gathered copies in the place of some shards.
        self.trainable = {name: weight for name, weight in self.denoiser.named_parameters() if weight.requires_grad}

    @cached_property
    def trainable_is_sharded(self) -> bool:
        return any(hasattr(weight, "to_local") for weight in self.trainable.values())

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        optim = self.optim
        fused = self.ranks.device.type == "cpu" if optim.fused is None else optim.fused
        return torch.optim.AdamW(
            self.trainable.values(), optim.lr, optim.betas, optim.eps, optim.weight_decay, fused=fused or None
        )
