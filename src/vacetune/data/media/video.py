"""Decoding videos: one full pass to learn what a file really holds, then exact reads of chosen frames."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange, VideoReformatter

from vacetune.data.types import MAX_FRAME_SIDE, Size
from vacetune.errors import UserError

VIDEO_SUFFIXES = frozenset({".mkv", ".mp4", ".mov", ".m4v", ".avi", ".webm", ".gif", ".mpg", ".mpeg", ".ts", ".nut"})
FRAMES_BETWEEN_SEEK_POINTS = 32
_LOSSLESS_ENCODER_NOTE = re.compile(rb"x264 - core[^\0]* qp=0\b|x265 \(build[^\0]* lossless\b")

# rgb: colours. gray: the first channel, and the stored numbers if the video is gray.
Kind = Literal["rgb", "gray"]
SeekPoints = Sequence[Sequence[int]]


@dataclass(frozen=True)
class VideoInfo:
    """What a full decode found a video to hold."""

    frames: int
    size: Size
    fps: float
    times: tuple[float, ...] | None  # only at a variable rate
    seek_points: SeekPoints  # (frame index, timestamp) of key frames to seek to
    encoding: str
    keeps_values: bool  # the codec and pixel format give back the numbers that were written
    deep: bool  # more than 8 bits
    cut_short: bool  # ends before its header says
    peak: int  # the largest value; not measured for `rgb`
    spread: int  # the largest difference between channels; not measured for `rgb`


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The file and its first video stream. FFmpeg's errors within the block become the user's."""
    # Only local files, and no frame past the limit, even while FFmpeg probes the stream.
    options = {"protocol_whitelist": "file", "max_pixels": str(MAX_FRAME_SIDE**2)}
    try:
        with av.open(str(path.absolute()), options=options, metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise UserError(f"{path} holds no video that can be decoded. Export it again.")
            stream = container.streams.video[0]
            if not 0 < max(stream.width, stream.height) <= MAX_FRAME_SIDE:
                raise UserError(
                    f"{path} is damaged, or its frames are past the limit of {MAX_FRAME_SIDE} pixels a side. "
                    "Export it again, smaller."
                )
            yield container, stream
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Add it, or correct its name.") from None
    except av.FFmpegError as error:
        raise UserError(f"{path} can't be decoded: {error.strerror}. Export or copy it again.") from None


def _is_gray(frame: av.VideoFrame) -> bool:
    return frame.format.name.startswith("gray")


def _is_full_range_yuv(frame: av.VideoFrame) -> bool:
    name = frame.format.name
    return name.startswith("yuvj") or (name.startswith("yuv") and frame.color_range == ColorRange.JPEG)


def _is_deep(frame: av.VideoFrame) -> bool:
    return frame.format.components[0].bits > 8


def _pixels(frame: av.VideoFrame, kind: Kind, reformatter: VideoReformatter) -> np.ndarray:
    """H x W for a gray frame that is wanted as values, and otherwise H x W x 3."""
    if kind != "rgb" and _is_gray(frame):
        pixels = frame.to_ndarray()
    else:
        pixels = reformatter.reformat(frame, format="rgb24", src_color_range=frame.color_range, threads=1).to_ndarray()
    turns = round(frame.rotation / 90) % 4
    return np.ascontiguousarray(np.rot90(pixels, turns)) if turns else pixels


def channel_spread(pixels: np.ndarray) -> int:
    """The largest difference between two channels of one pixel; 0 for gray."""
    if pixels.ndim == 2:
        return 0
    red, green, blue = cv2.split(pixels)
    return int(max(cv2.norm(one, other, cv2.NORM_INF) for one, other in ((red, green), (green, blue), (red, blue))))


def first_channel(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 else cv2.extractChannel(pixels, 0)


def inspect_video(path: Path, kind: Kind = "rgb", seek_spacing: int | None = None) -> VideoInfo:
    """Decode every frame, on one thread, because threaded decoding hides damage."""
    reformatter = VideoReformatter()
    stamps: list[int | None] = []
    key_frames: list[int] = []
    first, opening, peak, spread = None, b"", 0, 0
    with _opened(path) as (container, stream):
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        for packet in container.demux(stream):
            opening = opening or (stream.codec_context.extradata or b"") + bytes(packet)[:8192]
            for frame in packet.decode():
                assert isinstance(frame, av.VideoFrame)
                first = first or frame
                if frame.is_corrupt or packet.is_corrupt:
                    raise UserError(f"{path} is damaged near frame {len(stamps)}. Export or copy it again.")
                if (frame.width, frame.height) != (first.width, first.height):
                    raise UserError(f"{path} changes its size at frame {len(stamps)}. Export it at one size.")
                if frame.key_frame:
                    key_frames.append(len(stamps))
                stamps.append(frame.pts)
                if kind != "rgb":
                    pixels = _pixels(frame, kind, reformatter)
                    peak, spread = max(peak, int(first_channel(pixels).max())), max(spread, channel_spread(pixels))
        if first is None:
            raise UserError(f"{path} holds no frames. Export it again.")
        known = [stamp for stamp in stamps if stamp is not None]
        ordered = len(known) == len(stamps) and all(earlier < later for earlier, later in pairwise(known))
        seconds = (np.array(known) - known[0]) * float(stream.time_base or 0) if ordered else None
        fps, times = _rate(stream, seconds)
        codec = stream.codec_context.codec
        lossless = (codec.lossless and not codec.lossy) or bool(_LOSSLESS_ENCODER_NOTE.search(opening))
        exact_format = _is_gray(first) or (not _is_deep(first) and (first.format.is_rgb or _is_full_range_yuv(first)))
        end = (first.time or 0) + (times[-1] + 1 / fps if times else len(stamps) / fps)
        return VideoInfo(
            frames=len(stamps),
            size=Size(*_pixels(first, "rgb", reformatter).shape[:2]),
            fps=fps,
            times=times,
            seek_points=[(index, known[index]) for index in _thinned(key_frames, seek_spacing)] if ordered else [],
            encoding=f"{codec.canonical_name} {first.format.name}",
            keeps_values=lossless and exact_format,
            deep=_is_deep(first),
            cut_short=times is None and len(stamps) > 1 and _declared_seconds(stream) > end + 1.5 / fps,
            peak=peak,
            spread=spread,
        )


def _rate(stream: av.VideoStream, seconds: np.ndarray | None) -> tuple[float, tuple[float, ...] | None]:
    """The header's rate if the timestamps bear it out, and otherwise the measured rate and the timestamps."""
    stated = [float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate] or [25.0]
    if seconds is None:
        return stated[0], None
    for rate in stated:
        if np.abs(seconds * rate - np.arange(len(seconds))).max() < 0.25:
            return rate, None
    return float((len(seconds) - 1) / seconds[-1]), tuple(seconds.tolist())


def _declared_seconds(stream: av.VideoStream) -> float:
    if tag := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):
        return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
    return float((stream.duration or 0) * (stream.time_base or 0))


def _thinned(key_frames: list[int], spacing: int | None) -> list[int]:
    stretches = groupby(key_frames, lambda index: index // (spacing or FRAMES_BETWEEN_SEEK_POINTS))
    return [next(stretch) for _, stretch in stretches]


def _numbered_frames(path: Path, start: int, seek_points: SeekPoints) -> Iterator[tuple[int, av.VideoFrame]]:
    """Frames with their indices, from somewhere at or before `start`."""
    before = [seek_point for seek_point in seek_points if seek_point[0] <= start]
    if len(before) > 2:
        index, timestamp = before[-1]
        with _opened(path) as (container, stream):
            stream.thread_type = "AUTO"
            # One seek point further back, because a key frame in an open GOP is not a clean start.
            container.seek(before[-2][1], stream=stream)
            frames = container.decode(stream)
            found = next((frame for frame in frames if frame.pts is not None and frame.pts >= timestamp), None)
            if found is not None and found.pts == timestamp:
                yield index, found
                yield from enumerate(frames, index + 1)
                return
    with _opened(path) as (container, stream):
        stream.thread_type = "AUTO"
        yield from enumerate(container.decode(stream))


def read_frames(
    path: Path, indices: Sequence[int], kind: Kind = "rgb", seek_points: SeekPoints = ()
) -> Iterator[np.ndarray]:
    """Yield the frames at `indices`, which may repeat but never go back. One frame is held at a time."""
    reformatter = VideoReformatter()
    frames = _numbered_frames(path, indices[0], seek_points)
    for wanted, repeats in groupby(indices):
        frame = next((frame for index, frame in frames if index == wanted), None)
        if frame is None:
            raise UserError(f"{path} has no frame {wanted}. Was it changed after the run started? Start again.")
        pixels = _pixels(frame, kind, reformatter)
        pixels = pixels if kind == "rgb" else first_channel(pixels)
        for _ in repeats:
            yield pixels


def disagreements(videos: Mapping[Path, VideoInfo]) -> Iterator[str]:
    """How the videos of one clip differ from the first of them."""
    (lead_path, lead), *others = videos.items()
    for path, info in others:
        if info.frames != lead.frames:
            yield f"{path} has {info.frames} frames, but {lead_path.name} has {lead.frames}. Cut them to one length."
        if info.size != lead.size:
            yield f"{path} is {info.size}, but {lead_path.name} is {lead.size}. Export them at one size."
        # Matroska rounds timestamps to a millisecond, so a smaller drift over the whole clip means nothing.
        drift = abs(1 / info.fps - 1 / lead.fps) * (lead.frames - 1)
        if drift > 0.002 and abs(info.fps / lead.fps - 1) > 5e-4:
            yield f"{path} runs at {info.fps:.5g} fps, but {lead_path.name} at {lead.fps:.5g}. Export them at one rate."
