"""vLLM's quantised linear layers. It has a kind of kernel for each family of formats, and so there is one here."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.kernels import linear as theirs
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from ..._errors import UnsupportedError
from .. import _formats as formats
from .._formats import CHANNEL_FP8, DTYPES, Format
from .._layers import engine_linear, name_of_scales, ordinal_of, why_not_linear

INTEGER_BITS = {scalar_types.uint4b8: 4, scalar_types.uint4: 4, scalar_types.uint8b128: 8, scalar_types.uint8: 8}
#: Why layers were left, by the text of their kernel's config.
REFUSALS: dict[str, str] = {}


def kernel_of(layer: Any) -> Any:
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    return (
        getattr(method, "fp8_linear", None) or getattr(method, "linear_kernel", None) or getattr(method, "kernel", None)
    )


def is_ours(kernel: Any) -> bool:
    return isinstance(kernel, FerrogemmLinear) and kernel.refusal is None


def _why_not(weights: Format, n: int, k: int, dtype: Any) -> str | None:
    return why_not_linear(weights, n, k, dtype, ordinal_of(current_platform.device_type))


class FerrogemmLinear(LinearKernel):
    is_supported = classmethod(lambda *_: (True, None))
    supports_batch_invariance = classmethod(lambda _: True)
    # vLLM warns if this is not the checkpoint's, and under VLLM_STRICT_QUANT_SCHEME chooses another kernel.
    executed_activation_key: Any = classmethod(lambda *_: None)
    refusal: str | None = None

    @classmethod
    def format_of(cls, config: Any) -> Format:
        raise NotImplementedError

    @classmethod
    def why_not(cls, config: Any) -> str | None:
        raise NotImplementedError

    def tensors(self, layer: Any) -> tuple[Any, ...]:
        """The arguments of `Format.pieces`."""
        return layer.weight, layer.weight_scale

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if reason := cls.why_not(config):
            REFUSALS[repr(config)] = reason
        return reason is None, reason

    def __init__(self, config: Any, **_names: Any) -> None:
        self.config, self.format, self.out_dtype = config, self.format_of(config), getattr(config, "out_dtype", None)
        is_ue8m0 = getattr(config, "activation_scale_ue8m0", False) and not self.format.weight_only
        self.switches = self.format.weight_only, is_ue8m0, envs.VLLM_BATCH_INVARIANT

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights are read as they lie."""

    def pieces(self, layer: Any) -> tuple[Any, ...]:
        return self.format.pieces(*self.tensors(layer))

    def apply_weights(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return engine_linear(x, None, bias, self.out_dtype or x.dtype, *self.pieces(layer), *self.switches)


class FerrogemmFp8Linear(FerrogemmLinear):
    """By channel or by tensor, or in blocks."""

    @classmethod
    def executed_activation_key(cls, key: Any) -> Any:
        if key is None or key.scale.group_shape.is_per_group():
            return key if key is not None and key.scale.group_shape.col == formats.BLOCK else None
        return kFp8Dynamic128Sym

    @classmethod
    def format_of(cls, config: Any) -> Format:
        return formats.fp8(config.weight_quant_key.scale.group_shape)

    @classmethod
    def why_not(cls, config: Any) -> str | None:
        if config.weight_quant_key.dtype != torch.float8_e4m3fn or config.input_dtype not in DTYPES:
            return "its types"
        weights, tokens = cls.format_of(config), config.activation_quant_key.scale
        if weights == formats.BLOCK_FP8 and (tokens.static or tuple(tokens.group_shape) != (1, formats.BLOCK)):
            return "its activations are not scaled in blocks as they come"
        n, k = config.weight_shape
        return _why_not(weights, n, k, config.input_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.format.block == CHANNEL_FP8.block:
            return
        name = name_of_scales(layer)
        # DeepSeek V4 stores bytes, which the kernels read more slowly.
        scales = getattr(layer, name).data.float()
        # Its output projection gives these to an einsum, with an axis of groups.
        if getattr(layer, "is_bmm", False) and layer.weight.dim() == 2:
            replace_parameter(layer, "weight", layer.weight.data.unflatten(0, (layer.bmm_batch_size, -1)))
            scales = scales.unflatten(0, (layer.bmm_batch_size, -1))
        replace_parameter(layer, name, scales)

    def tensors(self, layer: Any) -> tuple[Any, ...]:
        """vLLM transposes weights that have no blocks, and its other code expects them so."""
        weight = layer.weight.t() if self.format.block == CHANNEL_FP8.block else layer.weight
        return weight, getattr(layer, name_of_scales(layer))


class FerrogemmWeightOnlyFp8Linear(FerrogemmFp8Linear):
    @classmethod
    def executed_activation_key(cls, key: Any) -> None:
        return None

    @classmethod
    def format_of(cls, config: Any) -> Format:
        return formats.weight_only(super().format_of(config))


class FerrogemmIntegerLinear(FerrogemmLinear, theirs.MPLinearKernel):
    """Of compressed-tensors and GPTQ, and of AWQ, which vLLM first converts to GPTQ's layout."""

    get_min_capability = classmethod(lambda _: 0)

    @classmethod
    def format_of(cls, config: Any) -> Format:
        return formats.integers(INTEGER_BITS[config.weight_type], config.group_size, config.zero_points)

    @classmethod
    def why_not(cls, config: Any) -> str | None:
        if config.weight_type not in INTEGER_BITS or config.weight_type.has_bias() == config.zero_points:
            return f"its weights are {config.weight_type}"
        if config.act_type not in DTYPES:
            return f"its activations are {config.act_type}"
        k, n = config.partition_weight_shape
        return _why_not(cls.format_of(config), n, k, config.act_type)

    def __init__(self, config: Any, **names: Any) -> None:
        theirs.MPLinearKernel.__init__(self, config, **names)
        super().__init__(config)

    def process_weights_after_loading(self, layer: Any) -> None:
        def by_rows(parameter: Any) -> Any:
            return permute_param_layout_(parameter, input_dim=1, output_dim=0).data.contiguous()

        if not self.config.zero_points:
            self._retire_unused_zp(layer)
        for name in (self.w_q_name, self.w_s_name, self.w_zp_name):
            self._transform_param(layer, name, by_rows)

    def tensors(self, layer: Any) -> tuple[Any, ...]:
        return tuple(self._get_weight_params(layer))


class FerrogemmMxfp8Linear(FerrogemmLinear, theirs.Mxfp8LinearKernel):
    """Also DeepSeek V4.1's 32x32 blocks, whose scales vLLM repeats for each row."""

    _supports_quant_scheme = classmethod(lambda *_: True)

    @classmethod
    def format_of(cls, config: Any) -> Format:
        return formats.MXFP8

    @classmethod
    def why_not(cls, config: Any) -> str | None:
        n, k = config.weight_shape
        return "it is a batch of products" if config.bmm_batch_size else _why_not(formats.MXFP8, n, k, torch.bfloat16)


class _Fp4Linear(FerrogemmLinear):
    """vLLM chooses these before it knows the sizes. So a layer that turns out slow is handed on once it is loaded."""

    others: Any

    @classmethod
    def why_not(cls, config: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.refusal = _why_not(self.format, len(layer.weight), 2 * layer.weight.shape[1], torch.bfloat16)
        if self.refusal is None:
            return
        kind, _ = theirs._first_usable_kernel(self.others.get(current_platform._enum, []), self.config, None)
        if kind is None:
            raise UnsupportedError(f"vLLM has no kernel for this layer, and for ferrogemm {self.refusal}")
        other = kind(self.config)
        other.process_weights_after_loading(layer)
        self.apply_weights = other.apply_weights  # type: ignore[method-assign]


class FerrogemmMxfp4Linear(_Fp4Linear, theirs.MxFp4LinearKernel):
    others = theirs._POSSIBLE_MXFP4_KERNELS

    @classmethod
    def format_of(cls, config: Any) -> Format:
        return formats.weight_only(formats.MXFP4)


class FerrogemmNvfp4Linear(_Fp4Linear, theirs.NvFp4LinearKernel):
    others = theirs._POSSIBLE_NVFP4_KERNELS

    @classmethod
    def format_of(cls, config: Any) -> Format:
        return formats.NVFP4

    def tensors(self, layer: Any) -> tuple[Any, ...]:
        return layer.weight, layer.weight_scale, None, layer.weight_global_scale


#: By vLLM's names for the kinds of layer.
KERNELS = {
    "fp8_block_w8a8": FerrogemmFp8Linear,
    "fp8_w8a8": FerrogemmFp8Linear,
    "w8a16_fp8": FerrogemmWeightOnlyFp8Linear,
    "mixed_precision": FerrogemmIntegerLinear,
    "mxfp8": FerrogemmMxfp8Linear,
    "mxfp4": FerrogemmMxfp4Linear,
    "nvfp4_w4a4": FerrogemmNvfp4Linear,
    "nvfp4_w4a16": FerrogemmNvfp4Linear,
}
