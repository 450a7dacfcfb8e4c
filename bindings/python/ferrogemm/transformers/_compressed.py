"""Keeps the linear layers of a compressed-tensors checkpoint compressed. Its own package expands them on first use."""

import functools
from typing import Any

import torch

from .._checkpoints import from_checkpoint
from .._errors import UnsupportedError
from .._options import Options
from .._tensors import WHOLE
from ..torch import linear
from ..torch._pieces import operand_from, operand_pieces
from ._adopt import logger, read_directly


def adopt_compressed(model: Any, options: Options) -> None:
    """All the layers or none, since the package expands a model as a whole."""
    layers = {name: each for name, each in model.named_modules() if getattr(each, "quantization_scheme", None)}
    transforms = getattr(model.hf_quantizer.compressor, "transform_config", None)
    try:
        if needed := layers.keys() & read_directly(model):
            raise UnsupportedError(f"the model reads the weight of {min(needed)} directly")
        forwards = {layer: _forward_of(name, layer, transforms, options) for name, layer in layers.items()}
    except UnsupportedError as error:
        logger.warning(f"ferrogemm leaves all of {type(model).__name__} to other kernels: {error}")
        return
    for layer, forward in forwards.items():
        # accelerate has wrapped the layers of a model that is on several devices.
        setattr(layer, "_old_forward" if hasattr(layer, "_hf_hook") else "forward", forward)
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    model.ferrogemm_keeps_compressed = True
    if any(each.dim() == 3 and "experts" in name for name, each in model.named_parameters()):
        logger.warning("ferrogemm leaves this model's experts, which transformers has dequantised")


def _forward_of(name: str, layer: Any, transforms: Any, options: Options) -> Any:
    scheme = layer.quantization_scheme
    if type(layer) is not torch.nn.Linear or scheme.weights is None or scheme.output_activations:
        raise UnsupportedError(f"{name} is quantised, but not as a plain linear layer")
    config = {"config_groups": {name: scheme.model_dump(mode="json")}, "transform_config": transforms}
    weights = from_checkpoint(layer._parameters, config | {"quant_method": "compressed-tensors"})
    data, scales, zero_points, _, form = operand_pieces(weights)
    if weights.block_k != WHOLE and (weights.block_k % 32 or weights.block_rows % 32 > 1):
        raise UnsupportedError(f"{name} has scales for each {weights.block_rows}x{weights.block_k} weights")
    has_fp8_tokens = scheme.input_activations and data.dtype == torch.float8_e4m3fn and weights.block_k in (128, WHOLE)
    settings = {"weight_only": not has_fp8_tokens, "options": options}
    return functools.partial(_forward, layer, tuple(scales.shape), zero_points is not None, form, settings)


def _forward(layer: Any, scale_shape: Any, has_zero_points: bool, form: list[int], settings: Any, input: Any) -> Any:
    """The tensors are looked up each time, since a model may be moved."""
    data = layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight
    factor = 1 / layer.weight_global_scale.detach() if hasattr(layer, "weight_global_scale") else None
    zero_points = layer.weight_zero_point if has_zero_points else None
    weights = operand_from(data.detach(), layer.weight_scale.detach().reshape(scale_shape), zero_points, factor, form)
    return linear(input, weights, bias=layer.bias, **settings)
