"""Writing videos, losslessly or for viewing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from vacetune.storage.files import atomic_write

# Otherwise Matroska writes a random id into each file.
_SAME_BYTES = {"fflags": "+bitexact"}
CRF, PRESET = 12, "fast"
_TICK = Fraction(1, 90_000)


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """`.mkv` is lossless FFV1. `.mp4` is H.264 that browsers play. The same frames always give the same bytes."""
    with video_writer(path, fps) as add:
        for frame in frames:
            add(frame)


@contextmanager
def video_writer(
    path: Path, fps: float, times: Sequence[float] | None = None, durable: bool = False, key_interval: int | None = None
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that takes the next frame. The file appears whole when the block ends, or not at all.

    `times` are the frames' seconds, where they are unevenly spaced. A small `key_interval` makes seeking quick.
    """
    lossless, places = path.suffix == ".mkv", count()
    # MP4 would round the time of a late first frame to a millisecond.
    options = _SAME_BYTES | ({"movie_timescale": str(_TICK.denominator)} if times and not lossless else {})
    with (
        atomic_write(path, durable) as scratch,
        av.open(str(scratch.absolute()), "w", "matroska" if lossless else "mp4", options) as container,
    ):
        stream = container.add_stream("ffv1" if lossless else "libx264", rate=Fraction(fps).limit_denominator(1001))
        assert isinstance(stream, av.VideoStream)
        if times:
            stream.codec_context.time_base = _TICK

        def add(pixels: np.ndarray) -> None:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "gray" if pixels.ndim == 2 else "rgb24")
            if (index := next(places)) == 0:
                _configure(stream, frame, lossless)
                if key_interval and not lossless:
                    stream.codec_context.options |= {"g": str(key_interval), "bf": "0"}
            if not lossless:
                frame = frame.reformat(
                    format=stream.pix_fmt, dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG
                )
            if times:
                frame.pts, frame.time_base = round(times[index] / _TICK), _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode())


def _configure(stream: av.VideoStream, frame: av.VideoFrame, lossless: bool) -> None:
    stream.width, stream.height = frame.width, frame.height
    stream.codec_context.thread_count = 1
    if lossless:
        stream.pix_fmt = "gray" if frame.format.name == "gray" else "bgr0"
    else:
        stream.pix_fmt = "yuv444p" if frame.width % 2 or frame.height % 2 else "yuv420p"
        # The tag keeps players from assuming BT.709 for large frames.
        stream.codec_context.options = {"crf": str(CRF), "preset": PRESET, "colorspace": "smpte170m"}
