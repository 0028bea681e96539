"""Stock DiffSynth beside vacetune, on the same weights and shapes, each in a fresh process."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.models import Models
from vacetune import console
from vacetune.data.types import Shape, Size
from vacetune.distributed.devices import prepare_gpu
from vacetune.preflight.rehearsal import CAPTION_TOKENS
from vacetune.preflight.timing import matrix_rate, seconds_of
from vacetune.training.step import peak_memory_gb
from vacetune.wan.model.memory import tokens_of

JOB_STEPS, JOB_CLIPS, JOB_VARIANTS = 1000, 100, 4
Maker = Callable[[Models, Shape], contenders.Contender]


@dataclass(frozen=True)
class Measure:
    first_seconds: float
    seconds: float
    peak_gb: float
    note: str


def _measure(make: Maker, models: Models, shape: Shape, steps: int, limit_gb: float | None) -> Measure:
    if models.device.type == "cuda":
        prepare_gpu(models.device.index)
    if limit_gb and models.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1, limit_gb * 1e9 / torch.cuda.mem_get_info()[1]))
    contender = make(models, shape)
    first, *rest = (seconds_of(contender.step, models.device) for _ in range(steps + 1))
    return Measure(first, min(rest or [first]), peak_memory_gb(models.device), contender.note)


def measure(make: Maker, models: Models, shape: Shape, steps: int, limit_gb: float | None = None) -> Measure:
    """The best of `steps` steps, after one that warms up. On a shared host, noise only ever adds time."""
    # Not forked: importing DiffSynth starts CUDA, which a forked process then can't use.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, make, models, shape, steps, limit_gb).result()


def needed_flops(models: Models, shape: Shape) -> float:
    """A forward pass and its input gradients, with nothing recomputed and no padding in the text."""
    dit, vace, _ = models.denoiser_parts()
    tokens, text, width = tokens_of(shape), CAPTION_TOKENS, dit.dim
    linear = 2 * tokens * width * (6 * width + 2 * dit.blocks[0].ffn_dim) + 4 * text * width**2
    attention = 4 * tokens * (tokens + text) * width
    return (len(dit.blocks) + len(vace.vace_blocks)) * (2 * linear + 3 * attention)


def compare(models: Models, shape: Shape, steps: int) -> dict[str, tuple[float, float]]:
    """Print the table. Returns each of our settings' speed against the recipe and against cached stock."""
    makers: dict[str, Maker] = {
        "stock recipe": partial(contenders.stock, cached=False),
        "stock, cached": partial(contenders.stock, cached=True),
        "vacetune, default": contenders.ours,
        "vacetune, fastest": partial(contenders.ours, fastest=True),
    }
    rate, flops = max(matrix_rate(models.device, torch.bfloat16) for _ in range(4)), needed_flops(models, shape)
    console.say(f"{models.size}, {shape}: {flops / 1e12:.1f} TFLOP a step; matrix rate {rate / 1e12:.3g} TFLOP/s")
    found = {}
    for name, make in makers.items():
        found[name] = each = measure(make, models, shape, steps)
        console.say(f"  {name}: {each.seconds:.2f} s, first step {each.first_seconds:.1f} s  {each.note}")
    stock_fill, our_fill = (
        measure(make, models, shape, 1).seconds for make in (contenders.stock_fill, contenders.our_fill)
    )
    console.say(f"  cache fill for one clip: stock {stock_fill:.2f} s, vacetune {our_fill:.2f} s")

    fills = [0, JOB_CLIPS * stock_fill, *[JOB_CLIPS * JOB_VARIANTS * our_fill] * 2]
    ratios = {
        name: (found["stock recipe"].seconds / each.seconds, found["stock, cached"].seconds / each.seconds)
        for name, each in found.items()
    }
    rows = [
        (
            name, f"{each.seconds:.2f}", f"{each.peak_gb:.1f}", f"{tokens_of(shape) / each.seconds:.0f}",
            f"{flops / each.seconds / rate:.0%}", *(f"{ratio:.2f}x" for ratio in ratios[name]),
            f"{(fill + each.first_seconds + (JOB_STEPS - 1) * each.seconds) / 3600:.2f}",
        )
        for (name, each), fill in zip(found.items(), fills, strict=True)
    ]  # fmt: skip
    console.table(["", "s/step", "peak GB", "tokens/s", "of matrix rate", "vs recipe", "vs cached", "job, hours"], rows)
    console.say(
        f"Job: {JOB_STEPS} steps on {JOB_CLIPS} clips, with the fill ({JOB_VARIANTS} variants for us, 1 for stock)."
    )
    return ratios


def parse_shape(text: str) -> Shape:
    frames, height, width = map(int, text.split("x"))
    return Shape(frames, Size(height, width), references=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a 1.3B model folder; without it the weights are random")
    parser.add_argument("--shape", type=parse_shape, default="9x160x256", help="frames x height x width")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    compare(Models("1.3b", device, options.folder), options.shape, options.steps)
