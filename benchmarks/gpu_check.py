"""All that needs a GPU, with no downloads, no video decoder and no W&B. `--rehearse` walks through it on the CPU."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.models import Models, our_state, random_batch
from benchmarks.step import compare, measure, parse_shape
from vacetune.console import say
from vacetune.data.types import Shape
from vacetune.tensors import tensors_digest
from vacetune.training import checkpoint
from vacetune.training.state import State
from vacetune.training.step import train_step
from vacetune.wan.memory import HEADROOM

TARGET_RATIOS = 2.5, 1.5
MEMORY_CASES = [("1.3b", 16, {}), ("14b", 80, {}), ("14b", 24, {"stream_blocks": True, "offload_activations": True})]


def parity(device: torch.device) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/wan/test_parity.py"]
    return subprocess.run(command, env=os.environ | {"VACETUNE_TEST_DEVICE": str(device)}).returncode == 0


def exact_resume(models: Models, shape: Shape) -> bool:
    def train_to(last: int, state: State) -> list[dict[str, float]]:
        return [train_step(state, [random_batch(state.denoiser, shape, step)]) for step in range(state.step, last)]

    with tempfile.TemporaryDirectory() as folder:
        state, _ = our_state(models, shape, recompute="selective")
        train_to(2, state)
        checkpoint.save(state, Path(folder, "saved"), Path(folder), {})
        unbroken = train_to(4, state), tensors_digest(state.trainable)
        state, _ = our_state(models, shape, recompute="selective")
        checkpoint.restore(state, Path(folder, "saved"), 2)
        return (train_to(4, state), tensors_digest(state.trainable)) == unbroken


def speed(models: Models, shape: Shape) -> bool:
    ratios = compare(models, shape, steps=1)["vacetune, fastest"]
    # The targets are for a GPU. A rehearsal only has to get through.
    return models.device.type == "cpu" or all(
        ratio >= target for ratio, target in zip(ratios, TARGET_RATIOS, strict=True)
    )


def fits(models: Models, shape: Shape, card_gb: int, options: dict[str, bool]) -> bool:
    """The allocator is held to the card's size, so a case that doesn't fit fails as it would on that card."""
    found = measure(partial(contenders.ours, budget_gb=HEADROOM * card_gb, **options), models, shape, 0, card_gb)
    say(f"  {found.seconds:.1f} s for the first step; peak {found.peak_gb:.1f} GB; {found.note}")
    return found.peak_gb <= card_gb


def checks(rehearse: bool) -> dict[str, Callable[[], bool]]:
    device = torch.device("cpu" if rehearse else "cuda:0")
    shape, small = map(parse_shape, ("5x64x96", "5x64x96") if rehearse else ("81x480x832", "17x256x448"))

    def models(size: str) -> Models:
        return Models("mini" if rehearse else size, device)

    return {
        "parity": partial(parity, device),
        "speed": partial(speed, models("1.3b"), shape),
        **{
            f"{size}-in-{card}gb": partial(fits, models(size), shape, card, options)
            for size, card, options in MEMORY_CASES
        },
        # Last, because it leaves this process holding memory on the device.
        "resume": partial(exact_resume, models("1.3b"), small),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(checks(True))}")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(2, "No CUDA device is visible. To try the script itself on the CPU, add --rehearse.\n")
    every, failed = checks(options.rehearse), []
    for name in options.names or every:
        say(f"\n{name}", "bold")
        started = time.perf_counter()
        try:
            passed = every[name]()
        except Exception:  # GPU time is scarce, so one failure doesn't hide the rest
            traceback.print_exc()
            passed = False
        say(f"{name}: {'passed' if passed else 'FAILED'} in {time.perf_counter() - started:.0f} s")
        failed += [name] * (not passed)
    say(f"\nFailed: {', '.join(failed)}" if failed else "\nAll checks passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
