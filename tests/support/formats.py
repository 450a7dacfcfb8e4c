"""Number formats in NumPy, written apart from the library's own."""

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
GGUF_BYTES = {DType.GGUF_Q8_0: 34, DType.GGUF_Q4_0: 18, DType.GGUF_MXFP4: 17}
_E4M3_OF_INTEGER = np.array([np.flatnonzero(value == E4M3_VALUES)[0] for value in range(-16, 17)], np.uint8)


def encode(values, dtype):
    """The bits of `values`. E4M3 takes integers up to 16, E2M1 its own values, UE8M0 powers of two; others round."""
    values = np.asarray(values)
    if dtype == DType.E4M3:
        return _E4M3_OF_INTEGER[values.astype(np.int8) + 16]
    if dtype == DType.E2M1:
        codes = (np.searchsorted(E2M1_VALUES[:8], np.abs(values)) + 8 * np.signbit(values)).astype(np.uint8)
        return codes[..., ::2] | codes[..., 1::2] << 4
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


def encode_gguf(codes, scales, dtype):
    """Rows of bytes, from integers or MXFP4's values, and a scale for each 32."""
    blocks = codes.reshape(*scales.shape, 32)
    if dtype == DType.GGUF_Q8_0:
        parts = scales.astype(np.float16)[..., None].view(np.uint8), blocks.astype(np.int8).view(np.uint8)
    elif dtype == DType.GGUF_Q4_0:
        nibbles = (blocks + 8).astype(np.uint8)
        parts = scales.astype(np.float16)[..., None].view(np.uint8), nibbles[..., :16] | nibbles[..., 16:] << 4
    else:
        in_pairs = blocks[..., np.arange(32).reshape(2, 16).T.ravel()]
        parts = encode(scales, DType.UE8M0)[..., None], encode(in_pairs, DType.E2M1)
    return np.concatenate(parts, -1).reshape(*codes.shape[:-1], scales.shape[-1] * GGUF_BYTES[dtype])


def decode(bits, dtype):
    """The values of an output."""
    if dtype == DType.BF16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float32 if dtype == DType.F32 else np.float16).astype(np.float32)


def dequantize(values, scales, block_rows, block_k=128):
    rows, k = values.shape[-2:]
    return values * np.repeat(np.repeat(scales, block_rows, -2)[..., :rows, :], block_k, -1)[..., :k]
