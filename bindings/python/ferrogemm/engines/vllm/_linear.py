"""vLLM's block-FP8 linear layers."""

from typing import Any

from vllm import envs
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from .._layers import BLOCK, block_fp8_linear, block_fp8_operand, name_of_scales, ordinal_of, why_not_linear


def why_not(config: Any) -> str | None:
    tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
    if tokens.static or tokens.group_shape.row != 1 or tokens.group_shape.col != weights.group_shape.col:
        return "its activations are not scaled in blocks as they come"
    device = ordinal_of(current_platform.device_type)
    return why_not_linear(*config.weight_shape, tuple(weights.group_shape), config.input_dtype, device)


def kernel_of(layer: Any) -> Any:
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", None)


class FerrogemmLinear(LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = why_not(config)
        return reason is None, reason

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.switches = getattr(config, "activation_scale_ue8m0", False), envs.VLLM_BATCH_INVARIANT

    def process_weights_after_loading(self, layer: Any) -> None:
        name = name_of_scales(layer)
        # DeepSeek V4 stores bytes, which the kernels read more slowly.
        scales = getattr(layer, name).data.float()
        # Its output projection gives these to an einsum, with an axis of groups.
        if getattr(layer, "is_bmm", False) and layer.weight.dim() == 2:
            replace_parameter(layer, "weight", layer.weight.data.unflatten(0, (layer.bmm_batch_size, -1)))
            scales = scales.unflatten(0, (layer.bmm_batch_size, layer.weight.shape[1] // BLOCK))
        replace_parameter(layer, name, scales)

    def apply_weights(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return block_fp8_linear(x, None, *block_fp8_operand(layer), bias, self.config.out_dtype, *self.switches)
