"""Quantisers and their inverses, with DeepGEMM's bytes. The NVFP4 and transposing helpers are plain torch."""

from collections.abc import Sequence
from typing import Any

from ..._arrays import Tensor
from ..._casts import convert_scales, dequantize, quantize
from ..._errors import InvalidArgumentError
from ..._tensors import DType, Operand
from .. import _settings
from ._torch import torch

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "cast_to_ue4m3",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue4m3_to_int",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "per_token_cast_to_nvfp4",
    "transform_ue4m3_sf_into_required_layout",
    "transpose_packed_fp4",
    "unpack_e4m3_sf_from_int",
    "unpack_ue4m3_from_int",
    "unpack_ue8m0_from_int",
]

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_LEAST_MAGNITUDE = 1e-4
_UE8M0_OF_ONE = 127


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Any) -> Any:
    """Magnitudes rounded up to a power of two, from 2^-126 to 2^127."""
    bits = x.float().abs().nan_to_num(2.0**127).clamp(2.0**-126, 2.0**127).view(torch.int32)
    return ((bits + 0x7FFFFF) & -0x800000).view(torch.float32)


def pack_ue8m0_to_int(x: Any) -> Any:
    """Four scales to a word along the last axis. A value that is no power of two becomes NaN."""
    rows, words = x.shape[:-1].numel(), ceil_div(_last_extent(x), 4)
    packed = x.new_empty(rows, words, dtype=torch.int32)
    return convert_scales(x.reshape(rows, x.shape[-1]), packed, options=_settings.options).view(*x.shape[:-1], words)


def unpack_ue8m0_from_int(packed_sf: Any) -> Any:
    """Each byte becomes an exponent field, so unlike in a product, 0 is zero and 255 is infinity."""
    return (packed_sf.contiguous().view(torch.uint8).int() << 23).view(torch.float32)


def per_token_cast_to_fp8(
    x: Any, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Any, Any]:
    return _cast(x, (1, gran_k), use_ue8m0, packed=use_packed_ue8m0, divides_exactly=True)


def per_token_cast_to_fp4(
    x: Any, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Any, Any]:
    return _cast(x, (1, gran_k), use_ue8m0, packed=use_packed_ue8m0, fp4=True)


def per_block_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128) -> tuple[Any, Any]:
    return _cast(x, (gran_k, gran_k), use_ue8m0)


def per_channel_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128) -> tuple[Any, Any]:
    return _cast(x, (gran_k, 1), use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Any, dims: Sequence[int], use_ue8m0: bool) -> tuple[Any, Any]:
    """One scale for each index along `dims`. The scales have those of these axes whose extent is not 1."""
    if not all(-x.dim() <= dim < x.dim() for dim in dims) or x.numel() == 0:
        raise InvalidArgumentError(f"x has shape {list(x.shape)}, but must have elements and the axes {list(dims)}")
    kept = sorted({dim % x.dim() for dim in dims})
    kept = kept if len(kept) < x.dim() else []  # DeepGEMM then has one scale for the whole
    front = list(range(len(kept)))
    moved = x.movedim(kept, front)
    rows = moved.reshape(moved.shape[: len(kept)].numel(), -1)
    data, scales = _cast(rows, (1, rows.shape[1]), use_ue8m0)
    return data.view(moved.shape).movedim(front, kept).contiguous(), scales.view(moved.shape[: len(kept)]).squeeze()


def cast_back_from_fp8(x_fp8: Any, sf: Any, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Any:
    """`sf` may be 1-D: one scale for each row, or the scales of a single row. Its type says whether it is packed."""
    return _cast_back(x_fp8, x_fp8.shape, sf, gran_k)


def cast_back_from_fp4(packed: Any, sf: Any, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Any:
    """As `cast_back_from_fp8`."""
    values = _cast_back(Tensor.of(packed, DType.E2M1), (*packed.shape[:-1], 2 * _last_extent(packed)), sf, gran_k)
    return values.add_(0.0)  # DeepGEMM's has no -0


def transpose_packed_fp4(a: Any) -> Any:
    if a.dim() != 2 or a.shape[0] % 2:
        raise InvalidArgumentError(f"a has shape {list(a.shape)}, but must be a matrix with an even number of rows")
    return _pack_nibbles(torch.stack((a & 15, a >> 4 & 15), -1).flatten(1).T)


def cast_to_ue4m3(x: Any) -> Any:
    return x.to(torch.float8_e4m3fn).to(torch.float32)


def pack_ue4m3_to_int(x: Any) -> Any:
    return x.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format).contiguous().view(torch.int32)


def unpack_ue4m3_from_int(packed_sf: Any) -> Any:
    return packed_sf.contiguous().view(torch.float8_e4m3fn).to(torch.float32)


unpack_e4m3_sf_from_int = unpack_ue4m3_from_int


def transform_ue4m3_sf_into_required_layout(sf: Any, mn: int) -> Any:
    if sf.dim() not in (2, 3) or sf.shape[-2] != mn or mn % 4:
        raise InvalidArgumentError(f"sf has shape {list(sf.shape)}, but must have mn = {mn} rows, a multiple of 4")
    return pack_ue4m3_to_int(sf).mT.contiguous().mT


def per_token_cast_to_nvfp4(
    x: Any,
    gran_k: int = 16,
    use_packed_e4m3: bool = False,
    global_scale: float | None = None,
    *,
    use_packed_ue4m3: bool = False,
) -> tuple[Any, Any]:
    """A value is its code times its group's scale times `global_scale`. The last keyword is SGLang's for the third."""
    if gran_k <= 0 or _last_extent(x) % gran_k:
        raise InvalidArgumentError(f"x has shape {list(x.shape)}, but its rows must be whole groups of {gran_k}")
    groups, whole = x.float().unflatten(-1, (x.shape[-1] // gran_k, gran_k)), global_scale or 1.0
    scales = cast_to_ue4m3((groups.abs().amax(-1) * (1 / 6) * (1 / whole)).clamp(min=2**-9))
    scaled = (groups / (scales * whole).unsqueeze(-1)).flatten(-2)
    # A tie goes to the even code.
    passed = (scaled.abs() >= edge if below % 2 else scaled.abs() > edge for below, edge in enumerate(_E2M1_MIDPOINTS))
    codes = sum(passed) + 8 * (scaled < -_E2M1_MIDPOINTS[0])
    packs = use_packed_e4m3 or use_packed_ue4m3
    return _pack_nibbles(codes.to(torch.int8)), pack_ue4m3_to_int(scales) if packs else scales


def _pack_nibbles(codes: Any) -> Any:
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def _last_extent(x: Any) -> int:
    if x.dim() == 0:
        raise InvalidArgumentError("the tensor has no axes, but needs at least one")
    return int(x.shape[-1])


def _cast(
    x: Any,
    block: tuple[int, int],
    use_ue8m0: bool,
    packed: bool = False,
    fp4: bool = False,
    divides_exactly: bool = False,
) -> tuple[Any, Any]:
    """Most of DeepGEMM's casts divide by a Python number, which on a GPU torch does by its reciprocal."""
    if x.dim() not in (2, 3) or min(block) <= 0 or (fp4 and x.shape[-1] % 2):
        raise InvalidArgumentError(
            f"x has shape {list(x.shape)} and the block is {block}, but x must have 2 or 3 axes, "
            "for FP4 an even last one, and the block positive sides"
        )
    if packed and not use_ue8m0:
        raise InvalidArgumentError("use_packed_ue8m0 is set, but use_ue8m0 is not")
    *batch, rows, k = x.shape
    data = x.new_empty(*batch, rows, k // 2 if fp4 else k, dtype=torch.int8 if fp4 else torch.float8_e4m3fn)
    extents = ceil_div(rows, block[0]), ceil_div(k, block[1] * (4 if packed else 1))
    scales = x.new_empty(*batch, *extents, dtype=torch.int32 if packed else torch.float32)
    quantize(
        x,
        Operand(data, scales, *block),
        power_of_two_scales=use_ue8m0,
        least_magnitude=_LEAST_MAGNITUDE,
        scale_by_reciprocal=x.is_cuda and not divides_exactly,
        options=_settings.options,
    )
    if packed and (count := ceil_div(k, block[1])) % 4:
        scales.view(torch.uint8)[..., count:] = _UE8M0_OF_ONE
    return data, scales


def _cast_back(data: Any, shape: Sequence[int], sf: Any, gran_k: int) -> Any:
    if sf.dtype == torch.int32:
        sf = unpack_ue8m0_from_int(sf)[..., : ceil_div(shape[-1], gran_k)]
    if sf.dim() == 1 and len(shape) == 2:
        sf, gran_k = (sf[:, None], max(shape[1], 1)) if len(sf) == shape[0] else (sf[None], gran_k)
    return dequantize(Operand(data, sf, 1, gran_k), sf.new_empty(shape, dtype=torch.float32), options=_settings.options)
