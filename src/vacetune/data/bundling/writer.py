"""Writes one bundle."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from vacetune.data.media.stills import write_still
from vacetune.data.media.video_writer import write_video
from vacetune.data.sources.bundles import BUNDLE_VERSION, CONTROL_FILES

_FILES = {"target": "target.mp4", "fg_mask": "fg_mask.mkv", **CONTROL_FILES}


def write_window(
    folder: Path,
    frames: range,
    layers: Mapping[str, Iterable[np.ndarray]],
    plate: np.ndarray | None,
    caption: str,
    fps: float,
) -> None:
    """Writes one window of an episode as a bundle.

    Args:
        folder: The bundle's folder, which must not exist.
        frames: The window's frame range in its episode.
        layers: The uint8 frames of each layer, by name.
        plate: The reference image, if there is one.
        caption: The window's caption.
        fps: The frame rate of its videos.
    """
    folder.mkdir(parents=True)
    for layer, video in layers.items():
        write_video(folder / _FILES[layer], video, fps)
    if plate is not None:
        write_still(folder / "ref_plate.png", plate)
    (folder / "caption.txt").write_text(caption + "\n", encoding="utf-8")
    (folder / "sample.json").write_text(
        f'{{"frame_range": [{frames.start}, {frames.stop}], "vacetune_bundle_version": {BUNDLE_VERSION}}}\n'
    )
