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
    """Cuts B x 3 x frames x height x width videos into 4x8x8 blocks, and returns B x T x H x W x 768.

    As in Wan's VAE, the first frame has a latent frame to itself, so the frame count must be 4n + 1.
    """
    padded = torch.cat([videos[:, :, :1]] * 3 + [videos], dim=2)
    return rearrange(padded, f"{_VIDEO} -> {_BLOCKS}", f=4, y=8, x=8)


class PatchCodec(nn.Module):
    """A linear codec with the methods and latent shape of `WanVideoVAE`.

    Its sums are float64, so that the result does not depend on the number of threads.
    """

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
        """Returns B x 16 x T x H x W latents of videos that are each 3 x frames x height x width, in [-1, 1]."""
        pixels = torch.stack(list(videos)).to(device)
        latents = (blocks_of(pixels).double() - self.model.mean) @ self.model.components.double() / self.model.scales
        return rearrange(latents, "b t h w c -> b c t h w").to(pixels.dtype)

    single_encode = encode

    def decode(self, latents: Tensor, device: torch.device, **tiling: object) -> Tensor:
        """Returns B x 3 x frames x height x width videos in [-1, 1] from B x 16 x T x H x W latents."""
        weights = rearrange(latents.to(device), "b c t h w -> b t h w c").double() * self.model.scales
        blocks = weights @ self.model.components.double().T + self.model.mean
        return rearrange(blocks, f"{_BLOCKS} -> {_VIDEO}", c=3, f=4, y=8)[:, :, 3:].clamp(-1, 1).to(latents.dtype)
