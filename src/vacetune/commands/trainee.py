"""Loading the denoiser that is trained, laid out for this rank and its memory."""

from collections.abc import Callable
from dataclasses import replace

import torch

from vacetune import launcher
from vacetune.commands.base_model import BaseModel
from vacetune.config import Run
from vacetune.console import counted, say, warn
from vacetune.data.plan import Plan
from vacetune.errors import UserError
from vacetune.files import digest
from vacetune.ranks import Ranks
from vacetune.training import environment
from vacetune.training.record import MemoryChoice
from vacetune.training.state import State, sharder, tune
from vacetune.wan.adapter_file import Learned
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.loading import denoiser_files, empty_denoiser, load_for_inference, load_for_training
from vacetune.wan.memory import GB, Footprint, Recomputation, device_budget, tokens_of
from vacetune.wan.settings import Full, Model

LARGE_WIDTH = 5120


def load_state(
    base: BaseModel, plan: Plan, start: Learned | None, earlier: MemoryChoice | None
) -> tuple[State, MemoryChoice]:
    run, ranks = base.run, base.ranks
    if ranks.device.type == "cpu" and run.trainer.attention in ("cudnn", "efficient"):
        raise UserError(f"trainer.attention={run.trainer.attention} needs a GPU. Use trainer.attention=auto.")
    if ranks.device.type == "cuda" and run.trainer.attention in ("cudnn", "flash") and run.model.dtype == "float32":
        raise UserError(f"trainer.attention={run.trainer.attention} needs a bf16 model. Use trainer.attention=auto.")
    if ranks.device.type == "cuda":
        # So that the logged peak is this run's, and not the encoders' or an earlier job's.
        torch.cuda.reset_peak_memory_stats(ranks.device)
    budget = min(ranks.gather(device_budget(ranks.device, ranks.count)))
    files, sharded = denoiser_files(base.folder, run.model), _is_sharded(run, ranks)
    shard = sharder(ranks, base.storage, isinstance(run.adapter, Full)) if sharded else lambda unit: None
    denoiser = load_for_training(empty_denoiser(files), files, base.storage, run.adapter, run.seed, start, shard)
    shard(denoiser)
    # Loading a large model from a slow disk may take one rank longer than a step's collectives would wait.
    ranks.gather(None)
    state = State(denoiser, run.optim, ranks)

    micro_batch = min(run.trainer.micro_batch_size, -(-plan.batch_size // ranks.count))
    trained = sum(weight.numel() for weight in state.trainable.values())
    layout = f"{counted(ranks.count, 'rank')}{' with FSDP' * sharded} on {environment.hardware(ranks)['device']}"
    say(f"Model: {run.model.name}, training {counted(trained, 'weight')}; batch {plan.batch_size}; {layout}")

    made_for = digest([run.memory.identity(), micro_batch, sharded, ranks.count, environment.hardware(ranks)["device"]])
    footprint = Footprint(denoiser, run.memory, micro_batch * max(map(tokens_of, plan.buckets)))
    budget = run.memory.budget_gb * GB if run.memory.budget_gb else budget
    repeated = earlier and earlier.made_for == made_for and Recomputation(earlier.full, earlier.selective)
    choice = ranks.first(lambda: repeated or footprint.choose(budget))
    tune(denoiser, run.trainer, choice, run.memory.offload_activations, ranks.device)
    estimate = footprint.bytes(choice)
    say(f"Memory: {choice.describe(len(denoiser.all_blocks))}; about {estimate / GB:.2f} GB of {budget / GB:.1f} GB")
    if estimate > budget:
        warn("That may not fit. If it doesn't, add memory.offload_activations=true memory.stream_blocks=true.")
    return state, MemoryChoice(made_for=made_for, **choice._asdict(), estimate_gb=round(estimate / GB, 3))


def denoiser_provider(base: BaseModel, state: State) -> Callable[[Model], Denoiser]:
    """The model under training. The other expert of a pair is loaded just for sampling, and stays on the host."""

    def denoiser_of(expert: Model) -> Denoiser:
        if expert == base.run.model:
            return state.denoiser
        return load_for_inference(denoiser_files(base.folder, expert), replace(base.storage, stream_blocks=True), None)

    return denoiser_of


def _is_sharded(run: Run, ranks: Ranks) -> bool:
    if ranks.count == 1 or run.trainer.sharding != "auto":
        return ranks.count > 1 and run.trainer.sharding == "fsdp"
    wanted = launcher.asks_for_fsdp() or isinstance(run.adapter, Full) or run.model.width >= LARGE_WIDTH
    return wanted and not (run.memory.fp8 or run.memory.stream_blocks)
