"""From what footage holds to what a bundle needs, layer by layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from vacetune import console
from vacetune.data.footage.palette import Palette, earlier_colours
from vacetune.data.footage.settings import BundleConfig
from vacetune.data.geometry import depth_range, inverse_depth_bytes, normals_from_depth, valid_or_nan
from vacetune.data.media.frame_sequence import FrameSequence
from vacetune.data.sources.base import binary_mask
from vacetune.errors import UserError

# Lossy gray has channels a few levels apart. A colour map has them far apart.
NEAR_GRAY = 24
PALETTE_FRAMES = 240

Reader = Callable[[Sequence[int]], Iterator[np.ndarray]]


def bundle_layers(
    sequences: Mapping[str, FrameSequence], settings: BundleConfig, episode: Path
) -> tuple[dict[str, Reader], int]:
    """A reader for each layer of the bundle, and the largest id. A palette is noted in `episode`."""
    layers: dict[str, Reader] = {"target": sequences["rgb"].colours, "depth": _depth(sequences["depth"], settings)}
    layers["normal"] = sequences["normal"].colours if "normal" in sequences else _mapped(_normals, layers["depth"])
    if "normal" not in sequences:
        console.say("Normals are derived from the depth, with an assumed lens. 8-bit depth leaves bands in them.")
    if "seg" in sequences and "mask" not in sequences:
        console.say("There is no mask, so the foreground is every id above 0.")
    largest_id = 0
    if mask := sequences.get("mask"):
        # In a coloured mask, an object may have no red in it.
        read = _mapped(lambda frame: frame.max(axis=2), mask.colours) if mask.info.spread > NEAR_GRAY else mask.values
        layers["fg_mask"] = _mapped(lambda frame: binary_mask(frame, mask.info.peak), read)
    if "seg" in sequences:
        layers["seg"], largest_id = _ids(sequences["seg"], settings, episode)
        layers.setdefault("fg_mask", _mapped(lambda ids: binary_mask(ids, peak=1), layers["seg"]))
    else:
        console.say("There is no seg, so every id is 0 (background).")
        layers["seg"] = lambda indices: (np.zeros(sequences["rgb"].info.size, np.uint8) for _ in indices)
    return layers, largest_id


def _mapped(convert: Callable[[np.ndarray], np.ndarray], read: Reader) -> Reader:
    return lambda indices: map(convert, read(indices))


def _depth(sequence: FrameSequence, settings: BundleConfig) -> Reader:
    """A reader of 8-bit inverse depth, whatever kind the footage holds."""
    info, kind = sequence.info, settings.depth_kind
    if info.spread > NEAR_GRAY:
        raise UserError(
            f"{sequence.path} is in colour: its channels differ by up to {info.spread}. Export depth as gray."
        )
    if kind == "auto":
        if info.deep and not info.keeps_values:
            raise UserError(
                f"{sequence.path} is {info.encoding}, which may be either kind. "
                "Set bundle.depth_kind to inverse or metric."
            )
        kind = "metric" if info.deep else "inverse"
        console.say(f"Depth is read as {kind} (near is {'small' if info.deep else 'bright'}); see bundle.depth_kind.")
    if kind == "inverse":
        if not info.deep:
            return _mapped(lambda frame: cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), sequence.colours)
        return _mapped(
            lambda frame: np.round(np.nan_to_num(frame / max(1, info.peak)).clip(0, 1) * 255).astype(np.uint8),
            sequence.values,
        )
    ends = depth_range(map(valid_or_nan, sequence.values(range(info.frames))))
    if ends is None:
        raise UserError(f"{sequence.path} holds no depth above 0. Check `depth`.")
    return _mapped(lambda frame: inverse_depth_bytes(valid_or_nan(frame), *ends), sequence.values)


def _normals(inverse_depth: np.ndarray) -> np.ndarray:
    """Neither scale nor lens is known, so this assumes that far is 4 times near and the view is 53 degrees wide."""
    height, width = inverse_depth.shape
    # Smoothed, because 8-bit steps would otherwise read as ridges.
    smooth = cv2.bilateralFilter(inverse_depth.astype(np.float32), 9, 6, 3)
    lens = np.array([[width, 0, (width - 1) / 2], [0, width, (height - 1) / 2], [0, 0, 1]])
    return normals_from_depth(1 / (1 + 3 * smooth / 255), lens)


def _ids(sequence: FrameSequence, settings: BundleConfig, episode: Path) -> tuple[Reader, int]:
    """A reader of ids, from raw ids or from colours, and the largest id."""
    info = sequence.info
    if info.peak < 64 and info.spread <= NEAR_GRAY and not settings.colours:
        if info.spread == 0 and info.keeps_values:
            console.say(f"The seg holds raw ids up to {info.peak}, which are kept.")
            return _mapped(lambda frame: frame.astype(np.uint8), sequence.values), info.peak
        if not info.keeps_values:
            raise UserError(
                f"{sequence.path} holds raw ids as {info.encoding}, which has mixed them up. Export it losslessly."
            )
    if info.deep and info.keeps_values:
        raise UserError(
            f"{sequence.path} holds 16-bit ids up to {info.peak}. Renumber them below 64, or export colours."
        )
    # A lossless file can still hold the colours of an earlier lossy step.
    exact = info.keeps_values and len(np.unique(next(sequence.colours([0])).reshape(-1, 3), axis=0)) <= 64
    sampled = range(0, info.frames, 1 if exact else -(-info.frames // PALETTE_FRAMES))
    if earlier := earlier_colours(episode.parent):
        console.say(f"Colours that the episodes in {episode.parent} have keep their ids.")
    palette = Palette.find(sequence.colours(sampled), settings, earlier, exact)
    palette.write(episode)
    rows = zip(palette.ids, palette.colours.tolist(), palette.shares, strict=True)
    console.table(
        ["id", "colour", "share"], [(id, f"#{bytes(colour).hex()}", f"{share:.1%}") for id, colour, share in rows]
    )
    if 1 not in palette.ids:
        console.say(
            "No colour is the robot (id 1). To choose ids, add for example bundle.colours=robot:ff8000,2:00ff00"
        )
    return _mapped(palette.ids_of, sequence.colours), int(palette.ids.max())
