"""Joining the ranks, and saying what the hardware means for a model before anything is downloaded."""

from vacetune.config.schema import Run
from vacetune.console import say, warn
from vacetune.distributed.devices import device_name, has_bf16
from vacetune.distributed.ranks import Ranks, join


def join_ranks(config: Run) -> Ranks:
    ranks, model = join(config.trainer.timeout_minutes, config.trainer.device), config.model
    on_cpu = ranks.device.type == "cpu"
    if on_cpu and model.repo and config.trainer.device == "auto":
        warn(
            f"No GPU was found, so {model.name} runs on the CPU, where one full-size step takes hours. "
            "If that is meant, trainer.device=cpu says so."
        )
    if model.dtype == "bfloat16" and not has_bf16(ranks.device):
        if on_cpu:
            say("This CPU has no bf16 instructions, so it computes in fp32 on the bf16 weights.")
        else:
            warn(
                f"The {device_name(ranks.device)} has no bf16 instructions, so it computes in fp32 on the bf16 "
                "weights. That is several times slower and doubles the activations. Try `vacetune preflight` first."
            )
    return ranks
