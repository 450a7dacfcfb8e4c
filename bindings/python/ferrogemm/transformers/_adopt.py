"""Makes transformers' FP8 layers compute the model's own function, as they take the place of its modules."""

import copy
import dis
import functools
import inspect
import types
from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear, replace_with_fp8_linear
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import logging

from .._casts import dequantize
from .._errors import InvalidArgumentError, UnsupportedError
from .._tensors import Operand
from ..torch._definition import define
from ._experts import has_cut_halves
from ._gpt_oss import Mxfp4Experts
from ._mlp import fuse_mlps

logger = logging.get_logger("transformers.ferrogemm")


def replace_layers(
    model: Any, modules_to_not_convert: list[str] | None = None, quantization_config: Any = None, **keywords: Any
) -> Any:
    """As `replace_with_fp8_linear`. If it raises, the model is unchanged."""
    if quantization_config.dequantize:
        # transformers removes its own record of this before the model is handed over.
        model.ferrogemm_was_dequantized = True
        return model
    originals = {
        name: each for name, each in model.named_modules() if should_convert_module(name, modules_to_not_convert)
    }
    definitions = {name: define(name, each) for name, each in originals.items() if name.endswith(".experts")}
    if keywords.get("pre_quantized") is False:
        _check_whole_blocks(originals, quantization_config.weight_block_size)
    configs = {name: getattr(originals[name], "config", model.config.get_text_config()) for name in definitions}
    for name, config in configs.items():
        model.set_submodule(name, _stand_in(originals[name], config))
    try:
        replace_with_fp8_linear(model, modules_to_not_convert, quantization_config, **keywords)
    except Exception as error:
        for name, module in originals.items():
            if name:
                model.set_submodule(name, module)
        raise UnsupportedError(f"transformers has no FP8 layers for {type(model).__name__}: {error}") from error
    for name, definition in definitions.items():
        model.get_submodule(name).config = configs[name]
        _attach(model.get_submodule(name), definition)
    return model


def adopt(model: Any) -> None:
    """For a model that has its weights. What cannot be put right is refused when it runs."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, (FP8Linear, FP8Experts))}
    if not layers:
        is_taken = hasattr(model, "ferrogemm_keeps_compressed") or Mxfp4Experts in map(type, model.modules())
        return None if is_taken else _say_it_is_left(model)
    experts = {name: each for name, each in layers.items() if isinstance(each, FP8Experts)}
    if undefined := [name for name, each in experts.items() if not hasattr(each, "ferrogemm_definition")]:
        with torch.device("meta"):
            plain = type(model)(copy.deepcopy(model.config))
        for name in undefined:
            try:
                _attach(experts[name], define(name, plain.get_submodule(name)))
            except UnsupportedError as error:
                experts[name].register_forward_pre_hook(functools.partial(_refuse, str(error)))
                experts[name].ferrogemm_definition = None
    has_halves = _joins_gate_and_up(model) or getattr(model.config, "ferrogemm_scales_halves", False)
    for layer in experts.values():
        vars(layer).setdefault("ferrogemm_scales_halves", has_halves)
    if any(map(has_cut_halves, experts.values())):
        # Saved as one matrix, gate and up would no longer show that they were scaled apart.
        model.config.ferrogemm_scales_halves = True
    for layer in layers.values():
        refuse_casts(layer)
    for name in read_directly(model):
        if name in layers and layers[name].weight.element_size() == 1:
            _dequantize_layer(model, name)
    return fuse_mlps(model)


def refuse_casts(layer: Any) -> None:
    """`model.to(dtype)` would turn the codes into values, which transformers multiplies by without their scales."""
    if _is_quantized(layer) and _refuse_cast_weights not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_refuse_cast_weights)


def _is_quantized(layer: Any) -> bool:
    return bool((layer.down_proj if isinstance(layer, FP8Experts) else layer.weight).element_size() == 1)


def _refuse_cast_weights(layer: Any, _inputs: Any) -> None:
    if not _is_quantized(layer):
        raise InvalidArgumentError("the FP8 weights were cast to another type; cast a model before it is quantised")


def _check_whole_blocks(modules: dict[str, Any], block: Any) -> None:
    """transformers gives other weights no scales as it quantises them."""
    for name, module in modules.items() if block else ():
        is_taken = (
            type(module) is torch.nn.Linear or "GroupedLinear" in type(module).__name__ or name.endswith(".experts")
        )
        for weight in module.parameters(recurse=False) if is_taken else ():
            if weight.dim() > 1 and (weight.shape[-2] % block[0] or weight.shape[-1] % block[1]):
                raise UnsupportedError(
                    f"transformers cannot quantise {name}, which is {list(weight.shape)}, in blocks of {list(block)}; "
                    "load the model as it is, and call ferrogemm.transformers.quantize"
                )


def read_directly(model: Any) -> list[str]:
    """The linear layers whose `weight` the code around them reads, and would take without its scales."""
    modules = dict(model.named_modules())

    def is_read(name: str) -> bool:
        *path, own = name.split(".")
        owners: list[Any] = [type(modules[".".join(path[:end])]) for end in range(len(path) + 1)]
        return any(own in _weights_read_by(owner) for owner in owners)

    return [name for name, module in modules.items() if name and isinstance(module, torch.nn.Linear) and is_read(name)]


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """Each `name` of a `name.weight` in the class's methods, but for those that set it up."""
    found = set()
    for method_name, method in inspect.getmembers(kind, inspect.isfunction):
        if "init" in method_name or hasattr(torch.nn.Module, method_name.replace("forward", "?")):
            continue
        steps = [step for step in dis.get_instructions(inspect.unwrap(method)) if step.opname != "EXTENDED_ARG"]
        loads = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
        for owner, attribute, use in zip(loads, loads[1:], loads[2:], strict=False):
            if owner and attribute == "weight" and use not in ("device", "shape", "size"):
                found.add(owner)
    return found


def _stand_in(experts: Any, config: Any) -> Any:
    """transformers sizes FP8 experts by names in the config, which some models lack or mean otherwise."""
    (count, width, inner), module = experts.down_proj.shape, torch.nn.Module()
    sizes = {"num_experts": count, "hidden_size": width, "moe_intermediate_size": inner}
    module.has_gate = hasattr(experts, "gate_up_proj")
    # `_attach` replaces the activation.
    module.config = types.SimpleNamespace(
        **sizes, hidden_act="silu", expert_dtype=getattr(config, "expert_dtype", "fp8")
    )
    return module


def _attach(layer: Any, definition: Any) -> None:
    # The second is for transformers' own kernels. Neither may become a part of the model's state.
    own_name = "_apply_gate" if layer.has_gate else "act_fn"
    vars(layer).update({"ferrogemm_definition": definition, own_name: definition.activate})


def _refuse(message: str, *_: Any) -> None:
    raise UnsupportedError(message)


def _joins_gate_and_up(model: Any) -> bool:
    """Whether the checkpoint held them apart, each with blocks of scales of its own."""
    used = getattr(model, "_weight_conversions", None) or []
    return any(len(each.source_patterns) > 1 and "gate_up_proj" in each.target_patterns[0] for each in used)


def _dequantize_layer(model: Any, name: str) -> None:
    layer = model.get_submodule(name)
    if layer.weight.is_meta:
        message = f"the model reads the weight of {name} directly, so ferrogemm must dequantise it, but it is offloaded"
        model.register_forward_pre_hook(functools.partial(_refuse, message))
        return
    block, scales = layer.block_size or layer.weight.shape, torch.atleast_2d(layer.weight_scale_inv.detach())
    plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta").train(layer.training)
    values = torch.empty_like(layer.weight, dtype=model.dtype)
    plain.weight = torch.nn.Parameter(dequantize(Operand(layer.weight.detach(), scales, *block), values))
    plain.bias = layer.bias
    model.set_submodule(name, plain)
    config = model.config.quantization_config
    config.modules_to_not_convert = [
        *model.hf_quantizer.modules_to_not_convert,
        *(config.modules_to_not_convert or ()),
        name,
    ]


def _say_it_is_left(model: Any) -> None:
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None) or getattr(
        model, "quantization_method", None
    )
    method = getattr(config, "quant_method", config)
    if hasattr(model, "ferrogemm_was_dequantized"):
        why = "transformers has dequantised it"
    elif method is None:
        why = "it has no block-FP8 layers until ferrogemm.transformers.quantize makes them"
    else:
        why = f"it is quantised by {getattr(method, 'value', method)}, and not as block FP8"
    logger.warning(f"ferrogemm leaves all of {type(model).__name__} to other kernels: {why}")
