"""Estimates what a render will cost in time, memory and disk, without downloading the base model."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from vacetune.config.schema import RunConfig
from vacetune.console import say
from vacetune.data.types import Shape
from vacetune.distributed import launcher
from vacetune.distributed.devices import set_determinism
from vacetune.errors import UserError
from vacetune.preflight.disk import DiskNeed, download_need, shortfalls
from vacetune.preflight.rehearsal import CAPTION_TOKENS
from vacetune.preflight.render_timing import DeviceTimes, HostCost, time_device, time_host
from vacetune.preflight.report import Report
from vacetune.preflight.timing import forward_flops, matrix_rate, shape_within
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.spool import MAX_SPOOL_BYTES, spool_bytes
from vacetune.runs import environment
from vacetune.threads import cores
from vacetune.wan.encoders.video import VideoEncoder
from vacetune.wan.model.denoiser import Denoiser
from vacetune.wan.model.memory import GB, tokens_of
from vacetune.wan.weights.files import Weights
from vacetune.wan.weights.storage import WeightStorage
from vacetune.workflows.common.denoisers import Denoisers
from vacetune.workflows.common.inference import renderer_of
from vacetune.workflows.common.trained_run import TrainedExperts
from vacetune.workflows.preflight import random_weights, reporting
from vacetune.workflows.render.plan import RenderOrder, RenderPlan

_LONGEST_PASS_SECONDS = {"cuda": 15, "cpu": 2}


def preflight_render(
    config: RunConfig, experts: TrainedExperts | None, order: RenderOrder, output_dir: Path, start_up: float = 0
) -> Report:
    """Plans a render, times it on random weights, and returns the report. Every rank must call it.

    A UserError that would stop the render is listed among the report's failures, and is not raised. `start_up` is the
    seconds that this command took to get here, which the render will take too.
    """
    with reporting(config) as report:
        plan = RenderPlan.of(config, experts, order)
        report.environment["hardware"] = environment.hardware(plan.ranks)
        foretell(plan, report, output_dir, start_up)
    return report


def foretell(plan: RenderPlan, report: Report, output_dir: Path, start_up: float = 0) -> None:
    """Times one window on random weights of the model's shapes, and adds the job's estimated cost to `report`.

    Test videos go to a temporary folder in `output_dir`. `start_up` is as for `preflight_render`. Every rank must call
    it.
    """
    config, ranks, device = plan.config, plan.ranks, plan.ranks.device
    if not (videos := [video for video in plan.videos if not video.look.background]):
        return _foretell_pasting(plan, report, output_dir, start_up)
    report.windows = sum(len(video.footage.spans) for video in videos)
    set_determinism(config.trainer.deterministic)
    weights, downloads = random_weights(config, device)
    vae = VideoEncoder(lambda: weights["vae"], WeightStorage.of(config.model, config.memory, device), "")
    largest = max((video.footage.shape_in(video.look) for video in videos), key=tokens_of)
    denoisers = Denoisers.fitted(config, plan.experts, weights["denoiser"], vae, ranks, tokens_of(largest))
    report.peak_memory_gb = _required_memory(plan, denoisers, vae, weights, largest) / GB

    denoiser = denoisers.footprint.denoiser
    flops = _LONGEST_PASS_SECONDS[device.type] * matrix_rate(device, vae.storage.compute_dtype)
    timed = ranks.run_on_first(lambda: shape_within(flops, denoiser, largest))
    report.timed_on, report.scaled = str(timed), timed != largest
    say(f"Timing a window of {timed}")
    text = torch.zeros(CAPTION_TOKENS, denoiser.text_embedding[0].in_features)
    renderer = renderer_of(denoisers, vae, lambda prompt: text)
    times = max(ranks.run_in_groups(lambda: time_device(renderer, timed)), key=lambda each: each.one_pass)
    if device.type == "cuda" and not report.scaled:
        measured = max(ranks.gather(torch.cuda.max_memory_allocated(device))) / GB
        report.peak_memory_gb = max(measured, _text_encoder_bytes(weights, vae) / GB)

    host = _host_cost(plan, videos[0], output_dir)
    report.seconds = {"a pass": times.one_pass, "encoding": times.encoding, "decoding": times.decoding}
    report.seconds |= {"reading a window": host.reading, "writing a window": host.writing}
    seconds = _seconds_of_videos(plan, denoiser, timed, times, host)
    downloaded = download_need({part: weights[part] for part in downloads})
    return _add_up(plan, report, start_up + times.start, seconds, [downloaded, *_disk_needs(plan, host)])


def _foretell_pasting(plan: RenderPlan, report: Report, output_dir: Path, start_up: float) -> None:
    """Adds the cost of a job whose looks all have backgrounds, and which has no windows, to `report`."""
    host = _host_cost(plan, plan.videos[0], output_dir)
    report.windows, report.peak_memory_gb = 0, psutil.Process().memory_info().rss / GB
    report.seconds = {"writing a window": host.writing}
    scales = (len(x.footage.spans) * _source_pixels(x.footage) / _source_pixels(plan.footage[0]) for x in plan.videos)
    _add_up(plan, report, start_up, [host.writing * scale for scale in scales], _disk_needs(plan, host))


def _host_cost(plan: RenderPlan, video: Video, output_dir: Path) -> HostCost:
    def measured() -> HostCost:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_dir) as scratch:
            return time_host(video, plan.config.sampling, plan.destination.within(Path(scratch)), Path(scratch))

    return plan.ranks.run_on_first(measured)


def _add_up(plan: RenderPlan, report: Report, start: float, seconds: list[float], needs: list[DiskNeed]) -> None:
    """Adds the hours and the disk to `report`, from the seconds of the job's start and of each video."""
    busiest = max(sum(seconds) / min(plan.ranks.replicas, len(seconds)), *seconds)
    report.hours_by_phase = {"start": start / 3600, "rendering": busiest / 3600}
    report.hours = sum(report.hours_by_phase.values())
    report.gpu_hours = report.hours * plan.ranks.world_size
    report.disk_gb_by_use = {need.what: need.size / GB for need in needs}
    report.disk_gb = sum(report.disk_gb_by_use.values())
    report.failures += plan.ranks.run_on_first(lambda: list(shortfalls([need for need in needs if need.size])))


def _text_encoder_bytes(weights: Mapping[str, Weights], vae: VideoEncoder) -> float:
    return weights["text_encoder"].count * vae.storage.dtype.itemsize


def _required_memory(
    plan: RenderPlan, denoisers: Denoisers, vae: VideoEncoder, weights: Mapping[str, Weights], largest: Shape
) -> float:
    """Returns an estimate of the device's peak bytes, and raises a UserError if that many are not free.

    It is checked beforehand because a host that runs out of memory kills the process.
    """
    footprint, device = denoisers.footprint, plan.ranks.device
    passing = max(footprint.inference_bytes, vae.peak_bytes("decode", largest.frames, largest.size))
    peak = max(len(plan.config.model.experts) * footprint.sampling_bytes + passing, _text_encoder_bytes(weights, vae))
    on_the_host = psutil.virtual_memory().available / launcher.ranks_on_host()
    free = min(plan.ranks.gather(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else on_the_host))
    if peak > free:
        raise UserError(
            f"Rendering needs about {peak / GB:.3g} GB, and {free / GB:.3g} GB are free. Use a smaller model."
        )
    return peak


def _seconds_of_videos(
    plan: RenderPlan, denoiser: Denoiser, timed: Shape, times: DeviceTimes, host: HostCost
) -> list[float]:
    """Returns the estimated seconds for each video, scaled from the shape that was timed.

    A clip is read, and its control encoded, once for all its looks, so those costs are divided among them.
    """
    found, looks = [], len(plan.looks)
    for footage, look in ((video.footage, video.look) for video in plan.videos):
        shape = footage.shape_in(look)
        passes = plan.config.sampling.passes * forward_flops(denoiser, shape) / forward_flops(denoiser, timed)
        pixels = shape.frames * math.prod(shape.size) / (timed.frames * math.prod(timed.size))
        encodings = 1 / looks + bool(plan.config.render.overlap or look.keep)
        on_the_device = passes * times.one_pass + pixels * (encodings * times.encoding + times.decoding)
        on_the_device *= not look.background
        scale = _source_pixels(footage) / _source_pixels(plan.footage[0])
        reading, writing = scale * host.reading / looks, scale * host.writing
        # Beside a GPU the three threads overlap. On a CPU they take turns on the same cores.
        in_turns = on_the_device + (reading + writing) / min(2, cores())
        window = max(on_the_device, reading, writing) if plan.ranks.device.type == "cuda" else in_turns
        found.append(len(footage.spans) * window)
    return found


def _source_pixels(footage: Footage) -> int:
    """Returns the number of pixels in the footage's first window, at the size at which it is read and written."""
    return len(footage.spans[0]) * math.prod(footage.whole.first.size)


def _disk_needs(plan: RenderPlan, host: HostCost) -> list[DiskNeed]:
    """Returns the disk space for the source's copied files, the videos, and the scratch copies of clips."""
    windows = sum(len(each.spans) * _source_pixels(each) for each in plan.footage) / _source_pixels(plan.footage[0])
    spool = min(MAX_SPOOL_BYTES, max(map(spool_bytes, plan.footage))) * plan.ranks.world_size * (len(plan.looks) > 1)
    return [
        DiskNeed("copies of the source", "out", plan.folder.path, plan.destination.copied_bytes()),
        DiskNeed("videos", "out", plan.folder.path, len(plan.looks) * windows * host.size),
        DiskNeed("scratch", "out", plan.folder.path, spool, present=spool),  # a full disk only turns the spool off
    ]
