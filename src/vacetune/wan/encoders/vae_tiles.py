"""How much memory Wan's VAE needs, and running it on overlapping tiles when a full frame needs too much."""

import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vacetune.data.types import Size

Direction = Literal["encode", "decode"]
LATENT_PIXELS = 8
OVERLAP = 16  # in latent positions, as in DiffSynth

# The VAE takes four frames at a time, so its features and their cache don't grow with the video: these are the values
# that they hold for each pixel of one frame, as CUDA's allocator counts them at 480p, 720p and 1080p.
_FEATURE_VALUES = {"encode": 3700, "decode": 4900}
# The video itself is on the device once for encoding, and twice while decoded frames are joined.
_VIDEO_COPIES = {"encode": 1, "decode": 2}
_WEIGHT_VALUES = 127e6


class Tiling(NamedTuple):
    """How many tiles a frame is cut into, down and across."""

    rows: int = 1
    columns: int = 1

    def tile(self, size: Size) -> Size:
        """Returns the size of each tile of a frame of `size`, both in pixels."""
        return Size(*(LATENT_PIXELS * _spans(side, count)[0].stop for side, count in zip(size, self, strict=True)))


def vae_bytes(direction: Direction, frames: int, size: Size, dtype: torch.dtype) -> float:
    """Returns the estimated peak bytes on the device for a video or tile of that size, with the VAE's weights."""
    for_each_pixel = _FEATURE_VALUES[direction] + _VIDEO_COPIES[direction] * 3 * frames
    return (_WEIGHT_VALUES + for_each_pixel * size.height * size.width) * dtype.itemsize


def tiling_that_fits(direction: Direction, frames: int, size: Size, dtype: torch.dtype, budget: float) -> Tiling:
    """Returns the tiling with the fewest tiles whose peak fits in `budget` bytes.

    If none fits, it returns the smallest tiles that still have a middle between their overlaps.
    """
    tiling = Tiling()
    while vae_bytes(direction, frames, tile := tiling.tile(size), dtype) > budget:
        if max(tile) <= 2.5 * OVERLAP * LATENT_PIXELS:
            break
        rows, columns = tiling
        tiling = Tiling(rows + 1, columns) if tile.height > tile.width else Tiling(rows, columns + 1)
    return tiling


def tiled(direction: Direction, run: Callable[[Tensor], Tensor], video: Tensor, tiling: Tiling) -> Tensor:
    """Applies `run` to each tile of a C x T x H x W video or latent, and returns the results joined, in fp32.

    The overlaps are cross-faded. `video` and the results of `run` must be on the host.
    """
    scale_in, scale_out = (LATENT_PIXELS, 1) if direction == "encode" else (1, LATENT_PIXELS)
    size = [side // scale_in for side in video.shape[2:]]
    spans = [_spans(LATENT_PIXELS * side, count) for side, count in zip(size, tiling, strict=True)]
    total, weights = None, torch.zeros([side * scale_out for side in size])
    for places in itertools.product(*spans):
        read, written = ([slice(at.start * scale, at.stop * scale) for at in places] for scale in (scale_in, scale_out))
        tile = run(video[:, :, read[0], read[1]])
        if total is None:
            total = torch.zeros(*tile.shape[:2], *weights.shape)
        weight = torch.outer(*(_fade(at, side, scale_out) for at, side in zip(places, size, strict=True)))
        total[:, :, written[0], written[1]].addcmul_(tile, weight)
        weights[written[0], written[1]] += weight
    assert total is not None
    return total.div_(weights)


def _spans(pixels: int, count: int) -> list[range]:
    """Returns the latent positions of `count` equal tiles along a side. Neighbours overlap by at least `OVERLAP`."""
    side = pixels // LATENT_PIXELS
    length = -(-(side + (count - 1) * OVERLAP) // count)
    starts = [place * (side - length) // max(1, count - 1) for place in range(count)]
    return [range(start, start + length) for start in starts]


def _fade(span: range, side: int, scale: int) -> Tensor:
    """Returns a tile's blending weights along one side: 1 inside, and falling towards each edge with a neighbour.

    `span` and `side` are in latent positions, and each position has `scale` weights.
    """
    rising = (torch.arange(1, len(span) * scale + 1) / (OVERLAP * scale)).clamp(max=1)
    ones = torch.ones_like(rising)
    return (rising if span.start else ones) * (rising.flip(0) if span.stop < side else ones)
