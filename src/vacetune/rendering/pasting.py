"""Makes the videos of looks that have a background, with no model."""

import math
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from vacetune.data.fit import View
from vacetune.data.media.stills import read_still
from vacetune.data.types import Size
from vacetune.distributed.stop import raise_if_stopped
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.keeping import Kept
from vacetune.rendering.video_sink import VideoSink
from vacetune.wan.settings import SamplingConfig

_FRAMES_BETWEEN_STOPS = 50
# The camera is judged by the corners outside the mask, on a few frames of this width.
_WIDTH, _SAMPLES, _LEAST_CORNERS = 256, 12, 8
_LEAST_CONTRAST = 1e-4  # of a corner; on a plain wall, the best ones are only the codec's noise
_MOVED = 0.01  # of the width


def paste_video(video: Video, sampling: SamplingConfig, destination: Destination, folder: RenderFolder) -> None:
    """Writes what the look keeps over its background, which is cropped to cover each camera's frame."""
    assert isinstance(video.look.background, Path)
    image, footage = read_still(video.look.background)[0], video.footage
    sizes = (output.clip.size for output in footage.outputs)
    images = [View.covering(Size(*image.shape[:2]), size, size).apply("target", image) for size in sizes]
    sink = VideoSink(video, video.appearance(sampling), destination, folder)
    try:
        for done in range(0, footage.whole.frames, _FRAMES_BETWEEN_STOPS):
            raise_if_stopped()
            sink.add_backgrounds(images, min(_FRAMES_BETWEEN_STOPS, footage.whole.frames - done))
    finally:
        sink.discard()
    for row in sink.rows:
        destination.measure(row)


def camera_moves(kept: Kept, camera: int) -> bool:
    """Returns whether most of what isn't kept shifts between two of a few frames, as it does when the camera moves."""
    frames, step = kept.whole.frames, math.ceil(kept.whole.frames / _SAMPLES)
    samples: list[tuple[np.ndarray, np.ndarray]] = []
    for index, (pixels, mask) in enumerate(kept.frames(camera)):
        if index % step == 0 or index == frames - 1:
            size = _WIDTH, max(1, round(_WIDTH * mask.shape[0] / mask.shape[1]))
            grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
            free = cv2.erode(cv2.resize((~mask).view(np.uint8), size), np.ones((21, 21), np.uint8))
            samples.append((grey, free))
    # A slow pan shows only against the first frame, and a quick one only between neighbours.
    pairs = [*pairwise(samples), *((samples[0], later) for later in samples[2:])]
    return any(
        _median_shift(one, other, free & other_free) > _MOVED * _WIDTH for (one, free), (other, other_free) in pairs
    )


def _median_shift(one: np.ndarray, other: np.ndarray, where: np.ndarray) -> float:
    """Returns how far the corners of one grey frame, at places `where`, have moved in the other. 0 if they are few."""
    corners = cv2.goodFeaturesToTrack(one, 200, 0.02, 6, mask=where & (cv2.cornerMinEigenVal(one, 7) > _LEAST_CONTRAST))
    if corners is None or len(corners) < _LEAST_CORNERS:
        return 0
    moved, is_found, _ = cv2.calcOpticalFlowPyrLK(one, other, corners, corners.copy())
    return float(np.median(np.where(is_found[:, 0], np.linalg.norm(moved - corners, axis=2)[:, 0], _WIDTH)))
