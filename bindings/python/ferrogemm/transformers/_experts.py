"""The operands of transformers' FP8 layers, and the experts that `moe` cannot fuse."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._options import Options
from .._tensors import WHOLE, Operand
from ..torch import grouped_gemm, quantize


def operand_of(weight: Any, scales: Any, block: Any) -> Operand:
    if weight.dtype == torch.int8:
        return Operand(weight, scales)
    return Operand(weight, scales, *block) if block else Operand(weight, scales.reshape(1, 1), WHOLE, WHOLE)


def for_each_row(scales: Any, block_rows: int, rows: int) -> Any:
    return scales.float().repeat_interleave(block_rows, -2)[..., :rows, :]


def has_cut_halves(layer: Any) -> bool:
    """Whether gate and up are scaled apart, and a block of rows is cut short between them."""
    if not layer.has_gate or layer.gate_up_proj.dtype == torch.int8:
        return False
    width, rows, blocks = layer.gate_up_proj.shape[1] // 2, layer.block_size[0], layer.gate_up_proj_scale_inv.shape[1]
    if width % rows == 0 or blocks != 2 * math.ceil(width / rows):
        return False
    return blocks != math.ceil(2 * width / rows) or getattr(layer, "ferrogemm_scales_halves", True)


def first_weights(layer: Any) -> Operand:
    if not layer.has_gate:
        return operand_of(layer.up_proj, layer.up_proj_scale_inv, layer.block_size)
    both = operand_of(layer.gate_up_proj, layer.gate_up_proj_scale_inv, layer.block_size)
    if not has_cut_halves(layer):
        return both
    scales = for_each_row(both.scales.unflatten(1, (2, -1)), both.block_rows, both.data.shape[1] // 2)
    return Operand(both.data, scales.flatten(1, 2), 1, both.block_k)


def unfused_moe(
    tokens: Any, ids: Any, weights: Any, first: Operand, down: Operand, activate: Callable[[Any], Any], options: Options
) -> Any:
    """As `moe`, with torch's kernels for the routing, the activation and the sum."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(len(down.data) + 1, device=ids.device))
    # FP16 could overflow before the weights are applied.
    dtype = tokens.dtype if tokens.dtype == torch.bfloat16 else torch.float32

    def multiply(rows: Any, experts: Operand) -> Any:
        codes = quantize(rows, (1, experts.block_k or 128), options=options)
        return grouped_gemm(codes, experts, offsets=offsets, dtype=dtype, options=options)

    results = multiply(activate(multiply(tokens[order // ids.shape[1]], first)), down)
    by_choice = results[order.argsort()].unflatten(0, ids.shape)
    return (by_choice * weights.float()[..., None]).sum(1).to(tokens.dtype)
