"""Random weights in every format, and quantised activations, as NumPy knows them."""

import numpy as np

from ferrogemm import DType, Operand

from .formats import E2M1_VALUES, E4M3_VALUES, decode, dequantize, encode, encode_gguf
from .memory import Placed, padded, row_major
from .products import GGUF_KERNELS, cdiv

# The data's type, the block, and the activations' block along K.
WEIGHT_FORMATS = {
    "fp8": (DType.E4M3, (128, 128), 128),
    "fp8_32": (DType.E4M3, (32, 32), 32),
    "fp8_rows": (DType.E4M3, (1, 128), 128),
    "fp4": (DType.E2M1, (1, 32), 128),
    "bf16": (DType.BF16, (1, 128), None),
}
FP16_FORMAT = {"fp16": (DType.F16, (1, 128), None)}
# These need a K that 32 divides.
GGUF_FORMATS = {name: (dtype, (1, 32), None) for name, dtype in GGUF_KERNELS.items()}
# By the end of the kernels' names: the weights, and the activations' block along K.
WEIGHTS_OF_KERNELS = {
    "": ("fp8", 128),
    "scales32x32": ("fp8_32", 32),
    "fp4": ("fp4", 128),
    "fp4x32": ("fp4", 32),
    "16bit": ("bf16", 0),
}


def rounded(values, dtype):
    return decode(encode(values, dtype), dtype).astype(np.float64)


def floats(device, values, dtype=DType.F32, layout=row_major):
    return Placed(device, encode(np.asarray(values), dtype), dtype, layout)


def blank(device, shape, dtype=DType.F32):
    placed = Placed(device, np.zeros(shape, f"u{dtype.bits // 8}"), dtype)
    placed.poison()
    return placed


def through_e4m3(values, block_k, power_of_two=False, nudge=1):
    """What is left of the rows after quantising. A `nudge` near 1 shows which values could round another way."""
    *front, k = values.shape
    blocks = np.pad(values, [(0, 0)] * len(front) + [(0, -k % block_k)]).reshape(*front, cdiv(k, block_k), block_k)
    # In FP32, as documented: 16-bit values often lie midway between two codes.
    blocks = blocks.astype(np.float32)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True) / np.float32(448), np.float32(2.0**-126))
    scales = 2 ** np.ceil(np.log2(scales)) if power_of_two else scales
    scaled = (blocks * (1 / scales)).astype(np.float64) * nudge
    steps = 2 ** (np.floor(np.log2(np.maximum(np.abs(scaled), E4M3_VALUES[8]))) - 3)
    return (np.round(scaled / steps) * steps * scales).reshape(*front, cdiv(k, block_k) * block_k)[..., :k]


class Weights:
    """Small integers or FP4 codes, times powers of two from `exponents`."""

    def __init__(self, device, name, shape, exponents=(-6, -3), scale_type=DType.UE8M0, layouts=(), seed=()):
        random = np.random.default_rng([*shape, *seed])
        dtype, block, self.block_k = (WEIGHT_FORMATS | GGUF_FORMATS | FP16_FORMAT)[name]
        self.dtype = dtype
        data_layout, scale_layout = layouts or (padded(16), row_major)
        scales = 2.0 ** random.integers(*exponents, (*shape[:-2], *map(cdiv, shape[-2:], block)))
        self.scales = floats(device, scales, scale_type, scale_layout)
        elements = random.choice(E2M1_VALUES, shape) if name.endswith("fp4") else random.integers(-3, 4, shape)
        self.values = dequantize(elements, scales, *block)
        if name in GGUF_FORMATS:
            self.data = Placed(device, encode_gguf(elements, scales, dtype), dtype)
        else:
            self.data = floats(device, elements if self.block_k else self.values, dtype, data_layout)
        self.operand = Operand(self.data.tensor, self.scales.tensor, *block) if self.block_k else self.data.tensor

    def inputs(self, values, block_k=0, power_of_two=False, nudge=1):
        """The values as they meet these weights."""
        if not self.block_k:
            return rounded(values * nudge, DType.F16 if self.dtype == DType.F16 else DType.BF16)
        return through_e4m3(values, block_k or self.block_k, power_of_two, nudge)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)
