"""Runs a model's gated MLP, which is three FP8 layers and an activation, as one operation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers.integrations.finegrained_fp8 import FP8Linear

from .._options import Swiglu
from ..torch._probe import activation_of_mlp, down_stand_in

_LAYERS = "gate_proj", "up_proj", "down_proj"
_STAND_INS = dict(zip(_LAYERS, (lambda x: x[:, :1], lambda x: x[:, 1:], down_stand_in), strict=True))
#: While ferrogemm is enabled.
run: Callable[[Any, list[Any], Swiglu], Any] | None = None


def fuse_mlps(model: Any) -> None:
    for module in model.modules():
        parts = dict(module._modules)
        if "forward" in vars(module) or not _is_plain(module, parts):
            continue
        owners = {name.split(".")[0] for name, _ in module.named_parameters()}
        is_square = module.gate_proj.in_features == module.down_proj.out_features
        takes_one = len(inspect.signature(module.forward).parameters) == 1
        if owners == set(_LAYERS) and is_square and takes_one and (activation := activation_of_mlp(module, _STAND_INS)):
            module.forward = functools.partial(_forward, module, parts, activation)


def _is_plain(module: Any, parts: dict[str, Any]) -> bool:
    """Adapters, offloading, tensor parallelism and hooks need the parts to be called. `refuse_casts` adds a hook."""
    if len(module._modules) != len(parts) or any(type(parts.get(name)) is not FP8Linear for name in _LAYERS):
        return False
    for name, part in parts.items():
        if module._modules.get(name) is not part or part is None or "forward" in vars(part):
            return False
        if part._forward_hooks or len(part._forward_pre_hooks) > int(name in _LAYERS):
            return False
    return all(parts[name].bias is None for name in _LAYERS)


def _forward(module: Any, parts: dict[str, Any], activation: Swiglu, *given: Any, **named: Any) -> Any:
    is_fused = given and not module.training and _is_plain(module, parts)
    output = run(given[0], [parts[name] for name in _LAYERS], activation) if run and is_fused else None
    return type(module).forward(module, *given, **named) if output is None else output
