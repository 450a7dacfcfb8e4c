"""Turns a loaded 16-bit or FP32 model into a block-FP8 one, on any device and for any sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .._errors import InvalidArgumentError, UnsupportedError
from ..torch import quantize as quantize_tensor
from ..torch._definition import define
from ._adopt import logger, read_directly, refuse_casts, replace_layers
from ._mlp import fuse_mlps

_BLOCK = (128, 128)


class _Quantizer(FineGrainedFP8HfQuantizer):
    """transformers asks this whether the model may be saved."""

    misfits: Sequence[str] = ()

    def is_serializable(self) -> bool:
        if self.misfits:
            needs = "sizes that 128 divides, from 256 in experts"
            logger.warning(f"transformers would not load {self.misfits[0]} as it is: it needs {needs}")
        return not self.misfits


def quantize(model: Any, skip: Sequence[str] = ()) -> Any:
    """Replaces the linear layers and experts of `model` by transformers' FP8 ones, and returns it. `enable` runs them.

    The output layer stays as it is, and so does one whose weight the model reads directly. `skip` names more such
    modules, as transformers' `modules_to_not_convert` does. If it raises, the model is unchanged.
    """
    named = [*([skip] if isinstance(skip, str) else skip), *read_directly(model)]
    skipped = HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules, add_default_skips=True)
    originals = _replaceable(model, skipped)
    parameters = {name: _parameters_of(name, module) for name, module in originals.items()}
    config = FineGrainedFP8Config(weight_block_size=_BLOCK, modules_to_not_convert=skipped)
    replace_layers(model, skipped, config)
    for name, tensors in parameters.items():
        layer = model.get_submodule(name).train(originals[name].training)
        layer.ferrogemm_scales_halves = False
        for key, tensor in tensors.items():
            setattr(layer, key, torch.nn.Parameter(tensor, requires_grad=False))
        refuse_casts(layer)
    fuse_mlps(model)
    vars(model.config).pop("ferrogemm_scales_halves", None)
    model.config.quantization_config, model.hf_quantizer = config, _Quantizer(config, pre_quantized=True)
    model.hf_quantizer.misfits = [
        name for name, tensors in parameters.items() if not all(map(_can_be_saved, tensors.values()))
    ]
    model.is_quantized, model.quantization_method = True, config.quant_method
    return model


def _replaceable(model: Any, skipped: list[str]) -> dict[str, Any]:
    """The modules that `replace_with_fp8_linear` takes."""
    found, others = {}, set()
    for name, module in model.named_modules():
        is_linear, kind = isinstance(module, torch.nn.Linear), type(module).__name__
        if isinstance(module, (FP8Linear, FP8Experts)):
            raise InvalidArgumentError(f"{name} is FP8 already")
        if not should_convert_module(name, skipped):
            continue
        if type(module) is torch.nn.Linear or (is_linear and "GroupedLinear" in kind) or name.endswith(".experts"):
            found[name] = module
        elif is_linear:
            others.add(kind)
    if not found:
        raise InvalidArgumentError(f"{type(model).__name__} has no plain torch.nn.Linear or experts to quantise")
    if others:
        logger.warning(f"ferrogemm does not quantise {', '.join(sorted(others))}")
    return found


def _can_be_saved(tensor: Any) -> bool:
    """transformers guesses a block from the number of scales, and drops experts' axes that have one."""
    sizes = tensor.shape[-2:] if tensor.element_size() == 1 else ()
    return all(size % 128 == 0 and (size > 128 or tensor.dim() == 2) for size in sizes)


def _parameters_of(name: str, module: Any) -> dict[str, Any]:
    if any(each.is_meta for each in module.parameters()):
        raise InvalidArgumentError(f"{name} is offloaded or not loaded; load it, or name it in skip")
    if isinstance(module, torch.nn.Linear):
        return _quantized("weight", module.weight) | ({} if module.bias is None else {"bias": module.bias.detach()})
    try:
        define(name, module)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; to leave it as it is, name it in skip") from error.__cause__
    return {key: each for own in module.named_parameters() for key, each in _quantized(*own).items()}


def _quantized(name: str, weight: Any) -> dict[str, Any]:
    data, scales = quantize_tensor(weight.detach(), _BLOCK)[:2]
    return {name: data, f"{name}_scale_inv": scales}
