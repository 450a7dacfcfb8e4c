"""Values to quantise, and the bits that NumPy gives them."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Operand

from .formats import E4M3_VALUES, decode, encode
from .memory import Placed, aligned_column_major, row_major
from .products import cdiv

MAGNITUDES = {DType.E4M3: E4M3_VALUES[:127], DType.E2M1: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])}


def spread(scales, block, shape):
    return np.repeat(np.repeat(scales, block[0], -2), block[1], -1)[..., : shape[-2], : shape[-1]]


def reference(values, block, codes, power_of_two):
    """The scales, and the values of the codes."""
    *batch, rows, k = values.shape
    grown = np.pad(np.abs(values), [(0, 0)] * len(batch) + [(0, -rows % block[0]), (0, -k % block[1])])
    largest = grown.reshape(*batch, -1, block[0], cdiv(k, block[1]), block[1]).max((-3, -1))
    magnitudes = MAGNITUDES[codes]
    scales = np.maximum(largest / np.float32(magnitudes[-1]), np.float32(2.0**-126))
    if power_of_two:
        scales = (2.0 ** np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    scaled = values * spread(np.float32(1) / scales, block, values.shape)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(scaled), side) for side in ("left", "right"))
    return scales, np.copysign(magnitudes[np.where(down % 2 == 1, up, down)], scaled).astype(np.float32)


class Quantized:
    def __init__(
        self,
        device,
        values,
        block=(1, 128),
        *,
        source=DType.BF16,
        codes=DType.E4M3,
        scale_type=DType.F32,
        layout=row_major,
        codes_layout=row_major,
    ):
        self.device, self.block, self.codes, self.scale_type = device, block, codes, scale_type
        self.input = Placed(device, encode(values, source), source, layout)
        self.values = decode(self.input.bits(), source)
        *batch, rows, k = self.values.shape
        self.data = Placed(device, np.zeros((*batch, rows, k * codes.bits // 8), np.uint8), codes, codes_layout)
        blank = np.ones((*batch, cdiv(rows, block[0]), cdiv(k, block[1])))
        self.scales = Placed(
            device, encode(blank, scale_type), scale_type, row_major if rows % 2 else aligned_column_major
        )
        self.data.poison(), self.scales.poison()
        self.operand = Operand(self.data.tensor, self.scales.tensor, *block)

    def restored(self, dtype=DType.F32, layout=row_major):
        output = Placed(self.device, encode(np.zeros(self.values.shape), dtype), dtype, layout)
        ferrogemm.dequantize(self.operand, output.tensor)
        return output.values()

    def check(self, power_of_two=False, **keywords):
        ferrogemm.quantize(self.input.tensor, self.operand, power_of_two_scales=power_of_two, **keywords)
        self.verify(power_of_two)

    def verify(self, power_of_two=False):
        scales, code_values = reference(
            self.values, self.block, self.codes, power_of_two or self.scale_type != DType.F32
        )
        expected = encode(scales, self.scale_type)
        if self.scale_type == DType.UE8M0X4:
            expected.view(np.uint8)[..., scales.shape[-1] :] = 0
        np.testing.assert_array_equal(self.scales.bits(), expected)
        bits = self.data.bits()
        if self.codes == DType.E2M1:
            nibbles = np.stack((bits & 15, bits >> 4), -1).reshape(self.values.shape)
            assert not (nibbles == 8).any()
            np.testing.assert_array_equal(
                MAGNITUDES[DType.E2M1][nibbles & 7] * np.where(nibbles & 8, -1, 1), code_values
            )
        else:
            np.testing.assert_array_equal(E4M3_VALUES[bits], code_values)
        np.testing.assert_array_equal(self.restored(), code_values * spread(scales, self.block, self.values.shape))


def random_values(*shape):
    random = np.random.default_rng(shape)
    return random.normal(size=shape) * 10.0 ** random.integers(-12, 3, (*shape[:-1], 1))
