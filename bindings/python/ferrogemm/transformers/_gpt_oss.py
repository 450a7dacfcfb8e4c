"""Loads gpt-oss's MXFP4 experts as its checkpoints store them, and runs them as one `moe`."""

from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .._options import Options, Swiglu
from ..torch import moe


def choose_quantizer(options: Options, config: Any, pre_quantized: bool = True, **keywords: Any) -> Any:
    """transformers keeps quantising, dequantising and sharding."""
    is_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
    if config.dequantize or is_sharded or not pre_quantized:
        return Mxfp4HfQuantizer(config, pre_quantized=pre_quantized, **keywords)
    quantizer = _Quantizer(config, pre_quantized=True, **keywords)
    quantizer.options = options
    return quantizer


class _Quantizer(HfQuantizer):
    is_trainable, is_compileable = False, True
    options: Options

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        skipped = self.get_modules_to_not_convert(model, self.quantization_config.modules_to_not_convert)
        for name, module in list(model.named_modules()):
            if type(module).__name__ == "GptOssExperts" and should_convert_module(name, skipped):
                model.set_submodule(name, Mxfp4Experts(module, self.options))


class Mxfp4Experts(torch.nn.Module):
    def __init__(self, plain: Any, options: Options) -> None:
        super().__init__()
        self.activation, self.options = Swiglu(interleave=1, limit=plain.limit, alpha=plain.alpha, beta=1), options
        for name in ("gate_up_proj", "down_proj"):
            experts, k, n = getattr(plain, name).shape
            for part, last_axes in [("blocks", (k // 32, 16)), ("scales", (k // 32,))]:
                stored = torch.empty(experts, n, *last_axes, dtype=torch.uint8, device="meta")
                self.register_parameter(f"{name}_{part}", torch.nn.Parameter(stored, requires_grad=False))
            self.register_parameter(f"{name}_bias", getattr(plain, f"{name}_bias"))

    def forward(self, hidden_states: Any, router_indices: Any, routing_weights: Any) -> Any:
        return moe(
            hidden_states,
            router_indices,
            routing_weights,
            (self.gate_up_proj_blocks.flatten(-2).view(torch.int8), self.gate_up_proj_scales),
            (self.down_proj_blocks.flatten(-2).view(torch.int8), self.down_proj_scales),
            gate_up_bias=self.gate_up_proj_bias.detach(),
            down_bias=self.down_proj_bias.detach(),
            activation=self.activation,
            weight_only=True,
            options=self.options,
        )
