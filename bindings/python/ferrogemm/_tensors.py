"""Descriptions of memory, for callers whose arrays cannot say it all themselves."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: The `device` of host memory.
CPU = -1


class DType(enum.IntEnum):
    """Element types, with the values of ferrogemm.h."""

    F32 = 1
    BF16 = 2
    F16 = 3
    E4M3 = 4
    UE8M0 = 5
    UE8M0X4 = 6
    I32 = 7
    E2M1 = 8
    I64 = 9
    GGUF_Q8_0 = 10
    GGUF_MXFP4 = 11

    @property
    def bits(self) -> int:
        """Of one element, without any scale."""
        sizes = {DType.I64: 64, DType.F32: 32, DType.UE8M0X4: 32, DType.I32: 32, DType.BF16: 16, DType.F16: 16}
        return 4 if self in (DType.E2M1, DType.GGUF_MXFP4) else sizes.get(self, 8)


#: For the types that arrays hold as bytes: the values in a block, and its bytes.
BLOCKS = {DType.E2M1: (2, 1), DType.GGUF_Q8_0: (32, 34), DType.GGUF_MXFP4: (32, 17)}


@dataclass(frozen=True)
class Tensor:
    """Memory by address. Strides count elements, and default to row-major. For a query, the address may be 0."""

    address: int
    dtype: DType
    shape: Sequence[int]
    strides: Sequence[int] | None = None
    device: int = CPU
    writable: bool = True
    owner: Any = field(default=None, repr=False, compare=False)
    #: A DLPack export that the memory lasts no longer than.
    capsule: Any = field(default=None, repr=False, compare=False)
    #: For messages, the type that the array's own library gives it.
    type_name: str = field(default="", repr=False, compare=False)

    @staticmethod
    def of(array: Any, dtype: DType | None = None) -> "Tensor":
        """Describes an array. `dtype` reads its bits as a type of the same size, or its bytes as E2M1 or GGUF."""
        from ._arrays import describe  # noqa: PLC0415 (it needs this module)

        return describe("the array", array, dtype)

    def element_strides(self) -> Sequence[int]:
        if self.strides is not None:
            return self.strides
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]


class Packing(enum.IntEnum):
    """How an operand's elements lie, with the values of ferrogemm.h."""

    #: As its shape and strides say.
    PLAIN = 0
    #: Each group along K is a row-major matrix of its own, one after the other.
    BY_GROUPS = 1
    #: FP4 as `repack_fp4` writes it, in version 1 of that format.
    FP4_V1 = 2
    #: Plain, and says to `k_grouped_gemm` that the scales' blocks are counted from column 0.
    SCALES_ON_GRID = 3
    #: Plain, and says to `k_grouped_gemm` that each group starts a column of scales.
    SCALES_BY_GROUPS = 4


class Operand(NamedTuple):
    """An input of a product. A plain `(data, scales)` pair has 1x128 blocks in A, and 128x128 in B, or 1x32 for FP4."""

    data: Any
    scales: Any
    block_rows: int = 0
    block_k: int = 0
    packing: Packing = Packing.PLAIN
