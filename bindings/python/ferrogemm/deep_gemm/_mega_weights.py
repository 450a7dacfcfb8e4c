"""The weights of Mega MoE, as vLLM's loader writes them.

Gate and up rows take turns in runs of 8. Scales for single rows are packed UE8M0 that follow their rows, and then in
each 128, row 32i + j moves to 4j + i. Those for 128x128 blocks are FP32, and their rows of gate and up take turns
singly. What else DeepGEMM does for its Hopper kernel, such as rounding weights, is of no use here, so those helpers
change nothing.
"""

from typing import Any

from .._errors import InvalidArgumentError
from .._tensors import Operand
from .utils._torch import torch

INTERLEAVE = 8
_BLOCK = 128


def transform_weights_for_mega_moe(
    l1_weights: Any, l2_weights: Any, activation: str = "swiglu", arch_major: int | None = None
) -> tuple[Any, Any]:
    """From a checkpoint's layout, for stacked experts or a shared one."""
    if not isinstance(l1_weights, (tuple, list)):
        return l1_weights if activation == "relu2" else _interleaved(l1_weights, INTERLEAVE), l2_weights
    (first, scales), (second, second_scales) = l1_weights, l2_weights
    if activation != "relu2":
        first, scales = (
            _interleaved(first, INTERLEAVE),
            _interleaved(scales, 1 if _has_blocks(first, scales) else INTERLEAVE),
        )
    return (first, _with_rows_moved(first, scales, 4)), (second, _with_rows_moved(second, second_scales, 4))


def transform_fp8_block_sf_for_sm90_mega_moe(w: Any, sf: Any, is_l1: bool) -> Any:
    return _interleaved(sf, 1) if is_l1 else sf


def relayout_fp4_weights_for_sm90_mega_moe(w: Any) -> Any:
    return w


def transform_fp4_sf_for_sm90_mega_moe(sf: Any, w: Any = None) -> Any:
    return sf


def clamp_fp4_exponent_span_for_sm90_mega_moe(w: Any, sf: Any) -> tuple[Any, Any]:
    return w, sf


def requantize_fp8_weights_for_sm90_mega_moe(weights: Any, is_sf_transposed_for_utccp: bool = False) -> Any:
    return weights


def operand_of(weights: Any, is_interleaved: bool) -> Operand:
    """Scales that no strides can describe are copied, each time, so that an update in place is never missed."""
    if not isinstance(weights, (tuple, list)):
        return Operand(weights, None)
    data, scales = weights
    if not _has_blocks(data, scales):
        return Operand(data, _with_rows_moved(data, scales, 32), 1, 32)
    if not is_interleaved:
        return Operand(data, scales, _BLOCK, _BLOCK)
    pairs = scales.mT.unflatten(-1, (-1, 1, 2, 1))
    return Operand(data, pairs.expand(*pairs.shape[:-3], _BLOCK // INTERLEAVE, 2, INTERLEAVE).flatten(-4).mT, 1, _BLOCK)


def _has_blocks(data: Any, scales: Any) -> bool:
    return bool(scales.dtype == torch.float32 and scales.shape[-2] * _BLOCK == data.shape[-2])


def _interleaved(rows: Any, run: int) -> Any:
    if rows.dim() not in (2, 3) or rows.shape[-2] % (2 * run):
        raise InvalidArgumentError(
            f"l1_weights has a part of shape {list(rows.shape)}, but its rows must be two halves that {run} divides"
        )
    return rows.unflatten(-2, (2, -1, run)).transpose(-4, -3).flatten(-4, -2).contiguous()


def _with_rows_moved(data: Any, scales: Any, runs: int) -> Any:
    """Each 128 rows are seen as so many runs, and transposed. Where 128 does not divide them, they stay."""
    if _has_blocks(data, scales) or scales.shape[-2] % _BLOCK:
        return scales
    return scales.unflatten(-2, (-1, runs, _BLOCK // runs)).transpose(-3, -2).flatten(-4, -2)
