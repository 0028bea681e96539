"""Converting any optimizer's state to named tensors and a JSON description, so that nothing has to be pickled."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vacetune.errors import UserError

Tensors = dict[str, Tensor]
# The description's key for what the optimizer has changed in its own settings, as those that adapt their rate do.
_SETTINGS = "param_group"


def step_once(optimizer: Optimizer, weights: Iterable[nn.Parameter]) -> None:
    """Takes a step on dummy gradients, which changes the weights.

    That has the optimizer create its state, on the devices and in the shards that it wants.
    """
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.zero_grad()


def pack(optimizer: Optimizer, weights: Mapping[str, nn.Parameter]) -> tuple[dict[str, Any], Tensors]:
    """Returns a JSON description of the optimizer's state, and the tensors that it names.

    A weight's state is under the weight's name, as in `NAME.exp_avg`.
    """
    tensors: Tensors = {}

    def described(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.detach()
            return {"tensor": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": {key: described(each, f"{name}.{key}") for key, each in value.items()}}
        if isinstance(value, list | tuple):
            items = [described(each, f"{name}.{place}") for place, each in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if value is None or isinstance(value, bool | int | float | str):
            return {"value": value}
        raise UserError(
            f"{type(optimizer).__name__} keeps a {type(value).__name__} in its state, which a checkpoint can't hold. "
            "Set another optim._target_."
        )

    return {name: described(value, name) for name, value in _by_name(optimizer, weights).items()}, tensors


def unpack(optimizer: Optimizer, weights: Mapping[str, nn.Parameter], description: Mapping[str, Any]) -> Tensors:
    """Gives a new optimizer the state that `pack` described, and returns its tensors by name for the caller to fill.

    It changes the weights, so the caller must load those afterwards.
    """
    step_once(optimizer, weights.values())
    (_, fresh), tensors = pack(optimizer, weights), {}

    def built(about: Mapping[str, Any], name: str, weight: Tensor) -> Any:
        if "tensor" in about:
            shape, dtype, tensor = torch.Size(about["tensor"]), getattr(torch, about["dtype"]), fresh.get(name)
            if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):  # it came after the first step
                like = torch.empty_like(weight, dtype=dtype) if shape == weight.shape else None
                tensor = torch.empty(shape, dtype=dtype, device=weight.device) if like is None else like
            tensors[name] = tensor
            return tensor
        if "dict" in about:
            return {key: built(each, f"{name}.{key}", weight) for key, each in about["dict"].items()}
        for kind in (list, tuple):
            if kind.__name__ in about:
                return kind(built(each, f"{name}.{place}", weight) for place, each in enumerate(about[kind.__name__]))
        return about["value"]

    (group,), any_weight = optimizer.param_groups, next(iter(weights.values()))
    state = {name: built(about, name, weights.get(name, any_weight)) for name, about in description.items()}
    group.update(optimizer.defaults | state.pop(_SETTINGS))
    optimizer.state.clear()
    keys: dict[str, Any] = {**{name: name for name in state}, **weights}
    optimizer.state.update({keys[name]: value for name, value in state.items()})
    return tensors


def of_adamw(weights: Mapping[str, nn.Parameter]) -> dict[str, Any]:
    """Returns the description of AdamW's state for a checkpoint of version 1.

    Such a checkpoint has no description, and doesn't store the `step` tensors.
    """

    def state(weight: Tensor) -> dict[str, Any]:
        shapes = {"step": [], "exp_avg": list(weight.shape), "exp_avg_sq": list(weight.shape)}
        return {"dict": {key: {"tensor": shape, "dtype": "float32"} for key, shape in shapes.items()}}

    return {name: state(weight) for name, weight in weights.items()} | {_SETTINGS: {"dict": {}}}


def _by_name(optimizer: Optimizer, weights: Mapping[str, nn.Parameter]) -> dict[str, Any]:
    """Returns the optimizer's state by weight name, with the settings that the optimizer itself has changed.

    Settings that are still as they were given are left out, because a resume may change some, such as `fused`.
    """
    (group,), names = optimizer.param_groups, {id(weight): name for name, weight in weights.items()}
    given = optimizer.defaults | {"params": group["params"], "lr": group["lr"]}
    changed = {key: value for key, value in group.items() if key not in given or value is not given[key]}
    return {names.get(id(key)) or str(key): value for key, value in optimizer.state.items()} | {_SETTINGS: changed}
