"""Number formats in NumPy, written apart from the library's own."""

import gguf
import numpy as np

from ferrogemm import DType

E4M3_VALUES = np.array(
    [
        sign * (np.nan if code == 127 else (code % 8 / 8 + (code >= 8)) * 2.0 ** (max(code // 8, 1) - 7))
        for sign in (1, -1)
        for code in range(128)
    ]
)
E2M1_VALUES = np.array([sign * value for sign in (1, -1) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
GGUF_KINDS = {dtype: gguf.GGMLQuantizationType[dtype.name[5:]] for dtype in DType if dtype.name.startswith("GGUF_")}
GGUF_VALUES, GGUF_BYTES = (
    {dtype: gguf.GGML_QUANT_SIZES[kind][i] for dtype, kind in GGUF_KINDS.items()} for i in (0, 1)
)
# Where a block's FP16 numbers lie, and masks for some bytes that keep its integers below 256.
_GGUF_FIELDS = {
    DType.GGUF_Q4_1: ([0, 2], {}),
    DType.GGUF_Q5_1: ([0, 2], {}),
    DType.GGUF_Q2_K: ([80, 82], {}),
    DType.GGUF_Q3_K: ([108], {}),
    DType.GGUF_Q4_K: ([0, 2], {range(4, 8): 0x0F}),
    DType.GGUF_Q5_K: ([0, 2], {range(4, 8): 0x07, range(12, 16): 0xF7}),
    DType.GGUF_Q6_K: ([208], {range(192, 208): 0x07}),
    DType.GGUF_IQ4_XS: ([0], {range(4, 8): 0x11}),
    DType.GGUF_IQ2_XXS: ([0], {range(9, 66, 8): 0x1F}),
}
_E4M3_OF_INTEGER = np.array([np.flatnonzero(value == E4M3_VALUES)[0] for value in range(-16, 17)], np.uint8)


def encode(values, dtype):
    """The bits of `values`. E4M3 and the integer types take small integers, E2M1 its own values,
    UE8M0 powers of two; others round."""
    values = np.asarray(values)
    if dtype == DType.E4M3:
        return _E4M3_OF_INTEGER[values.astype(np.int8) + 16]
    if dtype == DType.E2M1:
        codes = (np.searchsorted(E2M1_VALUES[:8], np.abs(values)) + 8 * np.signbit(values)).astype(np.uint8)
        return codes[..., ::2] | codes[..., 1::2] << 4
    if dtype == DType.I8:
        return values.astype(np.int8).view(np.uint8)
    if dtype == DType.U4X8:
        return in_words(values + 8, dtype)
    if dtype == DType.UE8M0:
        return (np.log2(values) + 127).astype(np.uint8)
    if dtype == DType.UE8M0X4:
        padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 4)]
        return np.ascontiguousarray(np.pad(encode(values, DType.UE8M0), padding, constant_values=255)).view(np.uint32)
    if dtype == DType.F16:
        with np.errstate(over="ignore"):
            return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32).view(np.uint32)
    return bits if dtype == DType.F32 else ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def in_words(codes, dtype, axis=-1, order=range(8)):
    count = {DType.U4X8: 8, DType.U8X4: 4}[dtype]
    codes = np.moveaxis(codes, axis, -1).astype(np.int64)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    words = sum(codes[..., index::count] << 32 // count * place for place, index in enumerate(order[:count]))
    return np.moveaxis(words.astype(np.uint32), -1, axis)


def random_gguf(random, dtype, shape, exponents):
    """Rows of bytes, and the values that the gguf package reads: small integers times powers of two, exact in BF16."""
    count, (numbers, masks) = np.prod(shape, dtype=int) // GGUF_VALUES[dtype], _GGUF_FIELDS.get(dtype, ([0], {}))
    blocks, scales = (
        random.integers(0, 256, (count, GGUF_BYTES[dtype]), np.uint8),
        2.0 ** random.integers(*exponents, count),
    )
    for places, mask in masks.items():
        blocks[:, places] &= mask
    if dtype == DType.GGUF_IQ4_XS:
        blocks[:, 2:4] = 0xAA
    if dtype == DType.GGUF_MXFP4:
        blocks[:, 0] = encode(scales, DType.UE8M0)
    else:
        signed = (scales * random.choice([-1, 1], count)).astype(np.float16)[:, None].view(np.uint8)
        blocks[:, [at + byte for at in numbers for byte in (0, 1)]] = np.tile(signed, len(numbers))
    values = gguf.dequantize(blocks, GGUF_KINDS[dtype]) if count else np.empty(0)
    stored = blocks.reshape(*shape[:-1], shape[-1] // GGUF_VALUES[dtype] * GGUF_BYTES[dtype])
    return stored, values.reshape(shape).astype(np.float64)


def decode(bits, dtype):
    """The values of an output."""
    if dtype == DType.BF16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float32 if dtype == DType.F32 else np.float16).astype(np.float32)


def dequantize(values, scales, block_rows, block_k=128):
    rows, k = values.shape[-2:]
    return values * np.repeat(np.repeat(scales, block_rows, -2)[..., :rows, :], block_k, -1)[..., :k]
