"""Where a model's frozen weights are kept, and in what precision they are used."""

from dataclasses import dataclass

import torch

from vacetune.distributed.devices import has_bf16
from vacetune.wan.settings import MemoryConfig, ModelConfig


@dataclass(frozen=True)
class WeightStorage:
    """The device, dtypes and switches under which frozen weights are loaded."""

    device: torch.device
    dtype: torch.dtype  # of the frozen weights
    fp8: bool = False
    stream_blocks: bool = False
    wan_precision: bool = False

    @classmethod
    def of(cls, model: ModelConfig, memory: MemoryConfig, device: torch.device) -> "WeightStorage":
        return cls(device, getattr(torch, model.dtype), memory.fp8, memory.stream_blocks, model.wan_precision)

    @property
    def compute_dtype(self) -> torch.dtype:
        """Of matrix products and attention."""
        return self.dtype if self.dtype != torch.bfloat16 or has_bf16(self.device) else torch.float32

    @property
    def residual_dtype(self) -> torch.dtype:
        """Of the residual stream, the modulation, the time embedding, the head and the VAE."""
        return torch.float32 if self.wan_precision else self.compute_dtype

    def dtype_of(self, name: str, dimensions: int) -> torch.dtype:
        """How the denoiser's frozen weight of that name is stored."""
        if self.fp8 and name.startswith("blocks.") and dimensions == 2:
            return torch.float8_e4m3fn
        if self.wan_precision and (name.startswith(("time_", "head.")) or name.endswith(".modulation")):
            return torch.float32
        return self.dtype
