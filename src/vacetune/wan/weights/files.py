"""Weight files: recognising them through DiffSynth's registry, and reading them one tensor at a time."""

import math
import pickle
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import md5
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vacetune.errors import UserError
from vacetune.storage.files import read_json
from vacetune.wan.stock import MODEL_CONFIGS, convert_keys_dict_to_single_str, skip_model_initialization
from vacetune.wan.weights.checkpoint_keys import published_key
from vacetune.wan.weights.folder import ARCHITECTURES, ModelFolder

# A model folder can describe its sizes, but it can't name code to run.
_CLASSES = {
    "wan_video_dit": "diffsynth.models.wan_video_dit.WanModel",
    "wan_video_vace": "diffsynth.models.wan_video_vace.VaceWanModel",
    "wan_video_text_encoder": "diffsynth.models.wan_video_text_encoder.WanTextEncoder",
    "patch_codec": "vacetune.wan.encoders.patch_codec.PatchCodec",
}
_SCALE_OF_A_QUANTISED_WEIGHT = re.compile("scale_weight|weight_scale|scaled_fp8|comfy_quant|absmax|quant_state")
_INTEGERS = re.compile(r"[IU]\d+|torch\.u?int\d+")


def layout_hash(shapes: Mapping[str, Sequence[int]]) -> str:
    """Returns the digest of tensor names and shapes by which DiffSynth recognises a checkpoint."""
    return md5(convert_keys_dict_to_single_str(shapes).encode(), usedforsecurity=False).hexdigest()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read that weight file into a message that names it."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Check the path.") from None
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError, EOFError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise UserError(f"{path} is damaged, or holds more than tensors ({cause}). Download it again.") from None


class Weights(Mapping[str, Tensor]):
    """The tensors of one part of a model, under their published names. Each is read or made only when asked for."""

    shapes: dict[str, list[int]]
    origin: str  # names their source in messages
    own_architectures: list[dict[str, Any]]  # registry entries from a model folder

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def count(self) -> int:
        """The number of values in all the tensors."""
        return sum(map(math.prod, self.shapes.values()))

    def architecture(self, *names: str) -> tuple[str, dict[str, Any]]:
        """Returns the class path and arguments of the model that these tensors make up.

        `names` are the acceptable model names in DiffSynth's registry. If none matches, it raises a `UserError`.
        """
        known = [
            *MODEL_CONFIGS,
            *({**entry, "model_class": _CLASSES.get(entry["model_name"])} for entry in self.own_architectures),
        ]
        found = layout_hash(self.shapes)
        for entry in known:
            if entry["model_hash"] == found and entry["model_name"] in names and entry["model_class"]:
                return entry["model_class"], entry.get("extra_kwargs", {})
        in_vace = [name.startswith("vace_") for name in self.shapes]
        if "wan_video_vace" in names and not any(in_vace):
            raise UserError(
                f"{self.origin} has no VACE branch. Use a Wan-VACE model, or add a VACE module with model.vace_path."
            )
        if "wan_video_vace" in names and all(in_vace):
            raise UserError(
                f"{self.origin} is a VACE module alone. Give it as model.vace_path, "
                "and its base model as model.denoiser_path."
            )
        raise UserError(
            f"{self.origin} is not a {names[0]} that DiffSynth knows: its tensors have other names or shapes. "
            "Check that the files are this part of a Wan-VACE model, and of one size."
        )

    def empty_module(self, *names: str) -> Any:
        """Returns the model that `architecture` finds, with no memory behind its parameters."""
        return empty_module(*self.architecture(*names))


class WeightFiles(Weights):
    """The weights of one part of a model, read from safetensors or torch files. Quantised files are refused.

    Args:
        paths: The files. Where two hold the same tensor, the later one's is taken.
        folder: Where to look for `architectures.json`. The default is the first file's folder.
        part: One of denoiser, vae and text_encoder.
    """

    def __init__(self, paths: Sequence[Path], folder: Path | None = None, part: str = "denoiser") -> None:
        self.paths, self.origin, self.shapes = list(paths), str(paths[0]), {}
        self.fp8_files: set[Path] = set()
        self._locations: dict[str, tuple[Path, str] | Tensor] = {}
        described = (folder or paths[0].parent) / ARCHITECTURES
        self.own_architectures = read_json(described) if described.exists() else []
        for path in paths:
            with reading(path):
                self._list(path, part)

    @classmethod
    def of(cls, folder: ModelFolder, part: str) -> "WeightFiles":
        return cls(folder.files(part), folder.root, part)

    def _list(self, path: Path, part: str) -> None:
        """Records the published name, shape and location of each tensor in one file."""
        found: dict[str, tuple[list[int], str, tuple[Path, str] | Tensor]]
        if path.suffix.lower() in (".safetensors", ".sft"):
            with safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in list(file.keys())}
                found = {key: (each.get_shape(), each.get_dtype(), (path, key)) for key, each in slices.items()}
        else:
            # Mapped, because the text encoder's 11 GB don't fit twice in a small host.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            tensors = tensors.get("model_state", tensors)
            found = {key: (list(tensor.shape), str(tensor.dtype), tensor) for key, tensor in tensors.items()}
        for key, (shape, dtype, location) in found.items():
            if not (name := published_key(part, key)):
                continue
            if _SCALE_OF_A_QUANTISED_WEIGHT.search(key) or _INTEGERS.fullmatch(dtype):
                raise UserError(
                    f"{path} is quantised (it holds {key} as {dtype}), and can't be trained on. "
                    "Use the bf16, fp16 or fp32 file; memory.fp8=true then saves the memory."
                )
            if dtype.startswith(("F8", "torch.float8")):
                self.fp8_files.add(path)
            self.shapes[name], self._locations[name] = shape, location

    def __getitem__(self, name: str) -> Tensor:
        location = self._locations[name]
        if isinstance(location, Tensor):
            return location
        # Opened for each tensor, so that the pages of a large shard are let go as we pass them.
        with safe_open(location[0], "pt") as file:
            return file.get_tensor(location[1])


def empty_module(class_path: str, arguments: Mapping[str, Any]) -> Any:
    """Returns a frozen instance of that class in eval mode, with no memory behind its parameters."""
    with skip_model_initialization():
        return pkgutil.resolve_name(class_path)(**arguments).eval().requires_grad_(False)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Replaces the module's parameters with `weights`, moved to `device` and cast to `dtype`."""
    module.load_state_dict({name: weights[name].to(device, dtype) for name in weights}, assign=True)
