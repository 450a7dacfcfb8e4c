"""The types in which a caller says what an array cannot say itself."""

from typing import Any, NamedTuple

from ._abi import FG_WHOLE, DType, Packing

__all__ = ["CPU", "WHOLE", "DType", "Operand", "Packing"]

#: The `device` of host memory.
CPU = -1
#: A side of a scale block that has all the rows, or all of K.
WHOLE = FG_WHOLE


class Operand(NamedTuple):
    """An input of a product. A plain `(data, scales)` pair has 1x128 blocks in A, and 128x128 in B, or 1x32 for FP4."""

    data: Any
    scales: Any
    block_rows: int = 0
    block_k: int = 0
    packing: Packing = Packing.PLAIN
    #: As in ferrogemm.h's `fg_operand_extension`. `from_checkpoint` fills these in.
    zero_points: Any = None
    global_scales: Any = None


def as_operand(value: Any) -> Operand:
    """Of an operand, a (data, scales) pair, or data that has no scales."""
    return Operand(*value) if isinstance(value, (tuple, list)) else Operand(value, None)
