"""vLLM's dense MLPs: a first layer, an activation and a second layer, as one operation."""

import inspect
import types
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.platforms import current_platform

from ..._options import Swiglu
from ...torch._pieces import activation_pieces
from ...torch._probe import activation_of_mlp, down_stand_in
from .._layers import engine_mlp
from ._linear import is_ours, kernel_of


def activation_if_plain(mlp: Any) -> Swiglu | None:
    """Hundreds of models have an MLP class of their own, so its code is tried. Qwen's may have a gate on the result."""
    first, second, gate = (mlp._modules.get(name) for name in ("gate_up_proj", "down_proj", "expert_gate"))
    if type(first) is not MergedColumnParallelLinear or type(second) is not RowParallelLinear:
        return None
    kernels = kernel_of(first), kernel_of(second)
    if not all(is_ours(kernel) for kernel in kernels) or kernels[0].switches != kernels[1].switches:
        return None
    if first.gather_output or not second.input_is_parallel or first.skip_bias_add or second.skip_bias_add:
        return None
    others = [each for each in mlp.children() if each not in (first, second, gate) and list(each.parameters())]
    if others or list(mlp.parameters(recurse=False)) or first.input_size != second.output_size:
        return None
    if len(inspect.signature(type(mlp).forward).parameters) != 2:
        return None
    if not _is_its_kernel_alone(first) or not _is_its_kernel_alone(second):
        return None
    stand_ins = {
        "gate_up_proj": lambda x: (x, None),
        "act_fn": getattr(getattr(mlp, "act_fn", None), "forward_native", None),
        "down_proj": lambda x: (down_stand_in(x), None),
    }
    if gate is None:
        return activation_of_mlp(mlp, stand_ins)
    gated = stand_ins | {"expert_gate": lambda x: (x[:, :1].sin(), None)}
    return activation_of_mlp(mlp, gated, lambda x: x[:, :1].sin().sigmoid())


def _is_its_kernel_alone(layer: Any) -> bool:
    """Some quantisers rotate or round what goes into the kernel, or what comes out."""
    x, y = (
        torch.linspace(1, 2, width, dtype=layer.params_dtype, device=current_platform.device_type)[None]
        for width in (layer.input_size_per_partition, layer.output_size_per_partition)
    )
    kernel, given = kernel_of(layer), x.clone()
    kernel.apply_weights = lambda layer, x, bias=None: y.clone() if x is given else -y
    try:
        return bool(torch.equal(layer.quant_method.apply(layer, given, None), y) and torch.equal(given, x))
    finally:
        del kernel.apply_weights


def fuse(mlp: Any) -> None:
    if "forward" not in vars(mlp) and (activation := activation_if_plain(mlp)):
        mlp.ferrogemm_activation = activation_pieces(activation)
        mlp.ferrogemm_fuses, mlp.forward = ["whole MLP"], types.MethodType(_forward, mlp)


def _forward(mlp: Any, *given: Any, **named: Any) -> Any:
    (x,), first, second = (*given, *named.values()), mlp.gate_up_proj, mlp.down_proj
    biases = first.bias, second.bias if second.tp_rank == 0 else None
    weights = *kernel_of(first).pieces(first), *kernel_of(second).pieces(second)
    y = engine_mlp(x, *mlp.ferrogemm_activation, *weights, *biases, *kernel_of(second).switches)
    if second.reduce_results and second.tp_size > 1:
        y = tensor_model_parallel_all_reduce(y)
    return y if getattr(mlp, "expert_gate", None) is None else mlp.expert_gate(x)[0].sigmoid() * y
