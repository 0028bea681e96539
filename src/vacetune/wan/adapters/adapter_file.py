"""Reading, checking and writing adapter files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from vacetune.errors import UserError
from vacetune.storage.files import atomic_write
from vacetune.storage.migrations import ADAPTER_VERSION, migrate_adapter_metadata
from vacetune.storage.tensors import save_tensors
from vacetune.wan.adapters.key_mapping import published_name
from vacetune.wan.settings import AdapterConfig, Lora
from vacetune.wan.weights.checkpoint_keys import published_key
from vacetune.wan.weights.files import reading

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class AdapterWeights:
    """The weights that a finetune learned: LoRA pairs, or full weights of the VACE branch.

    A LoRA's `alpha / rank` is folded into its up matrix, so that the product of a pair is the update itself.
    """

    tensors: dict[str, Tensor]  # under their published names
    origin: str = "The adapter"
    preprocessing: dict[str, Any] = field(default_factory=dict)  # known only for a file that vacetune wrote

    @classmethod
    def from_training(cls, trainable: Mapping[str, Tensor], adapter: AdapterConfig) -> "AdapterWeights":
        """Returns the adapter of a denoiser's trainable parameters, with published names and the scale folded in."""
        scale = adapter.alpha / adapter.rank if isinstance(adapter, Lora) else 1
        tensors = {name.replace(".default.", "."): tensor for name, tensor in trainable.items()}
        return cls({name: tensor * scale if name.endswith(UP) else tensor for name, tensor in tensors.items()})

    @classmethod
    def read(cls, path: Path, ours: bool = False) -> "AdapterWeights":
        """Reads a safetensors file whose keys are spelled as DiffSynth, ComfyUI, diffusers, kohya or vacetune does.

        With `ours`, the file may hold the entire denoiser. Only its VACE branch is then read, because the rest is the
        base model's.
        """
        with reading(path), safe_open(path, "pt") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            if ours and "patch_embedding.weight" in keys:
                keys = [key for key in keys if key.startswith("vace_")]
            tensors = {published_name(key): file.get_tensor(key).float() for key in keys}
        if ours and not any(name.endswith(UP) for name in tensors):
            tensors = {published_key("denoiser", name): tensor for name, tensor in tensors.items()}
        about = migrate_adapter_metadata(json.loads(metadata["vacetune"]), path) if "vacetune" in metadata else {}
        if not tensors or len(tensors) != len(keys):
            raise UserError(f"{path} holds no tensors, or the same one under two names. Export it again.")
        adapter_weights = cls(tensors, str(path), about.get("preprocessing", {}))
        for layer in adapter_weights.layers:
            down, up = tensors.get(layer + DOWN), tensors.get(layer + UP)
            if down is None or up is None or down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1]:
                raise UserError(f"{path} has no matching lora_A and lora_B for {layer}. Export it again.")
            alpha = float(tensors.pop(f"{layer}.alpha", peft_alpha(path, metadata) or len(down)))
            tensors[layer + UP] = up * (alpha / len(down))
        return adapter_weights

    def write(self, path: Path, description: Mapping[str, Any]) -> None:
        """Writes a safetensors file atomically, with `description` as JSON in its metadata."""
        # One metadata key, because safetensors writes several in a random order, and reruns must match.
        metadata = {"vacetune": json.dumps({"format_version": ADAPTER_VERSION, **description}, sort_keys=True)}
        with atomic_write(path) as scratch:
            save_tensors(
                scratch, {f"diffusion_model.{name}": tensor for name, tensor in self.tensors.items()}, metadata
            )

    @property
    def layers(self) -> list[str]:
        """The sorted names of the layers that have a LoRA pair."""
        return sorted({name[: -len(UP)] for name in self.tensors if name.endswith((DOWN, UP))})

    @property
    def rank(self) -> int:
        """The largest rank of any LoRA pair, or 0 if there is none."""
        return max((len(self.tensors[layer + DOWN]) for layer in self.layers), default=0)

    def require_fit(self, shapes: Mapping[str, list[int]]) -> None:
        """Raises a `UserError` unless each tensor matches a weight of the VACE branch in `shapes`, by name and shape.

        A tensor that matched nothing would otherwise be dropped in silence, as if it had learned nothing.
        """
        found = {name: list(tensor.shape) for name, tensor in self.tensors.items() if not name.endswith((DOWN, UP))}
        found |= {
            f"{layer}.weight": [len(self.tensors[layer + UP]), self.tensors[layer + DOWN].shape[1]]
            for layer in self.layers
        }
        if strays := [name for name in found if name not in shapes or not name.startswith("vace_")]:
            raise UserError(
                f"{self.origin} has {len(strays)} tensors that match nothing in this model's VACE branch, "
                f"such as {strays[0]}. Use an adapter that was trained on the VACE branch of the same model."
            )
        if misfits := [name for name, shape in found.items() if shape != shapes[name]]:
            name = misfits[0]
            raise UserError(
                f"{self.origin} has {name} as {found[name]}, but the model's is {shapes[name]}. Check `model`."
            )

    def merged(self, name: str, base: Tensor, strength: float = 1.0) -> Tensor:
        """Returns `base`, the weight of that published name, with `strength` times the learned change applied.

        The result is fp32 if the adapter changes this weight.
        """
        if name in self.tensors:
            return base.float().lerp(self.tensors[name].to(base.device), strength)
        layer = name.removesuffix(".weight")
        if layer + UP in self.tensors:
            return base.float() + strength * (self.tensors[layer + UP] @ self.tensors[layer + DOWN]).to(base.device)
        return base


def peft_alpha(path: Path, metadata: Mapping[str, str]) -> float | None:
    """Returns the LoRA alpha that diffusers keeps in a file's metadata, or None.

    It raises a `UserError` for per-layer alphas and for rsLoRA.
    """
    config = {
        key.rpartition(".")[2]: value for key, value in json.loads(metadata.get("lora_adapter_metadata", "{}")).items()
    }
    if config.get("alpha_pattern") or config.get("use_rslora"):
        raise UserError(
            f"{path} scales its layers by alpha_pattern or rsLoRA, which can't be read. Fold the scale into it."
        )
    return config.get("lora_alpha")
