"""Opens a run's base model, and the cache of its encoders' outputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from vacetune.cache.encodings import EncodingCache
from vacetune.cache.store import TensorStore
from vacetune.config.schema import RunConfig
from vacetune.console import counted, say, warn
from vacetune.data.recipe import Recipe
from vacetune.distributed.devices import set_determinism
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.evaluation.scorer import Scorer
from vacetune.storage.memo import Memo
from vacetune.wan.encoders.text import TextEncoder
from vacetune.wan.encoders.video import VAE_NAMES, VideoEncoder
from vacetune.wan.settings import ModelConfig
from vacetune.wan.weights.files import WeightFiles
from vacetune.wan.weights.folder import ModelFolder
from vacetune.wan.weights.loading import denoiser_files
from vacetune.wan.weights.storage import WeightStorage
from vacetune.workflows.common.inputs import Inputs


@dataclass(frozen=True)
class Pretrained:
    """The base model of a run: its checked files, their digests, and its encoders behind the cache."""

    config: RunConfig
    ranks: Ranks
    folder: ModelFolder
    digests: dict[str, str]  # by part
    vae: VideoEncoder
    encodings: EncodingCache
    scorer: Scorer

    @classmethod
    def open(cls, inputs: Inputs, ranks: Ranks, output_dir: Path) -> "Pretrained":
        """Downloads what is missing and checks every weight file, but loads none. Every rank must call it.

        If the cache is disabled, encoded captions are kept under `output_dir`.
        """
        config = inputs.config
        set_determinism(config.trainer.deterministic)
        folder = find_or_download(config.model, ranks)
        require_known_weights("denoiser", denoiser_files(folder, config.model))
        for part in ("vae", "text_encoder"):
            require_known_weights(part, WeightFiles.of(folder, part))
        digests = ranks.run_on_first(lambda: folder.digests(Memo(config.cache.dir)))
        storage = WeightStorage.of(config.model, config.memory, ranks.device)
        vae = VideoEncoder.of(folder, storage, digests["vae"])
        text = TextEncoder.of(folder, storage, digests["text_encoder"])
        # Without the cache, captions are still encoded beforehand, into the job's own folder.
        store = TensorStore(config.cache.dir if config.cache.enabled else output_dir / ".text")
        encodings = EncodingCache(store, inputs.dataset, vae, text, config.cache.enabled)
        batching = config.validation.levels, config.trainer.micro_batch_size
        scorer = Scorer(config.model, inputs.dataset, encodings, vae, config.sampling, ranks, *batching)
        return cls(config, ranks, folder, digests, vae, encodings, scorer)

    @property
    def storage(self) -> WeightStorage:
        return self.vae.storage

    def fill_cache(self, recipes: Iterable[Recipe], captions: Iterable[str]) -> None:
        """Encodes those recipes and captions that the cache lacks, and prints the counts. Every rank must call it."""
        counts = self.encodings.fill(recipes, captions, self.ranks, self.config.trainer.workers)
        if self.config.cache.enabled:
            clips, texts = counted(counts.clips, "clip variant"), counted(counts.captions, "caption")
            say(
                f"Cache: {clips} ({counts.new_clips} new) and {texts} ({counts.new_captions} new) "
                f"in {self.config.cache.dir}"
            )


def require_known_weights(part: str, files: WeightFiles) -> None:
    """Raises a UserError if `files` are not that part of a Wan model, and warns of those in unscaled fp8."""
    files.architecture(
        *{"denoiser": ["wan_video_dit"], "vae": VAE_NAMES, "text_encoder": ["wan_video_text_encoder"]}[part]
    )
    for path in sorted(files.fp8_files):
        warn(
            f"{path} is quantised to fp8 without scales, so its weights are coarser than the published ones. "
            "The bf16, fp16 or fp32 file is exact."
        )


def find_or_download(model: ModelConfig, ranks: Ranks) -> ModelFolder:
    """Returns the model's folder, which one rank on each machine first downloads if needed. Every rank calls it."""
    if folder := ModelFolder.on_disk(model):
        return folder
    ranks.run_on_all(lambda: ranks.local_rank == 0 and ModelFolder.from_hub(model, download=True))
    return ModelFolder.from_hub(model, download=False)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turns an out-of-memory error within the block into a UserError that lists the settings to try."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            "The device ran out of memory. Try these, in order:\n"
            "  trainer.micro_batch_size=1 memory.recompute=full\n"
            "  memory.offload_activations=true memory.stream_blocks=true\n"
            "  trainer.sharding=fsdp, on several GPUs\n"
            "  memory.fp8=true, or a smaller frames.count or size; these change the result, so they need a new run"
        ) from None
