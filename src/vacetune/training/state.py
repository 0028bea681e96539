"""The model and optimizer of a run, set up for this rank."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from vacetune.distributed.ranks import Ranks
from vacetune.training.settings import Optim
from vacetune.wan.block import Block
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.storage import Storage


@dataclass
class State:
    denoiser: Denoiser
    optim: Optim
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


def set_determinism(deterministic: bool) -> None:
    # cuBLAS reads this when it starts, which is before any of our work on the GPU.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def sharder(ranks: Ranks, storage: Storage, shards_trainable: bool) -> Callable[[nn.Module], None]:
    """FSDP2 for each block, and last for the denoiser. LoRA's few weights stay whole on every rank."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # A block's outputs are views, which nothing changes in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    policy = MixedPrecisionPolicy(
        param_dtype=storage.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
    )

    def is_sharded(weight: nn.Parameter, unit: nn.Module) -> bool:
        # FSDP would round the few frozen weights that `model.wan_precision` keeps in fp32.
        return shards_trainable if weight.requires_grad else isinstance(unit, Block) and weight.dtype == storage.dtype

    def shard(unit: nn.Module) -> None:
        if isinstance(unit, Block | Denoiser):
            whole = {each for each in unit.parameters() if not hasattr(each, "to_local") and not is_sharded(each, unit)}
            fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=whole)

    return shard
