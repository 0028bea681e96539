"""Weights of the real names and shapes with random values, for measuring speed and memory without a download."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vacetune.randomness import seed_for
from vacetune.wan.stock import MODEL_CONFIGS
from vacetune.wan.weights.files import Weights, empty_module

# DiffSynth's registry hash of each published part; the denoisers by their width.
_DENOISER_HASHES = {1536: "a61453409b67cd3246cf0c3bebad47ba", 5120: "7a513e1f257a861512b1afd387a8ecd9"}
_ENCODER_HASHES = {"vae": "ccc42284ea13e1ad04693284c7a09be6", "text_encoder": "9c8818c2cbea55eca56c7b447df170da"}


class RandomWeights(Weights):
    """Random bf16 weights of the given shapes, scaled so that activations stay finite.

    Each is made on `device` when it is asked for, with the same values each time.
    """

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        device: torch.device,
        own_architectures: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.shapes = {name: list(shape) for name, shape in shapes.items()}
        self.device, self.origin, self.own_architectures = device, "The random model", list(own_architectures)

    @classmethod
    def published(cls, part: str, width: int, device: torch.device) -> "RandomWeights":
        """Returns random weights in the shapes of a published `part`: denoiser, vae or text_encoder.

        `width` picks the denoiser's size, 1536 or 5120. The other parts ignore it.
        """
        wanted = _DENOISER_HASHES[width] if part == "denoiser" else _ENCODER_HASHES[part]
        shapes: dict[str, Sequence[int]] = {}
        for entry in MODEL_CONFIGS:
            if entry["model_hash"] == wanted:
                module = empty_module(entry["model_class"], entry.get("extra_kwargs", {}))
                stored = module.model if part == "vae" else module
                shapes |= {name: weight.shape for name, weight in stored.named_parameters()}
        return cls(shapes, device)

    def __getitem__(self, name: str) -> torch.Tensor:
        weight = torch.empty(self.shapes[name], dtype=torch.bfloat16, device=self.device)
        if weight.ndim == 1 or name.endswith("gamma"):
            return weight.fill_(not name.endswith("bias"))
        bound = weight[0].numel() ** -0.5
        return weight.uniform_(-bound, bound, generator=torch.Generator(self.device).manual_seed(seed_for(name)))
