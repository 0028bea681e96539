"""The Python API: a trained model as an object that works on arrays and writes no file."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vacetune.config.loading import load_config
from vacetune.config.overrides import value_of
from vacetune.config.schema import RunConfig
from vacetune.data.dataset import PlateDataset
from vacetune.data.media.stills import colours_of, read_still
from vacetune.data.sources.arrays import Arrays
from vacetune.data.types import Shape, Size
from vacetune.data.whole_clips import WholeClip
from vacetune.distributed.devices import determinism, device_type
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.rendering.chain import Appearance, Renderer
from vacetune.rendering.footage import Footage
from vacetune.rendering.looks import DEFAULT_LOOK
from vacetune.rendering.windows import fitted, resized
from vacetune.storage.memo import Memo
from vacetune.wan.encoders.text import TextEncoder
from vacetune.wan.encoders.video import VideoEncoder
from vacetune.wan.model.memory import tokens_of
from vacetune.wan.weights.storage import WeightStorage
from vacetune.workflows.common.denoisers import Denoisers
from vacetune.workflows.common.inference import renderer_of, require_trained_preprocessing
from vacetune.workflows.common.pretrained import explain_out_of_memory, find_or_download
from vacetune.workflows.common.trained_run import TrainedExperts, open_experts

Picture = np.ndarray | Image.Image | str | os.PathLike[str]


def load(path: str | os.PathLike[str], *overrides: str, partner: str | os.PathLike[str] | None = None) -> "Model":
    """Returns a trained model that generates videos from arrays.

    Args:
        path: A run's folder, a checkpoint or an exported adapter file.
        overrides: Settings written as on the command line, such as "sampling.steps=20" or "model.path=DIR".
        partner: The same as `path`, for the other expert of a model that has two.
    """
    run, other = (Path(each).expanduser().absolute() if each else None for each in (path, partner))
    experts = open_experts(run or Path.cwd(), other, takes_files=True, averaged=value_of("ema.use", overrides))
    return Model(load_config(f"run={run}", *overrides, for_inference=True), experts)


class Model:
    """A base model with a trained adapter, as `load` returns it.

    Its weights are loaded by the first call of `generate`, and are kept for later calls.
    """

    def __init__(self, config: RunConfig, experts: TrainedExperts) -> None:
        require_trained_preprocessing(config, experts.primary.record)
        on_a_gpu = device_type(config.trainer.device) == "cuda"
        self.config, self._experts = config, experts
        self._ranks = Ranks(device_name=f"cuda:{torch.cuda.current_device()}" if on_a_gpu else "cpu")
        self._folder = find_or_download(config.model, self._ranks)
        experts.primary.warn_of_other_base_files(self._folder.digests(Memo(config.cache.dir, is_read_only=True)))
        self._storage = WeightStorage.of(config.model, config.memory, self._ranks.device)
        self._renderer: Renderer | None = None

    def generate(
        self,
        layers: Mapping[str, Any],
        prompt: str = "",
        reference: Picture | Sequence[Picture] | None = None,
        seed: int | None = None,
        first_frame: Picture | None = None,
        clip: str = "",
    ) -> np.ndarray:
        """Returns a video of the layers' length and size, as T x H x W x 3 uint8.

        Args:
            layers: uint8 arrays by name, T x H x W or T x H x W x 3. They are those that the trained control is made
                from (`depth`, `seg`, `normal` or `rgb`), or a finished `control` and perhaps its `mask`.
            prompt: The text that describes the video.
            reference: One or more images of how the scene should look. Each is a uint8 array, a PIL image or a path.
            seed: The seed of the noise. None takes `sampling.seed`.
            first_frame: An image from which the video starts.
            clip: The id of a clip. With it, the noise is the same that `vacetune render` uses for that clip.
        """
        config = self.config
        source = Arrays.of(layers, config.data.max_seg_id, self._experts.primary.record.data.greys_masked)
        control = source.control_for(config.control)
        dataset = PlateDataset(source, control, config.frames, config.size, config.letterbox, {}, 0)
        footage = Footage(dataset, WholeClip.of(source.clip(clip, control)), config.render)
        pictures: Any = reference if isinstance(reference, list | tuple) else [reference] * (reference is not None)
        size = footage.whole.first.size
        appearance = Appearance(
            prompt.strip(),
            (config.sampling.seed if seed is None else int(seed), DEFAULT_LOOK.name, clip),
            [config.letterbox.apply(*_pixels(picture), footage.size) for picture in pictures],
            None if first_frame is None else fitted(_pixels(first_frame)[0], size, footage.size),
        )
        video = np.empty((footage.whole.frames, *size, 3), np.uint8)
        with determinism(config.trainer.deterministic), explain_out_of_memory():
            self._renderer = self._renderer or self._loaded(footage.size, len(pictures))
            windows = self._renderer.windows(footage.plates(), appearance)
            for place, frame in enumerate(frame for window in windows for frame in window.frames):
                video[place] = resized(frame, size)
        return video

    def _loaded(self, size: Size, references: int) -> Renderer:
        """Returns a renderer whose memory is planned for windows of this size and number of reference images."""
        vae, text = VideoEncoder.of(self._folder, self._storage), TextEncoder.of(self._folder, self._storage)

        @lru_cache(256)
        def embedding_of(prompt: str) -> Tensor:
            try:
                return text.encode(prompt)["text"]
            finally:
                text.release()

        tokens = tokens_of(Shape(self.config.frames.count or 1, size, references))
        text_bytes = text.open_weights().count * self._storage.dtype.itemsize
        denoisers = Denoisers.fitted(self.config, self._experts, self._folder, vae, self._ranks, tokens, text_bytes)
        return renderer_of(denoisers, vae, embedding_of)


def _pixels(picture: Picture) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a picture's H x W x 3 colours, and its H x W opacity if it has any."""
    if isinstance(picture, str | os.PathLike):
        return read_still(Path(picture).expanduser())
    if not isinstance(picture, Image.Image):
        array = np.asarray(picture)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
            raise UserError(f"An image is {array.dtype} of shape {array.shape}. It must be uint8, H x W x 3.")
        picture = Image.fromarray(array)
    return colours_of(picture, Path("An image"))
