"""Writes videos, losslessly or for viewing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Encoding:
    """An FFmpeg encoder with its options."""

    encoder: str
    options: Mapping[str, str] = field(default_factory=dict)
    pixel_format: str | None = None  # None is 4:2:0, or 4:4:4 for a frame with an odd side


H264 = Encoding("libx264", {"crf": str(CRF), "preset": PRESET})
FFV1 = Encoding("ffv1", pixel_format="bgr0")
# Each packet is a whole PNG file.
PNG = Encoding("png", {"compression_level": "2", "pred": "up"}, "rgb24")


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Writes uint8 frames, H x W x 3 or H x W, as a video.

    `.mkv` is lossless FFV1, and `.mp4` is H.264 that browsers play. The same frames always give the same bytes.
    """
    with video_writer(path, fps) as add:
        for frame in frames:
            add(frame)


@contextmanager
def video_writer(
    path: Path,
    fps: float,
    times: Sequence[float] | None = None,
    durable: bool = False,
    encoding: Encoding | None = None,
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that writes the next frame. The file appears complete when the block ends, or not at all.

    Args:
        path: The file to write.
        fps: The frame rate.
        times: Each frame's time in seconds, if the frames are unevenly spaced.
        durable: Whether the file is flushed to the disk.
        encoding: The encoder. None chooses it by the file's extension, as in `write_video`.
    """
    encoding, places = encoding or (FFV1 if path.suffix == ".mkv" else H264), count()
    is_matroska = encoding == FFV1
    # MP4 would round the time of a late first frame to a millisecond.
    options = _SAME_BYTES | ({"movie_timescale": str(_TICK.denominator)} if times and not is_matroska else {})
    with (
        atomic_write(path, durable) as scratch,
        av.open(str(scratch.absolute()), "w", "matroska" if is_matroska else "mp4", options) as container,
    ):
        stream = container.add_stream(encoding.encoder, rate=Fraction(fps).limit_denominator(1001))
        assert isinstance(stream, av.VideoStream)
        if times:
            stream.codec_context.time_base = _TICK

        def add(pixels: np.ndarray) -> None:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "gray" if pixels.ndim == 2 else "rgb24")
            if (index := next(places)) == 0:
                _configure(stream, frame, encoding)
            if str(stream.pix_fmt).startswith("yuv"):
                frame = frame.reformat(
                    format=stream.pix_fmt, dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG
                )
            if times:
                frame.pts, frame.time_base = round(times[index] / _TICK), _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode())


def _configure(stream: av.VideoStream, frame: av.VideoFrame, encoding: Encoding) -> None:
    """Sets the stream's size, pixel format and encoder options from its first frame."""
    stream.width, stream.height = frame.width, frame.height
    stream.codec_context.thread_count = 1
    if encoding == FFV1 and frame.format.name == "gray":
        stream.pix_fmt = "gray"
    else:
        stream.pix_fmt = encoding.pixel_format or ("yuv444p" if frame.width % 2 or frame.height % 2 else "yuv420p")
    # The tag keeps players from assuming BT.709 for large frames.
    tag = {"colorspace": "smpte170m"} if stream.pix_fmt.startswith("yuv") else {}
    stream.codec_context.options = {**encoding.options, **tag}
