"""The formats in which engines hold weights."""

import dataclasses
import math
from typing import Any

import torch

from .._arrays import Tensor
from .._tensors import WHOLE, DType, Operand, Packing
from ..torch._pieces import operand_from

BLOCK = 128
DTYPES = {torch.bfloat16: DType.BF16, torch.float16: DType.F16, torch.float32: DType.F32}
_CODES_IN_A_WORD = {DType.U4X8: 8, DType.U8X4: 4}


@dataclasses.dataclass(frozen=True)
class Format:
    #: For the log.
    name: str
    #: Here and for the scales, None is the model's own type.
    data: DType | None = None
    scales: DType | None = None
    block: tuple[int, int] = (0, 0)
    #: Tokens keep 16 bits.
    weight_only: bool = False
    has_zero_points: bool = False
    packing: Packing = Packing.PLAIN

    def pieces(self, data: Any, scales: Any, zero_points: Any = None, global_scales: Any = None) -> tuple[Any, ...]:
        """An operand for an operator, of views of the engine's tensors. So they may be updated in place, and moved."""
        rows, width = self.block
        if self.data == DType.E2M1:
            data = data.view(torch.int8)
        elif self.data == DType.E4M3 and width == WHOLE:
            scales = scales.reshape(*data.shape[:-2], -1, 1)
            rows = WHOLE if scales.shape[-2] == 1 else 1
        if global_scales is not None:
            global_scales = global_scales.reshape(*data.shape[:-2], -1)
        words = [int(self.data)] if self.data is not None and self.data in _CODES_IN_A_WORD else []
        return data, scales, zero_points, global_scales, [rows, width, int(self.packing), *words]

    def operand(self, *tensors: Any) -> Any:
        return operand_from(*self.pieces(*tensors))

    def describe(self, dtype: Any, *shape: int, device: int) -> Any:
        """Row-major weights of that shape, for a query."""
        if self.data is None:
            return Tensor(0, DTYPES[dtype], shape, device=device)
        (*experts, n, k), (rows, width), codes = shape, self.block, _CODES_IN_A_WORD.get(self.data, 1)

        def tensor(dtype: DType, *counts: float) -> Tensor:
            return Tensor(0, dtype, (*experts, *map(math.ceil, counts)), device=device)

        return Operand(
            tensor(self.data, n, k / codes),
            tensor(self.scales or DTYPES[dtype], n / rows, k / width),
            *self.block,
            self.packing,
            tensor(self.data, n / codes, k / width) if self.has_zero_points else None,
            tensor(DType.F32, 1) if self.scales == DType.E4M3 else None,
        )


SIXTEEN_BIT = Format("16-bit")
BLOCK_FP8 = Format("block-FP8", DType.E4M3, DType.F32, (BLOCK, BLOCK))
#: Or by tensor, if there is one scale.
CHANNEL_FP8 = Format("FP8", DType.E4M3, DType.F32, (1, WHOLE))
MXFP8 = Format("MXFP8", DType.E4M3, DType.UE8M0, (1, 32), weight_only=True)
MXFP4 = Format("MXFP4", DType.E2M1, DType.UE8M0, (1, 32))
NVFP4 = Format("NVFP4", DType.E2M1, DType.E4M3, (1, 16), weight_only=True)


def fp8(block: Any) -> Format:
    """In blocks of that shape, if there are any. Finer ones than 128x128 are quicker with 16-bit tokens."""
    if not block or min(block) < 0:
        return CHANNEL_FP8
    return dataclasses.replace(BLOCK_FP8, block=tuple(block), weight_only=tuple(block) != BLOCK_FP8.block)


def integers(bits: int, group_size: int | None, has_zero_points: bool) -> Format:
    """Unsigned codes in words along K. Engines say -1 for a group of all of K."""
    block = 1, WHOLE if group_size is None or group_size < 0 else group_size
    return Format(f"INT{bits}", {4: DType.U4X8, 8: DType.U8X4}[bits], None, block, True, has_zero_points)


def weight_only(weights: Format) -> Format:
    return dataclasses.replace(weights, weight_only=True)
