"""Writing videos, losslessly or for viewing."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from vacetune.storage.files import atomic_write

# Otherwise Matroska writes a random id into each file.
_SAME_BYTES = {"fflags": "+bitexact"}


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """`.mkv` is lossless FFV1. `.mp4` is H.264 that browsers play. The same frames always give the same bytes."""
    lossless = path.suffix == ".mkv"
    with (
        atomic_write(path, durable=False) as scratch,
        av.open(str(scratch.absolute()), "w", options=_SAME_BYTES) as container,
    ):
        stream = container.add_stream("ffv1" if lossless else "libx264", rate=Fraction(fps).limit_denominator(1001))
        assert isinstance(stream, av.VideoStream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "gray" if pixels.ndim == 2 else "rgb24")
            if index == 0:
                _configure(stream, frame, lossless)
            if not lossless:
                frame = frame.reformat(
                    format=stream.pix_fmt, dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG
                )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _configure(stream: av.VideoStream, frame: av.VideoFrame, lossless: bool) -> None:
    stream.width, stream.height = frame.width, frame.height
    stream.codec_context.thread_count = 1
    if lossless:
        stream.pix_fmt = "gray" if frame.format.name == "gray" else "bgr0"
    else:
        stream.pix_fmt = "yuv444p" if frame.width % 2 or frame.height % 2 else "yuv420p"
        # The tag keeps players from assuming BT.709 for large frames.
        stream.codec_context.options = {"crf": "12", "preset": "fast", "colorspace": "smpte170m"}
