"""Loading a trained model's denoisers for passes without gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from vacetune.config.schema import RunConfig
from vacetune.console import say, warn
from vacetune.distributed.ranks import Ranks
from vacetune.training.model_setup import attention_job
from vacetune.wan.adapters.stacked_loras import StackedWeights
from vacetune.wan.encoders.video import VideoEncoder
from vacetune.wan.model.attention import Kernels
from vacetune.wan.model.denoiser import Denoiser
from vacetune.wan.model.kernel_choice import choose_kernels
from vacetune.wan.model.memory import GB, Footprint, gpu_budget
from vacetune.wan.settings import ModelConfig
from vacetune.wan.weights.files import Weights
from vacetune.wan.weights.folder import ModelFolder
from vacetune.wan.weights.loading import denoiser_files, empty_denoiser, load_for_inference
from vacetune.wan.weights.storage import WeightStorage
from vacetune.workflows.common.trained_run import TrainedExperts

# The VAE's smallest tiles take about this much.
_LEAST_VAE_BUDGET = 3 * GB


@dataclass(frozen=True)
class Denoisers:
    """The experts of a model with their adapters, laid out to fit the device. None is loaded before it is used."""

    config: RunConfig
    experts: TrainedExperts | None
    base: ModelFolder | Weights  # the base model's files, or weights that stand in for each expert's
    storage: WeightStorage
    kernels: Kernels
    sequence_group: Ranks
    footprint: Footprint  # of one expert

    @classmethod
    def fitted(
        cls,
        config: RunConfig,
        experts: TrainedExperts | None,
        base: ModelFolder | Weights,
        vae: VideoEncoder,
        ranks: Ranks,
        tokens: int,
        other_bytes: float = 0,
    ) -> "Denoisers":
        """Collective. Streams the blocks if all experts don't fit the GPU, and leaves the VAE the room beside them.

        `tokens` are those of the largest video. `other_bytes` is what else may run between two passes.
        """
        storage, files = vae.storage, _weights_of(base, config.model)
        for expert in config.model.experts:
            StackedWeights(files, config.sampling.loras, expert)  # refused now, and not after the encoding
        for lora in config.sampling.loras if len(config.model.experts) > 1 else ():
            if not lora.is_paired:
                warn(f"{lora.path} is added to both experts. For a pair, write {{expert}} in place of high or low.")
        empty, count, budget = empty_denoiser(files), len(config.model.experts), gpu_budget(ranks.device)
        footprint = Footprint(empty, storage, config.memory, tokens, sequence_parallel=ranks.sequence_group.world_size)
        passing = max(footprint.inference_bytes, other_bytes, _LEAST_VAE_BUDGET)
        if not storage.stream_blocks and count * footprint.sampling_bytes + passing > budget:
            say("The model doesn't fit the GPU, so its blocks are kept on the host. The result is the same.")
            footprint = replace(footprint, storage=replace(storage, stream_blocks=True))
        vae.decode_budget = budget - count * footprint.sampling_bytes
        job = attention_job(empty, storage, config.trainer, tokens, ranks)
        kernels = choose_kernels(job, config.trainer.attention, ranks, trains=False)
        return cls(config, experts, base, footprint.storage, kernels, ranks.sequence_group, footprint)

    def load(self, expert: ModelConfig, with_adapter: bool = True, with_loras: bool = True) -> Denoiser:
        """An expert that no run trained is the base model's."""
        sampling, weights = (
            self.config.sampling,
            self.experts.weights_for(expert) if self.experts and with_adapter else None,
        )
        files = StackedWeights(_weights_of(self.base, expert), sampling.loras * with_loras, expert)
        denoiser = load_for_inference(files, self.storage, weights, sampling.strength)
        denoiser.folds_text = self.config.trainer.folds_text(self.storage.device.type)
        denoiser.use_kernels(self.kernels)
        for block in denoiser.all_blocks:
            block.compiled = self.config.trainer.compile
        denoiser.sequence_group = group = self.sequence_group
        denoiser.register_forward_pre_hook(lambda *_: group.agree_to_go_on())
        return denoiser

    def kept(self, with_adapter: bool = True) -> Callable[[ModelConfig], Denoiser]:
        """As `load`, but each expert is loaded once, and stays for as long as the returned function does."""
        return cache(partial(self.load, with_adapter=with_adapter))


def _weights_of(base: ModelFolder | Weights, expert: ModelConfig) -> Weights:
    return base if isinstance(base, Weights) else denoiser_files(base, expert)
