"""Wrappers of the functions by which vLLM chooses a back end for experts, and then converts weights for it."""

import enum
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4, nvfp4
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    QuantKey,
    ScaleDesc,
    kFp8Dynamic128Sym,
    kMxfp4Static,
)

from ..._checkpoints import from_checkpoint
from ..._repack import repack
from ._experts import FerrogemmBatchedExperts, FerrogemmExperts

EXPERTS = {"ferrogemm": FerrogemmExperts, "ferrogemm_batched": FerrogemmBatchedExperts}
MXFP4_TENSORS = "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias", "w2_bias"
INTEGER_TENSORS = "w13", "w2", "w13_scale", "w2_scale", "w13_qzeros", "w2_qzeros", "w13_bias", "w2_bias"
NVFP4_TENSORS = "w13", "w13_scale", "w13_scale_2", "a13_scale", "w2", "w2_scale", "w2_scale_2", "a2_scale"
Theirs = Callable[..., Any]


class _Backend(enum.Enum):
    """They equal none of vLLM's, which so pads and converts nothing for them."""

    FP8_TOKENS = "ferrogemm"
    SIXTEEN_BIT_TOKENS = "ferrogemm with 16-bit tokens"


def _select(config: Any, weight_key: Any, activation_key: Any) -> tuple[_Backend, Any] | None:
    """As vLLM's hook for FP8 experts."""
    if config.moe_backend not in ("auto", *EXPERTS) or is_requantization_source():
        return None
    experts: Any = FerrogemmBatchedExperts if config.activation_format.is_batched else FerrogemmExperts
    _, reason = experts.is_supported_config(experts, config, weight_key, activation_key, config.activation_format)
    if reason:
        _decline(config, reason)
        return None
    return _Backend.FP8_TOKENS if activation_key == kFp8Dynamic128Sym else _Backend.SIXTEEN_BIT_TOKENS, experts


def _decline(config: Any, reason: str) -> None:
    if config.moe_backend in EXPERTS:
        raise ValueError(f"--moe-backend {config.moe_backend} cannot run these experts: {reason}")
    config.ferrogemm_refusal = reason


def select_unquantized(theirs: Theirs, moe_config: Any) -> Any:
    return _select(moe_config, None, None) or theirs(moe_config)


def select_mxfp4(theirs: Theirs, config: Any, *rest: Any, **keywords: Any) -> Any:
    if mxfp4._user_moe_activation_override_is_set():
        _decline(config, "the activations' format was chosen")
    elif any((*rest, *keywords.values())):
        _decline(config, "the checkpoint has a format of its own for their activations")
    elif selected := _select(config, kMxfp4Static, None if envs.VLLM_STRICT_QUANT_SCHEME else kFp8Dynamic128Sym):
        return selected
    return theirs(config, *rest, **keywords)


def convert_mxfp4(theirs: Theirs, **keywords: Any) -> Any:
    if not isinstance(keywords["mxfp4_backend"], _Backend):
        return theirs(**keywords)
    return tuple(keywords[name] for name in MXFP4_TENSORS)


def configure_mxfp4(theirs: Theirs, mxfp4_backend: Any, **keywords: Any) -> Any:
    """These two of its own have the same formats of tokens and weights."""
    kinds = mxfp4.Mxfp4MoeBackend
    alike = {_Backend.FP8_TOKENS: kinds.DEEPGEMM_MXFP4, _Backend.SIXTEEN_BIT_TOKENS: kinds.MARLIN}
    return theirs(alike.get(mxfp4_backend, mxfp4_backend), **keywords)


def select_nvfp4(theirs: Theirs, config: Any, weight_key: Any, activation_key: Any) -> Any:
    return _select(config, weight_key, activation_key) or theirs(config, weight_key, activation_key)


def convert_nvfp4(theirs: Theirs, **keywords: Any) -> Any:
    if not isinstance(keywords["nvfp4_backend"], _Backend):
        return theirs(**keywords)
    return tuple(keywords[name] for name in NVFP4_TENSORS)


def configure_nvfp4(theirs: Theirs, backend: Any, **keywords: Any) -> Any:
    return theirs(nvfp4.NvFp4MoeBackend.MARLIN if isinstance(backend, _Backend) else backend, **keywords)


def select_integers(theirs: Theirs, config: Any, weight_key: Any, quant_config: Any, **keywords: Any) -> Any:
    """vLLM's key does not tell the size of the groups."""
    scales = ScaleDesc(config.in_dtype, True, GroupShape(1, quant_config.group_size or -1))
    key = QuantKey(weight_key.dtype, scales, symmetric=not keywords["may_have_zp"])
    if getattr(quant_config, "actorder", None) == "group":
        _decline(config, "their groups are reordered")
    elif getattr(quant_config, "strategy", "group") != "group":
        _decline(config, "vLLM loads them by channel for Marlin alone")
    elif selected := _select(config, key, int_wna16._requested_activation_key()):
        return selected
    return theirs(config, weight_key, quant_config, **keywords)


def convert_integers(theirs: Theirs, **keywords: Any) -> Any:
    """vLLM has already transposed those of GPTQ."""
    if not isinstance(keywords["backend"], _Backend):
        return theirs(**keywords)
    if isinstance(config := keywords["quant_config"], AutoAWQConfig):
        for name in ("w13", "w2"):
            parts = name, f"{name}_scale", f"{name}_qzeros"
            *tensors, packing = _repacked_awq(config.group_size, *(keywords[part].data for part in parts))
            keywords.update(zip(parts, tensors, strict=True))
            keywords["layer"].moe_config.ferrogemm_packing = packing
    return tuple(keywords[name] for name in INTEGER_TENSORS)


def _repacked_awq(group_size: int, data: Any, scales: Any, zero_points: Any) -> tuple[Any, ...]:
    """vLLM then copies each into the memory of the tensor that it replaces."""
    tensors, (experts, k, words) = {"qweight": data, "scales": scales, "qzeros": zero_points}, data.shape
    weights = from_checkpoint(tensors, {"quant_method": "awq", "bits": 4, "group_size": group_size})
    output = data.new_empty(experts, 8 * words, k // 8)
    return output, scales.mT.contiguous(), zero_points.mT.contiguous(), repack(weights, output).packing


def make_integer_kernel(theirs: Theirs, backend: Any, **keywords: Any) -> Any:
    """Its own has a closed list of back ends."""
    return make_moe_kernel(**keywords) if isinstance(backend, _Backend) else theirs(backend=backend, **keywords)
