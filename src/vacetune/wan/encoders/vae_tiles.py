"""How much memory Wan's VAE needs, and running it on overlapping tiles when a whole frame needs too much."""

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
        """The size of each tile, in pixels."""
        return Size(*(LATENT_PIXELS * _spans(side, count)[0].stop for side, count in zip(size, self, strict=True)))


def vae_bytes(direction: Direction, frames: int, size: Size, dtype: torch.dtype) -> float:
    """The peak on the device for a video or tile of that size, with the VAE's weights."""
    for_each_pixel = _FEATURE_VALUES[direction] + _VIDEO_COPIES[direction] * 3 * frames
    return (_WEIGHT_VALUES + for_each_pixel * size.height * size.width) * dtype.itemsize


def tiling_that_fits(direction: Direction, frames: int, size: Size, dtype: torch.dtype, room: float) -> Tiling:
    """The fewest tiles that fit in `room` bytes, or else the smallest that still have a middle between overlaps."""
    tiling = Tiling()
    while vae_bytes(direction, frames, tile := tiling.tile(size), dtype) > room:
        if max(tile) <= 2.5 * OVERLAP * LATENT_PIXELS:
            break
        rows, columns = tiling
        tiling = Tiling(rows + 1, columns) if tile.height > tile.width else Tiling(rows, columns + 1)
    return tiling


def tiled(direction: Direction, run: Callable[[Tensor], Tensor], video: Tensor, tiling: Tiling) -> Tensor:
    """`run` on each tile of a C x T x H x W video or latent on the host, with the overlaps cross-faded."""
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
    """The latent positions of `count` equal tiles along a side. Neighbours share at least the overlap."""
    side = pixels // LATENT_PIXELS
    length = -(-(side + (count - 1) * OVERLAP) // count)
    starts = [place * (side - length) // max(1, count - 1) for place in range(count)]
    return [range(start, start + length) for start in starts]


def _fade(span: range, side: int, scale: int) -> Tensor:
    """1 within a tile, and falling towards each edge at which it has a neighbour."""
    rising = (torch.arange(1, len(span) * scale + 1) / (OVERLAP * scale)).clamp(max=1)
    whole = torch.ones_like(rising)
    return (rising if span.start else whole) * (rising.flip(0) if span.stop < side else whole)
