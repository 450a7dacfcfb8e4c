"""Random weights in every format, and quantised activations, as NumPy knows them."""

import numpy as np

from ferrogemm import WHOLE, DType, Operand

from .formats import E2M1_VALUES, E4M3_VALUES, GGUF_VALUES, decode, dequantize, encode, random_gguf
from .memory import Placed, padded, row_major
from .products import GGUF_KERNELS, WEIGHT_ONLY, cdiv, scale_type_for

# The data's type, the block, and the activations' block along K.
WEIGHT_FORMATS = {
    "fp8": (DType.E4M3, (128, 128), 128),
    "fp8_32": (DType.E4M3, (32, 32), 32),
    "fp8_rows": (DType.E4M3, (1, 128), 128),
    "fp8_channels": (DType.E4M3, (1, WHOLE), 128),
    "fp4": (DType.E2M1, (1, 32), 128),
    "bf16": (DType.BF16, (1, 128), None),
}
FP16_FORMAT = {"fp16": (DType.F16, (1, 128), None)}
# These need a K that 32 divides.
GGUF_FORMATS = {name: (dtype, (1, 32), None) for name, dtype in GGUF_KERNELS.items() if GGUF_VALUES[dtype] == 32}
# And these one that 8 divides.
CODE_FORMATS = {name: (dtype, block, None) for name, (dtype, block, _) in WEIGHT_ONLY.items()}
# By the end of the kernels' names: the weights, and the activations' block along K.
WEIGHTS_OF_KERNELS = {
    "": ("fp8", 128),
    "scales32x32": ("fp8_32", 32),
    "fp4": ("fp4", 128),
    "fp4x32": ("fp4", 32),
    "16bit": ("bf16", 0),
} | {name: (name, 0) for name in (*WEIGHT_ONLY, *GGUF_KERNELS)}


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
        known = WEIGHT_FORMATS | FP16_FORMAT | CODE_FORMATS
        dtype, block, self.block_k = known.get(name) or (GGUF_KERNELS[name], (1, 32), None)
        self.dtype, scale_type = dtype, scale_type_for(name, scale_type)
        data_layout, scale_layout = layouts or (padded(16), row_major)
        if name in GGUF_KERNELS:
            stored, self.values = random_gguf(random, dtype, shape, [each - 4 for each in exponents])
            self.data = Placed(device, stored, dtype)
            self.operand = self.data.tensor
            return
        scales = 2.0 ** random.integers(*exponents, (*shape[:-2], *map(cdiv, shape[-2:], block)))
        elements = random.choice(E2M1_VALUES, shape) if dtype == DType.E2M1 else random.integers(-3, 4, shape)
        self.values = dequantize(elements, scales, block[0], min(block[1], max(shape[-1], 1)))
        is_scaled, factor = (
            self.block_k or name in CODE_FORMATS,
            2.0 ** exponents[0] if name in ("mxfp4", "nvfp4") else 1,
        )
        self.scales = floats(device, scales / factor, scale_type, scale_layout)
        self.data = floats(device, elements if is_scaled else self.values, dtype, data_layout)
        self.operand = Operand(self.data.tensor, self.scales.tensor, *block) if is_scaled else self.data.tensor
        if factor != 1:
            # With these, FP4 weights meet BF16 tokens.
            self.global_scales = floats(device, [factor])
            self.operand = self.operand._replace(global_scales=self.global_scales.tensor)

    def inputs(self, values, block_k=0, power_of_two=False, nudge=1):
        """The values as they meet these weights."""
        if not self.block_k:
            return rounded(values * nudge, DType.F16 if self.dtype == DType.F16 else DType.BF16)
        return through_e4m3(values, block_k or self.block_k, power_of_two, nudge)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)
