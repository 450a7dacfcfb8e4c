"""The types in which a caller says what an array cannot say itself."""

from typing import Any, NamedTuple

from ._abi import DType, Packing

__all__ = ["CPU", "DType", "Operand", "Packing"]

#: The `device` of host memory.
CPU = -1


class Operand(NamedTuple):
    """An input of a product. A plain `(data, scales)` pair has 1x128 blocks in A, and 128x128 in B, or 1x32 for FP4."""

    data: Any
    scales: Any
    block_rows: int = 0
    block_k: int = 0
    packing: Packing = Packing.PLAIN
