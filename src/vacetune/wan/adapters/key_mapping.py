"""The names that other runtimes give to the VACE branch's tensors. Ours are the published ones."""

import re
from functools import cache
from typing import Literal

Runtime = Literal["diffsynth", "comfyui", "diffusers"]
_LAYERS = [f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"] + [
    "ffn.0",
    "ffn.2",
    "before_proj",
    "after_proj",
]
_TO_DIFFUSERS = [
    (r"\.self_attn\.", ".attn1."),
    (r"\.cross_attn\.", ".attn2."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.o\.", ".to_out.0."),
    (r"\.ffn\.0\.", ".ffn.net.0.proj."),
    (r"\.ffn\.2\.", ".ffn.net.2."),
    (r"\.before_proj\.", ".proj_in."),
    (r"\.after_proj\.", ".proj_out."),
    (r"\.norm3\.", ".norm2."),
    (r"\.modulation$", ".scale_shift_table"),
]
_PREFIX = re.compile(r"^((model|base_model|diffusion_model|transformer|pipe|vace)\.|lora_unet_)+")
_LORA_KEY = re.compile(
    r"vace_blocks[._](?P<block>\d+)[._](?P<layer>.+?)\.(?P<part>alpha|lora[._](A|B|down|up))(\.default)?(\.weight)?"
)


def diffusers_name(name: str) -> str:
    """diffusers' name for a tensor of the VACE branch."""
    for ours, theirs in _TO_DIFFUSERS:
        name = re.sub(ours, theirs, name)
    return name


def key_for(runtime: Runtime, name: str) -> str:
    """The key under which that runtime looks for the tensor with this published name."""
    is_lora = ".lora_" in name
    if runtime == "diffusers":
        return f"transformer.{diffusers_name(name)}" if is_lora else diffusers_name(name)
    return f"diffusion_model.{name}" if is_lora and runtime == "comfyui" else name


@cache
def _layers_by_name() -> dict[str, str]:
    dotted = {diffusers_name(f".{layer}.").strip("."): layer for layer in _LAYERS} | {layer: layer for layer in _LAYERS}
    return dotted | {spelling.replace(".", "_"): layer for spelling, layer in dotted.items()}


def without_prefix(key: str) -> str:
    return _PREFIX.sub("", key)


def published_name(key: str) -> str:
    """Our name for a key in any spelling. One that fits none comes back without its prefix, and will match nothing."""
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
