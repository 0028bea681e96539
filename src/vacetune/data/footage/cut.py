"""Cutting one recording into the windows of one episode."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vacetune.console import say, warn, with_progress
from vacetune.data.bundle_writer import write_window
from vacetune.data.footage.convert import bundle_layers
from vacetune.data.footage.settings import BundleConfig
from vacetune.data.media.frame_sequence import FrameSequence
from vacetune.data.media.stills import read_still
from vacetune.data.media.video import disagreements
from vacetune.data.types import WAN_FPS
from vacetune.errors import Faults, UserError
from vacetune.storage.files import scratch_beside
from vacetune.threads import cores, prefetch_map


def windows_of(frames: int, length: int, hop: int) -> list[range]:
    """Every `hop` frames, and one more that ends with the footage if any would be left over."""
    last = max(0, frames - length)
    return [range(start, min(frames, start + length)) for start in sorted({*range(0, last, hop), last})]


def cut(footage: Mapping[str, Path], caption: str, episode: Path, settings: BundleConfig) -> tuple[list[range], int]:
    """Write the episode, whole or not at all. Returns its windows and its largest id."""
    if episode.exists():
        raise UserError(f"{episode} already exists, and nothing is overwritten. Set bundle.episode, or another `out`.")
    sequences = _open(footage, settings)
    lead = sequences["rgb"].info
    if lead.times:
        warn(
            f"{footage['rgb']} has a variable frame rate. Its frames are kept, but evenly spaced at {lead.fps:.3g} fps."
        )
    if not settings.fps and all(path.is_dir() for path in footage.values()):
        say(f"Images have no frame rate, so {WAN_FPS} fps is written. bundle.fps sets another.")
    plate = None
    if settings.reference:
        colours, alpha = read_still(settings.reference)
        plate = colours if alpha is None else np.dstack([colours, alpha])
    windows = windows_of(lead.frames, settings.window, settings.hop or settings.window)
    scratch = scratch_beside(episode)

    def write(numbered: tuple[int, range]) -> None:
        number, frames = numbered
        reference = next(layers["target"](frames[:1])) if plate is None else plate
        videos = {name: read(frames) for name, read in layers.items()}
        write_window(
            scratch / "vace" / f"window_{number:03}", frames, videos, reference, caption, settings.fps or lead.fps
        )

    try:
        layers, largest_id = bundle_layers(sequences, settings, scratch)
        list(with_progress("Writing bundles", prefetch_map(write, enumerate(windows), cores()), len(windows)))
        scratch.rename(episode)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return windows, largest_id


def _open(footage: Mapping[str, Path], settings: BundleConfig) -> dict[str, FrameSequence]:
    """Images have no rate of their own, so they take that of the first video."""
    sequences: dict[str, FrameSequence] = {}
    faults = Faults()
    for name, path in sorted(footage.items(), key=lambda item: item[1].is_dir()):
        with faults.collect():
            fps = next((sequence.info.fps for sequence in sequences.values()), WAN_FPS)
            sequences[name] = FrameSequence(path, fps, values=name in ("depth", "seg", "mask"), ids=name == "seg")
    faults.raise_any()
    faults.messages += disagreements({sequences[name].path: sequences[name].info for name in footage})
    faults.raise_any()
    return sequences
