"""Verifies a video's cameras against their source, at the size at which they are generated."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from vacetune.data.types import Plates, Size
from vacetune.rendering.footage import Video
from vacetune.rendering.windows import resized
from vacetune.verification.verdicts import Verification
from vacetune.verification.verifier import Verifier


class VideoCheck:
    """A verifier for each camera of one video. It judges the frames as they are written, with kept pixels pasted in."""

    def __init__(self, video: Video, limits: Mapping[str, float]) -> None:
        self._video, self.verifiers = video, [Verifier(limits) for _ in video.footage.outputs]

    def add(self, camera: int, frames: Sequence[np.ndarray] | np.ndarray, plates: Plates) -> None:
        """Takes a camera's frames of one window, which are the last of that window's real frames."""
        region = self._video.footage.outputs[camera].region
        for place, frame in enumerate(frames, plates.real_frames - len(frames)):
            source = (plates.control if plates.target is None else plates.target)[place][region]
            mask = None if plates.fg_mask is None else plates.fg_mask[place][region] > 0
            if plates.vace_mask is not None:
                mask = plates.vace_mask[place][region] == 0
                frame = np.where(mask[..., None], source, frame) if self._video.kept else frame
            self.verifiers[camera].add(np.ascontiguousarray(source), np.ascontiguousarray(frame), mask)

    @property
    def has_failed(self) -> bool:
        return not all(verifier.so_far().passed for verifier in self.verifiers)


def check_stored(
    video: Video, cameras: Sequence[Iterator[np.ndarray]], limits: Mapping[str, float]
) -> list[Verification]:
    """Returns the verdict on each camera of a video that was written without one. `cameras` yield their frames."""
    footage, check, done = video.footage, VideoCheck(video, limits), 0
    windows = video.kept.given_to(footage.plates(), footage.spans, footage.size) if video.kept else footage.plates()
    for plates, span in zip(windows, footage.spans, strict=True):
        for camera, (output, frames) in enumerate(zip(footage.outputs, cameras, strict=True)):
            size = Size(*plates.control[0][output.region].shape[:2])
            check.add(camera, [resized(frame, size) for frame in islice(frames, span.stop - done)], plates)
        done = span.stop
    return [verifier.finish() for verifier in check.verifiers]
