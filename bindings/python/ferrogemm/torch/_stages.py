"""The operators that training is made of. Rows are BF16, which has the range for any gradient.

A product's rows are grouped by any `offsets`. Those of no group give zeros with frozen weights, and else any bits.
"""

from typing import Any

import torch

import ferrogemm

from .._options import Options
from .._tensors import Operand
from ._operator import operator
from ._pieces import matrix_shape, operand_from, operands

BLOCK = 128
#: Frozen experts are dequantised so many values at a time, or one by one.
_MOST_DEQUANTIZED = 1 << 28


def new_codes(values: Any, block_rows: int, block_k: int, is_column_major: bool = False) -> Operand:
    """Room for `values` in E4M3. Column-major serves a product that sums over the rows, which TMA needs aligned."""
    *batch, rows, k = values.shape
    blocks = (rows + block_rows - 1) // block_rows, (k + block_k - 1) // block_k
    scales, pitch = values.new_empty((*batch, *blocks), dtype=torch.float32), (rows + 15) // 16 * 16
    if is_column_major:
        data = values.new_empty_strided(values.shape, (*[k * pitch] * len(batch), 1, pitch), dtype=torch.float8_e4m3fn)
    else:
        data = values.new_empty(values.shape, dtype=torch.float8_e4m3fn)
    return Operand(data, scales, block_rows, block_k)


def token_codes(tokens: Any, options: Options) -> Operand:
    """With powers of two for scales, their values are exact in BF16, and quantising those again changes none."""
    return ferrogemm.quantize(tokens, new_codes(tokens, 1, BLOCK), power_of_two_scales=True, options=options)


def multiply(a: Any, b: Any, d: Any, offsets: Any, options: Options) -> None:
    if offsets is None:
        ferrogemm.gemm(a, b, d, options=options)
    else:
        ferrogemm.grouped_gemm(a, b, d, offsets=offsets, options=options)


def new_routing(experts: int, ids: Any, *_: Any) -> tuple[Any, ...]:
    shapes = (experts + 1,), (ids.numel(),), ids.shape
    return *(ids.new_empty(shape, dtype=torch.int32) for shape in shapes), ids.new_empty(shapes[1], dtype=torch.float32)


def fill_routing(routing: Any, choices: Any, options: Options) -> Any:
    """The offsets, each row's token, each choice's row, and each row's weight."""
    ids, weights, expert_map = choices
    ferrogemm.moe_route(
        ids, *routing[:3], expert_map=expert_map, weights=weights, row_weights=routing[3], options=options
    )
    return routing


@operator(
    "int experts, Tensor ids, Tensor weights, Tensor? expert_map", new_routing, "(Tensor, Tensor, Tensor, Tensor)"
)
def route(output: Any, options: Options, _experts: int, *choices: Any) -> None:
    """A spare row gets token 0."""
    fill_routing(output, choices, options)[1].clamp_(min=0)


@operator(
    "ScalarType dtype, Tensor rows, Tensor places",
    lambda dtype, rows, places: rows.new_empty((places.shape[0], rows.shape[1]), dtype=dtype),
)
def combine(output: Any, options: Options, _dtype: Any, rows: Any, places: Any) -> None:
    ferrogemm.moe_combine(rows, places, output, options=options)


def _new_rows(dtype: Any, rows: Any, offsets: Any, weights: Any, width: int) -> Any:
    batch = torch.broadcast_shapes(rows.shape[:-2], weights.shape[:-2]) if offsets is None else ()
    return rows.new_empty((*batch, rows.shape[-2], width), dtype=dtype)


def transposed_codes(rows: Any, weights: Any, options: Options) -> tuple[Any, Any]:
    """The operands of rows · W. The weights are quantised again, so that no copy waits for the backward pass."""
    codes = ferrogemm.quantize(weights, new_codes(weights, BLOCK, BLOCK, is_column_major=True), options=options)
    return ferrogemm.quantize(rows, new_codes(rows, 1, BLOCK), options=options), (codes.data.mT, codes.scales.mT)


@operator(
    "ScalarType dtype, Tensor rows, Tensor weights",
    lambda dtype, rows, weights: _new_rows(dtype, rows, None, weights, weights.shape[-1]),
)
def data_gradient(d: Any, options: Options, _dtype: Any, rows: Any, weights: Any) -> None:
    """rows · W in FP8, of weights that train."""
    ferrogemm.gemm(*transposed_codes(rows, weights, options), d, options=options)


def _new_frozen_rows(dtype: Any, rows: Any, offsets: Any, *given: Any) -> Any:
    data, *_, form, is_backward = given
    return _new_rows(dtype, rows, offsets, data, matrix_shape(data, form)[is_backward])


@operator(f"ScalarType dtype, Tensor rows, Tensor? offsets, {operands('weights')}, bool is_backward", _new_frozen_rows)
def frozen_product(d: Any, options: Options, _dtype: Any, rows: Any, offsets: Any, *given: Any) -> None:
    """rows · Wᵀ, or backward rows · W, in BF16 from weights of any format."""
    data, scales, zero_points, global_scales, form, is_backward = given
    shape = (rows if is_backward else d).shape[-1], (d if is_backward else rows).shape[-1]

    def values_of(part: Any) -> Any:
        if data.dtype in (torch.bfloat16, torch.float16):
            return data[part].bfloat16()
        # Global scales with one axis are those of every expert.
        factors = global_scales if global_scales is None or global_scales.dim() == 1 else global_scales[part]
        tensors = [None if each is None else each[part] for each in (data, scales, zero_points)]
        weights: Any = operand_from(tensors[0], tensors[1], tensors[2], factors, form)
        if not weights.block_rows and ferrogemm.Tensor.of(weights.data).dtype is ferrogemm.DType.E4M3:
            weights = weights._replace(block_rows=weights.block_k or BLOCK)
        return ferrogemm.dequantize(weights, rows.new_empty((*data[part].shape[:-2], *shape)), options=options)

    if offsets is not None:
        d.zero_()
    step = max(_MOST_DEQUANTIZED // max(shape[0] * shape[1], 1), 1)
    for first in [0] if offsets is None else range(0, len(data), step):
        values = values_of(... if offsets is None else slice(first, first + step))
        their_offsets = None if offsets is None else offsets[first : first + step + 1]
        multiply(rows, values.mT if is_backward else values, d, their_offsets, options)
