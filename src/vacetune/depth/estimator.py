"""A transformers depth model, which loads on first use."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.data.sources.reading_rules import ReadingRules
from vacetune.data.types import Size
from vacetune.errors import UserError
from vacetune.storage.files import digest, read_json
from vacetune.storage.hub import local_copy, model_files
from vacetune.storage.memo import Memo

# Of the other models, only Depth Anything says in its config that it is metric.
_METRIC_MODELS = ("zoedepth", "glpn", "depth_pro", "prompt_depth_anything")
_LONGEST_SIDE = 640  # a map is kept at this size, or at the model's own if that is larger


@dataclass(frozen=True)
class DepthEstimator:
    """A depth model that gives inverse depth, in which near is large, whatever the model itself predicts."""

    folder: Path
    is_metric: bool  # whether the model predicts distances, and not relative inverse depth
    device: str
    name: str = ""  # for messages
    version: int = ReadingRules.depth_version  # of how its maps are sized and steadied

    @classmethod
    def at(cls, place: Path, output: str, device: str, version: int = ReadingRules.depth_version) -> "DepthEstimator":
        """Returns the estimator of the model at `place`, without loading its weights.

        Args:
            place: The value of `data.depth_model`.
            output: The value of `data.depth_model_output`. With `auto`, the model's config says whether it is
                metric.
            device: The torch device on which the model will run.
            version: As in the class.
        """
        folder = local_copy(place, "data.depth_model", "model", in_all_forms=version == 1)
        for name in ("config.json", "preprocessor_config.json"):
            if not (folder / name).exists():
                raise UserError(f"data.depth_model={place} has no {name}, so it is no transformers depth model.")
        config = read_json(folder / "config.json")
        says_metric = config.get("depth_estimation_type") == "metric" or config.get("model_type") in _METRIC_MODELS
        is_metric = says_metric if output == "auto" else output == "metric"
        return cls(folder, is_metric, device, place.name if place.is_absolute() else place.as_posix(), version)

    def digest(self, memo: Memo) -> str:
        """Returns a digest of the model's files and of how its output is read."""
        files = model_files(self.folder, in_all_forms=self.version == 1)
        return digest([self.is_metric, [(path.name, memo.file_digest(path)) for path in files]])

    def inverse_depths(self, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each H x W x 3 uint8 frame with its float32 map of inverse depth.

        A map has its frame's size, scaled down if needed to 640 pixels on the longer side or to the model's own.
        """
        for frame in frames:
            yield frame, self._inverse_depth(frame)

    def release(self) -> None:
        """Frees the model's memory. The next use loads it again."""
        import torch

        vars(self).pop("_loaded", None)
        torch.cuda.empty_cache()

    def _inverse_depth(self, frame: np.ndarray) -> np.ndarray:
        import torch

        processor, model = self._loaded
        inputs = processor(images=np.array(frame), input_data_format="channels_last", return_tensors="pt")
        with torch.no_grad():
            outputs = model(**inputs.to(self.device))
        longest = max(_LONGEST_SIDE, *(outputs.predicted_depth.shape[-2:] if self.version > 1 else [0]))
        size = Size(*(max(1, round(side * min(1, longest / max(frame.shape)))) for side in frame.shape[:2]))
        finish = processor.post_process_depth_estimation
        # ZoeDepth pads its input, and needs that size to take the padding off again.
        padding = {"source_sizes": [frame.shape[:2]]} if "source_sizes" in inspect.signature(finish).parameters else {}
        found = (
            finish(outputs, target_sizes=[size], **padding)[0]["predicted_depth"].float().cpu().numpy().reshape(size)
        )
        if not np.isfinite(found).all():
            raise UserError(f"The depth model in {self.folder} gives values that are not finite. Check its weights.")
        return 1 / found.clip(min=1e-3) if self.is_metric else found

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """The image processor and the model, loaded on first use."""
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)
            model, report = transformers.AutoModelForDepthEstimation.from_pretrained(
                self.folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # each model's code has errors of its own
            cause = str(error).strip().partition("\n")[0][:200]
            raise UserError(f"{self.folder} can't be loaded as a transformers depth model: {cause}") from None
        # DPT's published files lack one residual unit, which is never run.
        if missing := sorted(key for key in report["missing_keys"] if "layers.0.residual_layer1" not in key):
            raise UserError(f"{self.folder} lacks weights of its depth model, such as {missing[0]}. Download it again.")
        return processor, model.to(self.device).eval()
