"""Opening a run's base model, and the cache of what its encoders make."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from vacetune.cache.encodings import Encodings
from vacetune.cache.store import Store
from vacetune.config.schema import Run
from vacetune.console import counted, say, warn
from vacetune.data.dataset import PlateDataset
from vacetune.data.recipe import Recipe
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.evaluation.scorer import Scorer
from vacetune.storage.memo import Memo
from vacetune.training.state import set_determinism
from vacetune.wan.encoders import VAE_NAMES, TextEncoder, VideoEncoder
from vacetune.wan.folder import ModelFolder
from vacetune.wan.loading import denoiser_files
from vacetune.wan.storage import Storage
from vacetune.wan.weights import WeightFiles


@dataclass(frozen=True)
class BaseModel:
    run: Run
    ranks: Ranks
    folder: ModelFolder
    digests: dict[str, str]
    vae: VideoEncoder
    encodings: Encodings

    @classmethod
    def open(cls, run: Run, ranks: Ranks, dataset: PlateDataset, job_folder: Path) -> "BaseModel":
        """Checks every weight file, and loads none."""
        set_determinism(run.trainer.deterministic)
        folder = model_folder(run, ranks)
        require_known_weights("denoiser", denoiser_files(folder, run.model))
        for part in ("vae", "text_encoder"):
            require_known_weights(part, WeightFiles.of(folder, part))
        digests = ranks.first(lambda: folder.digests(Memo(run.cache.dir)))
        storage = Storage.of(run.model, run.memory, ranks.device)
        vae = VideoEncoder.of(folder, storage, digests["vae"])
        text = TextEncoder.of(folder, storage, digests["text_encoder"])
        # Without the cache, captions are still encoded beforehand, into the job's own folder.
        store = Store(run.cache.dir if run.cache.enabled else job_folder / ".text")
        return cls(run, ranks, folder, digests, vae, Encodings(store, dataset, vae, text, run.cache.enabled))

    @property
    def storage(self) -> Storage:
        return self.vae.storage

    @property
    def scorer(self) -> Scorer:
        run = self.run
        return Scorer(
            run.model,
            self.encodings,
            self.vae,
            run.sampling,
            self.ranks,
            run.validation.levels,
            run.trainer.micro_batch_size,
        )

    def fill(self, recipes: Iterable[Recipe], captions: Iterable[str]) -> None:
        filled = self.encodings.fill(recipes, captions, self.ranks, self.run.trainer.workers)
        if self.run.cache.enabled:
            clips, texts = counted(filled.clips, "clip variant"), counted(filled.captions, "caption")
            say(
                f"Cache: {clips} ({filled.new_clips} new) and {texts} ({filled.new_captions} new) "
                f"in {self.run.cache.dir}"
            )


def require_known_weights(part: str, files: WeightFiles) -> None:
    files.architecture(
        *{"denoiser": ["wan_video_dit"], "vae": VAE_NAMES, "text_encoder": ["wan_video_text_encoder"]}[part]
    )
    for path in sorted(files.fp8_files):
        warn(
            f"{path} is quantised to fp8 without scales, so its weights are coarser than the published ones. "
            "The bf16, fp16 or fp32 file is exact."
        )


def model_folder(run: Run, ranks: Ranks) -> ModelFolder:
    if folder := ModelFolder.on_disk(run.model):
        return folder
    ranks.each(lambda: ranks.local_index == 0 and ModelFolder.from_hub(run.model, download=True))
    return ModelFolder.from_hub(run.model, download=False)


@contextmanager
def advice_on_memory() -> Iterator[None]:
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
