"""The names that other runtimes give to the VACE branch's tensors. Ours are the published ones."""

import re
from functools import cache
from typing import Literal, get_args

from vacetune.wan.settings import Target
from vacetune.wan.weights.checkpoint_keys import BLOCK_PARTS

Runtime = Literal["diffsynth", "comfyui", "diffusers"]
# A target that is one letter stands for that layer of both attentions.
_LAYERS = [target for target in get_args(Target) if len(target) > 1]
_PREFIX = re.compile(r"^((model|base_model|diffusion_model|transformer|pipe|vace)\.|lora_unet_)+")
_LORA_KEY = re.compile(
    r"vace_blocks[._](?P<block>\d+)[._](?P<layer>.+?)\.(?P<part>alpha|lora[._](A|B|down|up))(\.default)?(\.weight)?"
)


def diffusers_name(name: str) -> str:
    """Returns diffusers' name for the tensor of the VACE branch with this published name."""
    for ours, theirs in BLOCK_PARTS:
        name = name.replace(ours, theirs)
    return name


def key_for(runtime: Runtime, name: str) -> str:
    """Returns the key under which that runtime looks for the tensor with this published name."""
    is_lora = ".lora_" in name
    if runtime == "diffusers":
        return f"transformer.{diffusers_name(name)}" if is_lora else diffusers_name(name)
    return f"diffusion_model.{name}" if is_lora and runtime == "comfyui" else name


@cache
def _layers_by_name() -> dict[str, str]:
    """Returns a map from each spelling of a block's layer, with dots or underscores, to its published name."""
    dotted = {diffusers_name(f".{layer}.").strip("."): layer for layer in _LAYERS} | {layer: layer for layer in _LAYERS}
    return dotted | {spelling.replace(".", "_"): layer for spelling, layer in dotted.items()}


def without_prefix(key: str) -> str:
    """Returns the key without the prefixes that runtimes add, such as `diffusion_model.` or `lora_unet_`."""
    return _PREFIX.sub("", key)


def published_name(key: str) -> str:
    """Returns the published name of a LoRA key of the VACE branch, in any runtime's spelling.

    Any other key comes back with only its prefix removed.
    """
    key = without_prefix(key)
    match = _LORA_KEY.fullmatch(key)
    if not match or match["layer"] not in _layers_by_name():
        return key
    part = (
        "alpha"
        if match["part"] == "alpha"
        else "lora_A.weight"
        if match["part"].endswith(("A", "down"))
        else "lora_B.weight"
    )
    return f"vace_blocks.{match['block']}.{_layers_by_name()[match['layer']]}.{part}"
