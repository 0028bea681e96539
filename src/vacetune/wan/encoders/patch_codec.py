"""The miniature's stand-in for the VAE: the 16 principal components of each 4x8x8 block of pixels."""

from collections.abc import Iterable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

CHANNELS = 16
BLOCK_VALUES = 3 * 4 * 8 * 8
_VIDEO, _BLOCKS = "b c (t f) (h y) (w x)", "b t h w (c f y x)"


def blocks_of(videos: Tensor) -> Tensor:
    """As in Wan's VAE, the first frame has a latent frame to itself."""
    padded = torch.cat([videos[:, :, :1]] * 3 + [videos], dim=2)
    return rearrange(padded, f"{_VIDEO} -> {_BLOCKS}", f=4, y=8, x=8)


class PatchCodec(nn.Module):
    """Has the methods and latent shape of `WanVideoVAE`. Sums are float64, so that no thread count changes a bit."""

    upsampling_factor = 8
    model: Any

    def __init__(self) -> None:
        super().__init__()
        self.model = nn.ParameterDict(
            {
                "mean": torch.zeros(BLOCK_VALUES),
                "components": torch.zeros(BLOCK_VALUES, CHANNELS),
                "scales": torch.ones(CHANNELS),
            }
        )
        vars(self.model)["z_dim"] = CHANNELS  # DiffSynth's pipeline looks for it there

    def encode(self, videos: Iterable[Tensor], device: torch.device, **tiling: object) -> Tensor:
        pixels = torch.stack(list(videos)).to(device)
        latents = (blocks_of(pixels).double() - self.model.mean) @ self.model.components.double() / self.model.scales
        return rearrange(latents, "b t h w c -> b c t h w").to(pixels.dtype)

    single_encode = encode

    def decode(self, latents: Tensor, device: torch.device, **tiling: object) -> Tensor:
        weights = rearrange(latents.to(device), "b c t h w -> b t h w c").double() * self.model.scales
        blocks = weights @ self.model.components.double().T + self.model.mean
        return rearrange(blocks, f"{_BLOCKS} -> {_VIDEO}", c=3, f=4, y=8)[:, :, 3:].clamp(-1, 1).to(latents.dtype)
