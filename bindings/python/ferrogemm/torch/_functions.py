"""Each is its namesake in `ferrogemm` on torch tensors, and returns the output.

`dtype` is the output's. It defaults to that of the first argument, or to BF16 if that is quantised.
"""

import math
from typing import Any

import torch

from .._errors import InvalidArgumentError
from .._options import DEFAULT_OPTIONS, SILU, Options, Swiglu
from .._tensors import Operand, Packing
from . import _ops
from ._ops import operand_pieces, option_pieces


def quantize(
    values: Any,
    block: tuple[int, int] = (1, 128),
    *,
    power_of_two_scales: bool = False,
    options: Options = DEFAULT_OPTIONS,
) -> Operand:
    """E4M3 data with an FP32 scale for each `block` of rows and columns. Weights usually take (128, 128).

    With blocks of one column the data is column-major, ready for a product that sums over the rows.
    """
    if values.dim() < 2 or len(block) != 2 or min(block) < 1:
        raise InvalidArgumentError(
            f"values has {values.dim()} axes and block is {block}, but it takes a matrix and two sizes"
        )
    data, scales = _ops.quantize(values, *block, power_of_two_scales, *option_pieces(options))
    return Operand(data, scales, *block, Packing.SCALES_ON_GRID if tuple(block) == (1, 128) else Packing.PLAIN)


def gemm(
    a: Any, b: Any, *, c: Any = None, bias: Any = None, dtype: Any = None, options: Options = DEFAULT_OPTIONS
) -> Any:
    """A·Bᵀ + bias + C."""
    return _ops.gemm(*_product_pieces(dtype, a, b), c, bias, *option_pieces(options))


def linear(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """quantise(A)·Bᵀ + bias + C. Unless `b` has a batch axis, `a` may have any axes before K, and `c` the same."""
    weights, front = _matrix_pieces("b", b), a.shape[:-1]
    if flattens := a.dim() != 2 and weights[0].dim() == 2:
        a, c = as_rows(a), None if c is None else as_rows(c.expand(*front, -1))
    d = _ops.linear(dtype or a.dtype, a, *weights, c, bias, block_k, power_of_two_scales, *option_pieces(options))
    return d.view(*front, d.shape[-1]) if flattens else d


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    ids: Any = None,
    ends: Any = None,
    offsets: Any = None,
    sizes: Any = None,
    alignment: int = 0,
    expected_rows: int = 0,
    bias: Any = None,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """[M, N], with zeros in the dead rows."""
    groups = ids, ends, offsets, sizes, bias, alignment, expected_rows
    return _ops.grouped_gemm(*_product_pieces(dtype, a, b), *groups, *option_pieces(options))


def masked_gemm(
    a: Any,
    b: Any,
    counts: Any,
    *,
    expected_rows: int = 0,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """[G, capacity, N], with zeros in the dead rows."""
    return _ops.masked_gemm(*_product_pieces(dtype, a, b), counts, expected_rows, *option_pieces(options))


def moe(
    tokens: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    *,
    activation: Swiglu = SILU,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    expert_map: Any = None,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weights_before_down: bool = False,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """[T, H]."""
    swiglu = activation.interleave, [float(activation.limit), float(activation.alpha), float(activation.beta)]
    layer = gate_up_bias, down_bias, expert_map, block_k, power_of_two_scales, weights_before_down
    experts = *operand_pieces(gate_up), *operand_pieces(down)
    token_pieces = operand_pieces(tokens)
    return _ops.moe(
        dtype or _output_type(*token_pieces[:2]),
        *token_pieces,
        *experts,
        ids,
        weights,
        *swiglu,
        *layer,
        *option_pieces(options),
    )


def as_rows(tensor: Any) -> Any:
    """`reshape(-1, K)` has no meaning for an empty tensor."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _matrix_pieces(name: str, operand: Any) -> tuple[Any, Any, list[int]]:
    pieces = operand_pieces(operand)
    if not isinstance(pieces[0], torch.Tensor) or pieces[0].dim() < 2:
        raise InvalidArgumentError(f"{name} must be a torch tensor of 2 or 3 axes, alone or with its scales")
    return pieces


def _product_pieces(dtype: Any, a: Any, b: Any) -> tuple[Any, ...]:
    pieces = *_matrix_pieces("a", a), *_matrix_pieces("b", b)
    return dtype or _output_type(*pieces[:2]), *pieces


def _output_type(data: Any, scales: Any) -> Any:
    return data.dtype if scales is None else torch.bfloat16
