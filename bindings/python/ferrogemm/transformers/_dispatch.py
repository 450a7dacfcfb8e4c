"""Takes the place of the functions through which transformers loads models and runs FP8 layers."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations import finegrained_fp8 as theirs
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from .._options import DEFAULT_OPTIONS, Options, Swiglu
from .._tensors import Operand
from ..torch import linear, mlp, moe
from ..torch._definition import Definition, definition_of
from . import _mlp
from ._adopt import adopt, logger, replace_layers
from ._compressed import adopt_compressed
from ._experts import first_weights, for_each_row, has_cut_halves, operand_of, unfused_moe
from ._gpt_oss import choose_quantizer

_BLOCKS = [(128, 128), (1, 128), (32, 32), (1, 32)]
_their_linear, _their_grouped_linear = theirs.fp8_linear, theirs.FP8GroupedLinear.forward
_their_choice_of_experts = theirs.ALL_FP8_EXPERTS_FUNCTIONS.get_interface
_their_replacement, _their_loader = theirs.replace_with_fp8_linear, PreTrainedModel.from_pretrained.__func__
_their_mxfp4 = AUTO_QUANTIZER_MAPPING["mxfp4"]
_options = DEFAULT_OPTIONS


def enable(options: Options = DEFAULT_OPTIONS) -> None:
    """From now on, in this process, for every model. A layer or a model of another kind is left, with a warning."""
    global _options  # noqa: PLW0603
    _options = options
    AUTO_QUANTIZER_MAPPING["mxfp4"] = functools.partial(choose_quantizer, options)
    if theirs.fp8_linear is _linear:
        return
    _install(_linear, _grouped_linear, _choose_experts, replace_layers, _load, _whole_mlp)
    # An FP8 layer no longer knows its model, so those that were loaded before are looked for.
    for model in [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]:
        if getattr(model, "is_quantized", False):
            _adopt(model)


def disable() -> None:
    """Gives transformers its own kernels back. Loaded models of compressed-tensors and gpt-oss stay as they are."""
    AUTO_QUANTIZER_MAPPING["mxfp4"] = _their_mxfp4
    _install(_their_linear, _their_grouped_linear, _their_choice_of_experts, _their_replacement, _their_loader, None)


def _install(plain: Any, grouped: Any, choose_experts: Any, replace: Any, load: Any, whole_mlp: Any) -> None:
    _mlp.run = whole_mlp
    theirs.fp8_linear, theirs.FP8GroupedLinear.forward = plain, grouped
    theirs.ALL_FP8_EXPERTS_FUNCTIONS.get_interface = choose_experts
    theirs.replace_with_fp8_linear, PreTrainedModel.from_pretrained = replace, classmethod(load)


@functools.wraps(_their_loader)
def _load(*arguments: Any, **keywords: Any) -> Any:
    loaded = _their_loader(*arguments, **keywords)
    _adopt(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _adopt(model: Any) -> None:
    if hasattr(model, "ct_decompress_hook"):
        adopt_compressed(model, _options)
    else:
        adopt(model)


def _is_ours(weight: Any, block: Any, activation_scale: Any) -> bool:
    is_blocked = weight.dtype == torch.float8_e4m3fn and tuple(block or ()) in _BLOCKS
    return activation_scale is None and (weight.dtype == torch.int8 or is_blocked)


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        logger.warning_once(message)


def _linear(
    input: Any,
    weight: Any,
    weight_scale_inv: Any,
    block_size: Any = None,
    bias: Any = None,
    activation_scale: Any = None,
    **keywords: Any,
) -> Any:
    if _is_ours(weight, block_size, activation_scale):
        return linear(input, operand_of(weight, weight_scale_inv, block_size), bias=bias, options=_options)
    if weight.dtype == torch.float8_e4m3fn and not any(side % 32 for side in block_size or ()):
        weights = operand_of(weight, weight_scale_inv, block_size)
        return linear(
            input,
            weights,
            bias=bias,
            weight_only=bool(block_size) and tuple(block_size) not in _BLOCKS,
            options=_options,
        )
    _warn("ferrogemm leaves a layer to transformers: 32 does not divide the sides of its blocks")
    return _their_linear(input, weight, weight_scale_inv, block_size, bias, activation_scale, **keywords)


def _whole_mlp(x: Any, layers: list[Any], activation: Swiglu) -> Any:
    """None unless all three layers are ours."""
    if not all(_is_ours(each.weight, each.block_size, each.activation_scale) for each in layers):
        return None
    gate, up, down = (operand_of(each.weight, each.weight_scale_inv, each.block_size) for each in layers)
    return mlp(x, gate, down, up=up, activation=activation, options=_options)


def _grouped_linear(layer: Any, x: Any) -> Any:
    if layer.weight.element_size() > 1:
        return _their_grouped_linear(layer, x)
    if not _is_ours(layer.weight, layer.block_size, layer.activation_scale):
        _warn("ferrogemm leaves a grouped linear layer to transformers: it is not block FP8")
        return _their_grouped_linear(layer, x)
    weights = operand_of(layer.weight, layer.weight_scale_inv, layer.block_size)
    if len(layer.weight) // layer.n_groups % (weights.block_rows or 1):
        # A block of scales reaches over two groups.
        weights = Operand(
            weights.data, for_each_row(weights.scales, weights.block_rows, len(weights.data)), 1, weights.block_k
        )
    data, scales, bias = (
        None if each is None else each.unflatten(0, (layer.n_groups, -1)) for each in (*weights[:2], layer.bias)
    )
    by_groups = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)
    y = linear(by_groups, Operand(data, scales, weights.block_rows, weights.block_k), bias=bias, options=_options)
    return y.transpose(0, 1).reshape(*x.shape[:-1], y.shape[-1])


def _choose_experts(implementation: str | None, expert_by_expert: Callable[..., Any]) -> Any:
    if implementation == "deepgemm_megamoe":
        _warn("ferrogemm leaves deepgemm_megamoe experts to transformers, which rearranges their weights")
        return _their_choice_of_experts(implementation, expert_by_expert)
    return functools.partial(_experts, expert_by_expert)


def _experts(
    expert_by_expert: Callable[..., Any], layer: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    weights = (layer.gate_up_proj if layer.has_gate else layer.up_proj), layer.down_proj
    if layer.activation_scheme != "dynamic" or not all(_is_ours(each, layer.block_size, None) for each in weights):
        _warn("ferrogemm leaves experts that are not block FP8 or FP4 to transformers, which runs one at a time")
        return expert_by_expert(layer, hidden_states, top_k_index, top_k_weights)
    if has_cut_halves(layer):
        _warn("ferrogemm scales each row of experts whose gate and up blocks are cut short, which is slower")
    definition, routing = _definition_of(layer), (hidden_states, top_k_index, top_k_weights)
    first, down = first_weights(layer), operand_of(layer.down_proj, layer.down_proj_scale_inv, layer.block_size)
    if definition.swiglu:
        return moe(*routing, first, down, activation=definition.swiglu, options=_options)
    _warn("ferrogemm cannot fuse these experts' activation. They run as two grouped products, which is slower.")
    return unfused_moe(*routing, first, down, definition.activate, _options)


def _definition_of(layer: Any) -> Definition:
    """A layer that was made by itself, and not for a model, is its own definition."""
    if not hasattr(layer, "ferrogemm_definition"):
        activate = layer._apply_gate if layer.has_gate else layer.act_fn
        layer.ferrogemm_definition = definition_of(layer, activate, layer.has_gate)
    definition: Definition = layer.ferrogemm_definition
    return definition
