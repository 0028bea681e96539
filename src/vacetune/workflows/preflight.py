"""`vacetune preflight`, which estimates whether a config will train, and its time, memory and disk.

It measures on random weights, so the base model is not downloaded.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from vacetune.config.schema import RunConfig
from vacetune.console import say
from vacetune.data.plan import Plan
from vacetune.data.recipe import Recipe
from vacetune.data.types import Shape
from vacetune.distributed import launcher
from vacetune.distributed.devices import set_determinism
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.preflight import rehearsal
from vacetune.preflight.alternatives import Alternative, other_compile_setting, other_kernels
from vacetune.preflight.disk import disk_needs, shortfalls
from vacetune.preflight.duration import step_seconds, validation_seconds
from vacetune.preflight.report import Report, Speedup
from vacetune.preflight.timing import forward_flops, matrix_rate, shape_within
from vacetune.preflight.traffic import exchanged_bytes
from vacetune.runs import environment
from vacetune.training.model_setup import Layout, choose_layout, load_state
from vacetune.wan.encoders.video import VideoEncoder
from vacetune.wan.model.kernel_check import kernel_error, tolerance
from vacetune.wan.model.memory import GB, tokens_of
from vacetune.wan.weights.files import WeightFiles
from vacetune.wan.weights.folder import ModelFolder, parts_to_download
from vacetune.wan.weights.loading import denoiser_files
from vacetune.wan.weights.random_weights import RandomWeights
from vacetune.workflows.common.hardware import join_ranks, require_one_job
from vacetune.workflows.common.inputs import Inputs, open_inputs
from vacetune.workflows.common.memory_plan import announce_layout, peak_bytes
from vacetune.workflows.common.pretrained import explain_out_of_memory, require_known_weights
from vacetune.workflows.common.trained_run import weights_at

# A training pass costs up to 4.5 forward passes, at about two thirds of the matrix rate.
_FORWARD_PASSES_IN_A_STEP = 7
_LONGEST_STEP_SECONDS = {"cuda": 100, "cpu": 15}


def preflight(config: RunConfig, run_dir: Path) -> Report:
    """Runs the checks and timings for a training run in `run_dir`, and returns their report.

    A UserError that would stop the run is listed among the report's failures, and is not raised. Every rank must call
    it.
    """
    with reporting(config) as report:
        _Preflight.open(config, run_dir, report).run()
    return report


@contextmanager
def reporting(config: RunConfig) -> Iterator[Report]:
    """Yields a report to fill in. A UserError within the block, or running out of memory, becomes a failure in it."""
    report = Report(config=config.as_tree())
    report.environment = {
        "code": environment.code(),
        "packages": environment.packages(),
        "driver": environment.driver(),
    }
    try:
        with explain_out_of_memory():
            yield report
    except UserError as error:
        report.failures.append(str(error))
        if launcher.rank():
            # The first rank writes the report, but it may not have met this failure.
            launcher.report_once(f"Fault: {error}")


@dataclass(frozen=True)
class _Preflight:
    """The measurements for one config, each of which adds to `report`."""

    inputs: Inputs
    run_dir: Path
    ranks: Ranks
    weights: dict[str, RandomWeights]  # by part
    downloads: list[str]  # the parts that are not on the disk
    layout: Layout
    report: Report

    @classmethod
    def open(cls, config: RunConfig, run_dir: Path, report: Report) -> "_Preflight":
        """Runs the checks with which `train` starts, scans the data and chooses the memory layout."""
        ranks = join_ranks(config)
        report.environment["hardware"] = environment.hardware(ranks)
        require_one_job(config, ranks, run_dir)
        weights, downloads = random_weights(config, ranks.device)
        if config.adapter.init:
            weights_at(config.adapter.init).require_fit(weights["denoiser"].shapes)
        inputs = open_inputs(config, ranks)
        inputs.announce(validates=config.validation.every > 0)
        set_determinism(config.trainer.deterministic)
        layout = choose_layout(inputs.config, weights["denoiser"], inputs.plan.buckets, ranks)
        return cls(inputs, run_dir, ranks, weights, downloads, layout, report)

    @property
    def config(self) -> RunConfig:
        return self.inputs.config

    @property
    def plan(self) -> Plan:
        return self.inputs.plan

    def run(self) -> None:
        """Takes every measurement, and fills in `report`."""
        config, layout, report, on_a_gpu = self.config, self.layout, self.report, self.ranks.device.type == "cuda"
        vae = VideoEncoder(lambda: self.weights["vae"], layout.footprint.storage, "")
        layout.set_budgets_of(vae, encodes_at_each_step=not config.cache.enabled)
        announce_layout(config, layout, vae, self.plan.buckets, self.ranks)
        report.layout = {
            "memory": layout.memory_choice,
            "attention": layout.attention_choice,
            "sharded": layout.sharded,
        }
        report.peak_memory_gb = peak_bytes(config, layout, vae, self.plan.buckets) / GB
        passes = -(-self._own_samples // self._micro_batch)
        report.exchanged_bytes_by_use = exchanged_bytes(layout, self.ranks.world_size, passes)
        report.exchanged_bytes = sum(report.exchanged_bytes_by_use.values())
        recipes = self.inputs.recipes_after(0) if config.cache.enabled else []
        self._check_disk(recipes)

        largest = max(self.plan.buckets, key=tokens_of)
        timed = self.ranks.run_on_first(lambda: self._shape_to_time(largest))
        report.timed_on, report.scaled = str(timed), timed != largest
        self._require_memory(by_estimate=report.scaled or not on_a_gpu)
        alternatives = self._check_and_time_kernels() if on_a_gpu else []
        self._rehearse(vae, timed, largest)
        self._add_up(largest, len(recipes))
        one_sample = report.seconds["training pass"] / self._micro_batch
        for each in alternatives:
            # The saving is extrapolated from one block's timing, so it is capped at nine tenths of a pass.
            left = None if each.seconds_saved is None else max(one_sample - each.seconds_saved, one_sample / 10)
            report.alternatives.append(
                Speedup(overrides=each.overrides, speed=left and one_sample / left, failure=each.failure)
            )

    @property
    def _own_samples(self) -> int:
        """The most samples of a batch that one replica of the model computes."""
        return -(-self.plan.batch_size // self.ranks.replicas)

    @property
    def _micro_batch(self) -> int:
        return min(self.config.trainer.micro_batch_size, self._own_samples)

    def _check_disk(self, recipes: list[Recipe]) -> None:
        """Adds the disk space that the run needs to the report, with a failure for each shortfall."""
        downloads = {part: self.weights[part] for part in self.downloads}
        needs = disk_needs(self.config, self.run_dir, downloads, recipes, self.layout.footprint)
        self.report.disk_gb_by_use = {need.what: need.size / GB for need in needs}
        self.report.disk_gb = sum(self.report.disk_gb_by_use.values())
        self.report.failures += self.ranks.run_on_first(lambda: list(shortfalls([need for need in needs if need.size])))

    def _shape_to_time(self, largest: Shape) -> Shape:
        """Returns `largest`, or a smaller shape if a step on it would take longer than `_LONGEST_STEP_SECONDS`."""
        device, footprint = self.ranks.device, self.layout.footprint
        flops = _LONGEST_STEP_SECONDS[device.type] * matrix_rate(device, footprint.storage.compute_dtype)
        return shape_within(flops / _FORWARD_PASSES_IN_A_STEP / self._micro_batch, footprint.denoiser, largest)

    def _require_memory(self, by_estimate: bool) -> None:
        """Raises a UserError if the text encoder, the offloaded tensors or a step won't fit in free memory.

        A step's estimate is checked only if `by_estimate`. A step on a GPU can simply be tried, but a host that runs
        out of memory kills the process.
        """
        footprint, device = self.layout.footprint, self.ranks.device
        on_the_host = min(self.ranks.gather(psutil.virtual_memory().available / launcher.ranks_on_host()))
        on_the_device = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else on_the_host
        self.report.pinned_host_gb = footprint.pinned_bytes / GB
        text_encoder = self.weights["text_encoder"].count * footprint.storage.dtype.itemsize
        needs = [
            (
                "The text encoder",
                text_encoder,
                min(self.ranks.gather(on_the_device)),
                "Fill the cache on a larger GPU, with `vacetune cache`.",
            ),
            ("What is offloaded to the host", footprint.pinned_bytes, on_the_host, "Use a host with more memory."),
            (
                "A step",
                self.layout.step_bytes * by_estimate,
                min(self.ranks.gather(on_the_device)),
                "Use a smaller model, size or frames.count.",
            ),
        ]
        if lines := [
            f"{what} needs about {size / GB:.3g} GB, and {free / GB:.3g} GB are free. {advice}"
            for what, size, free, advice in needs
            if size > free
        ]:
            raise UserError("\n".join(lines))

    def _check_and_time_kernels(self) -> list[Alternative]:
        """Checks the chosen attention kernels' accuracy, and returns timings for other kernels and for compiling."""
        job, kernels = self.layout.attention_job, self.layout.kernels
        say("Checking the attention kernels, and timing the others and compile")
        for kernel, with_gradients in ((kernels.training, True), (kernels.inference, False)):
            error = max(self.ranks.gather(kernel_error(job, kernel, with_gradients)))
            name = f"{kernel} with{'out' * (not with_gradients)} gradients"
            self.report.kernel_errors[name] = error if math.isfinite(error) else None
            if error > tolerance(job):
                self.report.failures.append(
                    f"Attention by {name} is off by {error:.1%} on this GPU. Set another trainer.attention."
                )
        alternatives = list(other_kernels(self.layout))
        if not job.has_text_bias:
            alternatives.append(
                other_compile_setting(self.layout, self.weights["denoiser"], self.config.trainer.compile)
            )
            if self.config.trainer.compile and (
                failure := next(filter(None, self.ranks.gather(alternatives[-1].failure)), None)
            ):
                raise UserError(f"trainer.compile=true can't run: {failure}")
        torch.cuda.empty_cache()
        return alternatives

    def _rehearse(self, vae: VideoEncoder, timed: Shape, largest: Shape) -> None:
        """Times each piece of work at the shape `timed`, and reports the times scaled up to `largest`."""
        config, report, device, denoiser = self.config, self.report, self.ranks.device, self.layout.footprint.denoiser
        more_flops = forward_flops(denoiser, largest) / forward_flops(denoiser, timed)
        more_pixels = largest.frames * math.prod(largest.size) / (timed.frames * math.prod(timed.size))
        masked = any(self.inputs.dataset.training_recipe(clip, 0).has_mask for clip in self.plan.buckets[largest])
        say(f"Timing a clip's encoding, a few steps and a validation pass on {timed}")
        report.seconds["encoding a clip"] = more_pixels * rehearsal.time_encoding(vae, timed, masked)
        vae.release()

        state = load_state(config, self.weights["denoiser"], self.layout, self.ranks)
        batch = rehearsal.random_batch(denoiser, timed, 0, self._micro_batch)
        steps = rehearsal.time_steps(state, batch)
        report.seconds["training pass"] = more_flops * steps.seconds
        if config.trainer.deterministic:
            report.step_repeats = steps.repeat_exactly
            if not steps.repeat_exactly:
                report.failures.append(
                    "The same step gave other gradients, so a resume would not be exact. "
                    "Set another trainer.attention, or trainer.deterministic=false."
                )
        report.seconds["validation pass"] = more_flops * rehearsal.time_validation_pass(state.denoiser, batch, device)
        if config.validation.every and config.validation.samples:
            report.seconds["decoding a sample"] = more_pixels * rehearsal.time_decoding(vae, batch, timed)
            vae.release()
        if device.type == "cuda" and not report.scaled:
            report.peak_memory_gb = max(self.ranks.gather(torch.cuda.max_memory_allocated(device))) / GB

    def _add_up(self, largest: Shape, cached_clips: int) -> None:
        """Adds the measured times up into the report's seconds for a step and hours for each phase."""
        config, report, denoiser, ranks = self.config, self.report, self.layout.footprint.denoiser, self.ranks
        # Buckets are drawn in proportion to their clips.
        flops = [forward_flops(denoiser, shape) for shape, clips in self.plan.buckets.items() for _ in clips]
        mean_cost = sum(flops) / len(flops) / forward_flops(denoiser, largest) / self._micro_batch
        report.step_seconds = step_seconds(config, report.seconds, self._own_samples, mean_cost)
        phases = {
            "cache": -(-cached_clips // ranks.world_size) * report.seconds["encoding a clip"],
            "training": config.trainer.steps * report.step_seconds,
            "validation": validation_seconds(
                config, report.seconds, self.inputs.validation_cases, ranks.replicas, mean_cost
            ),
        }
        report.hours_by_phase = {name: each / 3600 for name, each in phases.items()}
        report.hours = sum(report.hours_by_phase.values())


def random_weights(config: RunConfig, device: torch.device) -> tuple[dict[str, RandomWeights], list[str]]:
    """Returns random weights for each part of the model, and the names of the parts that are not on the disk.

    A part has the shapes of its files, or those of the published model if it has no files yet.
    """
    model = config.model
    folder = ModelFolder.on_disk(model)
    if folder is None:
        with suppress(UserError):
            folder = ModelFolder.from_hub(model, download=False)
    downloads = [] if folder else [part for part in parts_to_download(model) if part != "tokenizer"]
    folder = folder or ModelFolder(model, None)
    weights = {part: RandomWeights.published(part, model.width, device) for part in downloads}
    for part in ("denoiser", "vae", "text_encoder"):
        if part not in downloads:
            files = denoiser_files(folder, model) if part == "denoiser" else WeightFiles.of(folder, part)
            require_known_weights(part, files)
            weights[part] = RandomWeights(files.shapes, device, files.own_architectures)
    return weights, downloads
