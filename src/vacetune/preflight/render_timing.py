"""Timing one window of a render: the device's work on random pixels, and the host's on the job's own footage."""

import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vacetune.data.tasks import with_given_frames
from vacetune.data.types import Plates, Shape
from vacetune.preflight.timing import seconds_of
from vacetune.rendering.chain import Renderer
from vacetune.rendering.destination import Destination
from vacetune.rendering.drift import ColourAnchor
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.frame_steps import DecodedWindow, anchoring
from vacetune.rendering.video_sink import VideoSink
from vacetune.verification.verdicts import limits_with
from vacetune.wan.batch import Latents
from vacetune.wan.sampling import Condition, generate
from vacetune.wan.settings import SamplingConfig

# Work that takes less than this is timed again, because a first call is slower.
_QUICK_SECONDS = 2


@dataclass(frozen=True)
class DeviceTimes:
    """The seconds of each piece of the device's work on one window."""

    start: float  # loading the denoisers, and whatever else only the first pass does
    one_pass: float
    encoding: float  # of a control, or of the pixels that are kept
    decoding: float


class HostCost(NamedTuple):
    """What one window costs the host."""

    reading: float  # seconds to read the footage and make the plates
    writing: float  # seconds to finish the frames and write them
    size: float  # bytes that are written


def time_device(renderer: Renderer, shape: Shape) -> DeviceTimes:
    """Times the device's work on one window of random pixels. Every rank of a sequence group must call it."""
    vae, device = renderer.vae, renderer.vae.storage.device
    video = np.random.default_rng(0).integers(256, size=(shape.frames, *shape.size, 3), dtype=np.uint8)
    plates = with_given_frames(Plates(None, video, (), None, None, "", shape.frames), video[:1])
    parts = vae.encode(plates) | vae.encode_references([video[0]] * shape.references)
    condition = Condition(Latents(**parts), renderer.prompts(""))
    sampling, ends = renderer.sampling.replace(steps=4, guidance=1, computed_share=1), [time.perf_counter()]

    def note_end(_: str) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        ends.append(time.perf_counter())

    (latents,) = generate(renderer.model, renderer.denoiser_of, [condition], sampling, device, note_end)
    if ends[-1] - ends[1] < _QUICK_SECONDS / 4:
        generate(renderer.model, renderer.denoiser_of, [condition], sampling.replace(steps=12), device, note_end)
    passes = [later - earlier for earlier, later in pairwise(ends)]
    one_pass = statistics.median_low(passes)
    encoding = seconds_of(lambda: vae.encode_control(plates), device)
    if (decoding := seconds_of(lambda: vae.decode(latents), device)) < _QUICK_SECONDS:
        decoding = seconds_of(lambda: vae.decode(latents), device)
    return DeviceTimes(max(0, sum(passes) - len(passes) * one_pass), one_pass, encoding, decoding)


def time_host(video: Video, sampling: SamplingConfig, destination: Destination, scratch: Path) -> HostCost:
    """Returns the host's mean cost for one window, measured on the video's first windows.

    It reads them, and writes the source's own frames as if the model had made them.

    `destination` must lie in `scratch`.
    """
    whole, spans = video.footage.whole, video.footage.spans
    spans = [span for span in spans if span.stop <= max(spans[0].stop, 64)]
    footage = replace(video.footage, whole=whole.cut(range(spans[-1].stop)))
    folder, started = RenderFolder(scratch), time.perf_counter()
    windows = list(footage.plates())
    read = time.perf_counter()
    appearance = footage.appearance(video.look, sampling)
    limits = (
        None if footage.settings.verify == "skip" or video.look.background else limits_with(footage.settings.limits)
    )
    kept = video.kept and replace(video.kept, whole=video.kept.whole.cut(range(spans[-1].stop)))
    sink = VideoSink(Video(footage, video.look, kept), appearance, destination, folder, limits)
    for number, plates in enumerate(windows):
        frames = (plates.control if plates.target is None else plates.target)[: plates.real_frames]
        overlap = footage.settings.overlap_within(footage.window_length) * bool(number)
        anchor = anchoring(ColourAnchor(frames[0], frames[0]), frames, np.s_[:, :])
        sink.add(DecodedWindow(frames, plates, list(frames[:overlap]), [anchor] * footage.settings.anchor), 0)
    totals = read - started, time.perf_counter() - read, sum(row.bytes for row in folder.rows())
    return HostCost(*(each / len(spans) for each in totals))
