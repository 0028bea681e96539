"""DiffSynth's layers as plain functions.

Each weight is cast to its input's dtype as it is used. That one rule serves fp32 trainable weights on a bf16 base, fp8
storage, and bf16 weights on hardware that computes in fp32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def cast_like(weight: Tensor, x: Tensor) -> Tensor:
    """`weight` in the dtype of `x`."""
    return weight.to(x.dtype)


def linear(layer: Any, x: Tensor) -> Tensor:
    """An `nn.Linear`, or peft's LoRA layer around one. peft's own forward would copy every input to fp32."""
    base = getattr(layer, "base_layer", layer)
    weight = cast_like(base.weight, x)
    if hasattr(base, "weight_scale"):
        weight = weight * cast_like(base.weight_scale, x)
    rows = x.flatten(0, -2)
    out = functional.linear(rows, weight, cast_like(base.bias, x))
    if base is not layer:
        down = functional.linear(rows, cast_like(layer.lora_A["default"].weight, x))
        out.addmm_(down, cast_like(layer.lora_B["default"].weight, x).T, alpha=layer.scaling["default"])
    return out.unflatten(0, x.shape[:-1])


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], cast_like(norm.weight, x), norm.eps)


def layer_norm(norm: Any, x: Tensor) -> Tensor:
    weight, bias = (None, None) if norm.weight is None else (cast_like(norm.weight, x), cast_like(norm.bias, x))
    return functional.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Rotary position embedding in fp32. `rope` is tokens x 1 x pairs x (cos, sin)."""
    pairs = x.float().unflatten(-1, (x.shape[-1] // (2 * rope.shape[-2]), rope.shape[-2], 2))
    if torch.compiler.is_compiling():
        # The compiler can't fuse complex numbers; eager mode is quicker with them.
        (real, imaginary), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))
    return turned.flatten(-3).to(x.dtype)
