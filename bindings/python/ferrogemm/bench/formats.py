"""The formats of weights, by the names that the command has for them."""

import math
from collections.abc import Callable
from typing import Any

from .._abi import BLOCKS, NAMED_FORMATS, DType
from .._tensors import Operand

NAMES = tuple(NAMED_FORMATS)


def is_weight_only(name: str) -> bool:
    return NAMED_FORMATS[name][3]


def meets_fp8_tokens(name: str) -> bool:
    dtype, scales, _, weight_only = NAMED_FORMATS[name]
    return dtype in (DType.E4M3, DType.E2M1) and scales is not None and scales[0] is not DType.E4M3 and not weight_only


def token_type(name: str) -> DType:
    return DType.F16 if name == "f16" else DType.BF16


def k_step(name: str) -> int:
    """What K must be a multiple of."""
    dtype, _, packing, _ = NAMED_FORMATS[name]
    return 32 if packing else 8 if dtype is DType.U4X8 else BLOCKS.get(dtype, (1, 1))[0]


def weights_of(name: str, shape: tuple[int, ...], new: Callable[[DType, tuple[int, ...], bool], Any]) -> Operand:
    """`new` makes a tensor of a type and of a shape in its elements, and is told whether it is the scales."""
    (dtype, scales, packing, _), (*batch, n, k) = NAMED_FORMATS[name], shape
    data = new(dtype, (*batch, n, k // 8 if dtype is DType.U4X8 else k), False)
    if scales is None:
        return Operand(data, None)
    scale_type, rows, columns = scales
    return Operand(data, new(scale_type, (*batch, -(-n // rows), -(-k // columns)), True), rows, columns, packing)


def bytes_of(name: str, n: int, k: int) -> int:
    def size(dtype: DType, shape: tuple[int, ...], _: bool) -> int:
        values, block_bytes = BLOCKS.get(dtype, (1, dtype.bits // 8))
        return math.prod(shape) * block_bytes // values

    return sum(filter(None, weights_of(name, (n, k), size)[:2]))
