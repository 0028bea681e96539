"""The VAE, which turns frames into latents and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from vacetune.console import say
from vacetune.data.types import Plates, Size
from vacetune.wan.encoders.frozen import FrozenEncoder
from vacetune.wan.encoders.vae_tiles import LATENT_PIXELS, Direction, Tiling, tiled, tiling_that_fits, vae_bytes
from vacetune.wan.model.memory import HEADROOM
from vacetune.wan.weights.files import WeightFiles, load_weights
from vacetune.wan.weights.folder import ModelFolder
from vacetune.wan.weights.storage import WeightStorage

VAE_NAMES = ("wan_video_vae", "patch_codec")


@dataclass
class VideoEncoder(FrozenEncoder):
    """The frozen VAE. It works on tiles only where a full frame would not fit the device.

    The `encode` methods return tensors on the CPU, under the names and in the shapes of the fields of `Latents`.
    """

    # The bytes that each direction may take, beside whatever else is on the device at the time.
    encode_budget: float = math.inf
    decode_budget: float = math.inf

    def __post_init__(self) -> None:
        if self.storage.device.type == "cuda":
            # From the GPU's size and not from what is free, so that one GPU always gives the same latents.
            gpu = torch.cuda.get_device_properties(self.storage.device)
            self.encode_budget = self.decode_budget = HEADROOM * gpu.total_memory

    @classmethod
    def of(cls, folder: ModelFolder, storage: WeightStorage, weights_digest: str = "") -> "VideoEncoder":
        return cls(partial(WeightFiles.of, folder, "vae"), storage, weights_digest)

    def identity_at(self, frames: int, size: Size) -> list[Any]:
        """Returns the values, other than the pixels, that decide the latents of a video of that shape."""
        return [*self._identity(self.storage.residual_dtype), self.tiling("encode", frames, size)]

    def tiling(self, direction: Direction, frames: int, size: Size) -> Tiling:
        """Returns the tiling that keeps a video of that shape within the direction's memory budget."""
        budget = self.encode_budget if direction == "encode" else self.decode_budget
        return tiling_that_fits(direction, frames, size, self.storage.residual_dtype, budget)

    def peak_bytes(self, direction: Direction, frames: int, size: Size) -> float:
        """Returns the estimated peak bytes on the device for a video of that shape, as it would be tiled."""
        tile = self.tiling(direction, frames, size).tile(size)
        return vae_bytes(direction, frames, tile, self.storage.residual_dtype)

    @cached_property
    def module(self) -> Any:
        weights = self.open_weights()
        vae = weights.empty_module(*VAE_NAMES)
        load_weights(vae.model, weights, self.storage.device, self.storage.residual_dtype)
        return vae

    def encode(self, plates: Plates) -> dict[str, Tensor]:
        """Returns the parts of `Latents` for these plates. Without an inpainting mask, `encode_blank` gives `kept`."""
        parts = self.encode_control(plates)
        if plates.vace_mask is not None:
            parts |= self.encode_kept(plates.control, plates.vace_mask)
        if plates.target is not None:
            parts["target"] = self._latent_of(plates.target)
        if plates.fg_mask is not None:
            parts["foreground"] = latent_coverage(plates.fg_mask > 0).half()  # exact: each value is a multiple of 1/256
        return parts | self.encode_references(plates.references)

    def encode_control(self, plates: Plates) -> dict[str, Tensor]:
        """Returns `control`, the part of the control that is to be generated, and `real`, which marks out padding."""
        generated = None if plates.vace_mask is None else plates.vace_mask > 0
        real = _per_latent_frame((torch.arange(len(plates.control)) < plates.real_frames).float())
        return {"control": self._latent_of(plates.control, generated), "real": real}

    def encode_kept(self, control: np.ndarray, mask: np.ndarray) -> dict[str, Tensor]:
        """Returns `kept`, the latents of the pixels that the inpainting mask keeps, and `mask`.

        `control` is T x H x W x 3 uint8. `mask` is T x H x W, and 0 where a pixel is kept.
        """
        return {"kept": self._latent_of(control, mask == 0), "mask": _folded_mask(mask)}

    def encode_references(self, images: Sequence[np.ndarray]) -> dict[str, Tensor]:
        """Returns `references`, one latent frame for each H x W x 3 uint8 image, or nothing if there are no images."""
        latents = [self._latent_of(image[None]) for image in images]
        return {"references": torch.cat(latents, dim=1)} if latents else {}

    def encode_blank(self, frames: int, size: Size) -> dict[str, Tensor]:
        """Returns `kept` for a clip that has no inpainting mask.

        Nothing is kept then, and VACE expects the encoding of a mid-grey clip there, not zeros.
        """
        return {"kept": self._latent(torch.zeros(3, frames, *size))}

    def decode(self, latents: Tensor) -> np.ndarray:
        """Decodes 16 x T x H x W latents to frames x height x width x 3 uint8.

        If the GPU runs out of memory, it lowers `decode_budget` and tries again with smaller tiles.
        """
        frames, size = 4 * latents.shape[1] - 3, Size(*(LATENT_PIXELS * side for side in latents.shape[2:]))
        while True:
            tiling = self.tiling("decode", frames, size)
            try:
                video = self._run_in_tiles("decode", latents, tiling)
                break
            except torch.OutOfMemoryError:
                # cuDNN's workspaces can't be predicted, and a finished sample is too costly to lose.
                self.decode_budget = self.peak_bytes("decode", frames, size) / 2
                if self.tiling("decode", frames, size) == tiling:
                    raise
                say("The VAE ran out of memory, so it decodes in smaller tiles.")
        return _as_bytes(video)

    def _latent_of(self, frames: np.ndarray, shown: np.ndarray | None = None) -> Tensor:
        """Returns the latents of T x H x W x 3 uint8 frames, as mid-grey wherever the T x H x W `shown` is false."""
        is_untiled = self.tiling("encode", len(frames), Size(*frames.shape[1:3])) == Tiling()
        device = self.storage.device if is_untiled else torch.device("cpu")
        return self._latent(_signed(frames, shown, device, self.storage.residual_dtype))

    def _latent(self, video: Tensor) -> Tensor:
        """Returns the latents of a 3 x T x H x W video in [-1, 1], on the CPU and in the storage dtype."""
        tiling = self.tiling("encode", video.shape[1], Size(*video.shape[2:]))
        return self._run_in_tiles("encode", video, tiling).cpu().to(self.storage.dtype).contiguous()

    def _run_in_tiles(self, direction: Direction, video: Tensor, tiling: Tiling) -> Tensor:
        """Runs the VAE on each tile. One tile's result stays on the device, and several are joined on the host."""
        if tiling == Tiling():
            return self._run(direction, video)
        return tiled(direction, lambda tile: self._run(direction, tile).cpu(), video, tiling)

    @torch.no_grad()
    def _run(self, direction: Direction, video: Tensor) -> Tensor:
        """Runs one C x T x H x W video or latent through the VAE. The result is on the device."""
        try:
            # DiffSynth's `encode` would first move the video back to the host.
            run = self.module.single_encode if direction == "encode" else self.module.decode
            return run(video.to(self.storage.residual_dtype)[None], device=self.storage.device)[0]
        finally:
            # DiffSynth leaves the features of the last frames on the device: 1.4 GB at 480p.
            if hasattr(self.module.model, "clear_cache"):
                self.module.model.clear_cache()


def latent_coverage(mask: np.ndarray) -> Tensor:
    """Returns, for each latent position, the fraction of its pixels that are true in a T x H x W boolean mask."""
    return _per_latent_frame(functional.avg_pool2d(torch.from_numpy(mask).float(), LATENT_PIXELS))


def _signed(frames: np.ndarray, shown: np.ndarray | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Converts T x H x W x 3 uint8 frames to 3 x T x H x W values in [-1, 1], with 0 wherever `shown` is false.

    Only bytes cross to the device, and one frame is widened at a time, so no fp32 copy of the video is made.
    """
    video = torch.zeros(frames.shape, dtype=dtype, device=device)
    for place, frame in enumerate(frames):
        if shown is None or shown[place].any():
            values = torch.from_numpy(frame).to(device).float().mul_(2 / 255).sub_(1)
            if shown is not None and not shown[place].all():
                values *= torch.from_numpy(shown[place, ..., None]).to(device)
            video[place] = values
    return rearrange(video, "t h w c -> c t h w")


def _as_bytes(video: Tensor) -> np.ndarray:
    """Converts 3 x T x H x W values in [-1, 1] to T x H x W x 3 uint8 on the host, rounding on their own device."""
    frames = torch.empty(*video.shape[1:], 3, dtype=torch.uint8)
    for place, frame in enumerate(video.unbind(1)):
        levels = (frame.float() + 1).mul_(127.5).round_().to(torch.uint8)
        frames[place] = torch.stack(levels.unbind(), dim=-1)
    return frames.numpy()


def _per_latent_frame(values: Tensor) -> Tensor:
    """Returns the mean over the frames that each latent frame stands for: the first alone, then four at a time."""
    return torch.cat([values[:1], values[1:].unflatten(0, (len(values) // 4, 4)).mean(dim=1)])


def _folded_mask(mask: np.ndarray) -> Tensor:
    """Returns a T x H x W mask as 64 boolean channels at the latent size, one for each pixel of an 8x8 block.

    Each latent frame takes the mask of the one frame that VACE picks for it.
    """
    places = torch.arange(len(mask), dtype=torch.float32)[None, None]
    picked = functional.interpolate(places, (len(mask) + 3) // 4, mode="nearest-exact").flatten().long()
    return rearrange(torch.from_numpy(mask[picked.numpy()] > 0), "t (h y) (w x) -> (y x) t h w", y=8, x=8).contiguous()
