"""Quantisers, their inverse and scale conversion, bit for bit against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.formats import E4M3_VALUES, decode, encode
from support.layers import blank, floats
from support.memory import Placed, aligned_column_major, backwards, column_major, padded, row_major
from support.products import cdiv

import ferrogemm
from ferrogemm import DType, InvalidArgumentError, Operand, Options, Tensor

MAGNITUDES = {DType.E4M3: E4M3_VALUES[:127], DType.E2M1: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])}


def spread(scales, block, shape):
    return np.repeat(np.repeat(scales, block[0], -2), block[1], -1)[..., : shape[-2], : shape[-1]]


def reference(values, block, codes, power_of_two):
    """The scales, and the values of the codes."""
    *batch, rows, k = values.shape
    grown = np.pad(np.abs(values), [(0, 0)] * len(batch) + [(0, -rows % block[0]), (0, -k % block[1])])
    largest = grown.reshape(*batch, -1, block[0], cdiv(k, block[1]), block[1]).max((-3, -1))
    magnitudes = MAGNITUDES[codes]
    scales = np.maximum(largest, np.float32(1e-4)) / np.float32(magnitudes[-1])
    if power_of_two:
        scales = (2.0 ** np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    scaled = values * spread(np.float32(1) / scales, block, values.shape)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(scaled), side) for side in ("left", "right"))
    return scales, np.copysign(magnitudes[np.where((down % 2 == 1) & (codes == DType.E4M3), up, down)], scaled).astype(
        np.float32
    )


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
    ):
        self.device, self.block, self.codes, self.scale_type = device, block, codes, scale_type
        self.input = Placed(device, encode(values, source), source, layout)
        self.values = decode(self.input.bits(), source)
        *batch, rows, k = self.values.shape
        self.data = Placed(device, np.zeros((*batch, rows, k * codes.bits // 8), np.uint8), codes)
        blank = np.ones((*batch, cdiv(rows, block[0]), cdiv(k, block[1])))
        self.scales = Placed(
            device, encode(blank, scale_type), scale_type, row_major if rows % 2 else aligned_column_major
        )
        self.data.poison(), self.scales.poison()
        self.operand = Operand(
            replace(self.data.tensor, shape=self.values.shape, strides=None), self.scales.tensor, *block
        )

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
    return random.normal(size=shape) * 10.0 ** random.integers(-6, 3, (*shape[:-1], 1))


@pytest.mark.parametrize(
    "block", [(1, 128), (1, 32), (1, 16), (1, 512), (1, 48), (1, 1000), (128, 128), (32, 32), (128, 1), (3, 6)]
)
@pytest.mark.parametrize("codes", [DType.E4M3, DType.E2M1])
@pytest.mark.parametrize("scale_type", [DType.F32, DType.UE8M0, DType.UE8M0X4])
def test_blocks(device, block, codes, scale_type):
    for shape in [(130, 688), (2, 5, 262)]:
        Quantized(device, random_values(*shape), block, codes=codes, scale_type=scale_type).check()


@pytest.mark.parametrize("source", [DType.BF16, DType.F16, DType.F32])
@pytest.mark.parametrize("layout", [row_major, padded(8, 8), column_major, backwards])
def test_sources(device, source, layout):
    quantized = Quantized(device, random_values(2, 33, 384), source=source, layout=layout)
    quantized.check(power_of_two=True, options=Options(sm_budget=1, dependent_launch=True))
    quantized.check()
    assert np.array_equal(quantized.restored(source, layout), decode(encode(quantized.restored(), source), source))


def test_odd_sizes(device):
    Quantized(device, random_values(7, 131), (2, 5)).check()


@pytest.mark.parametrize("block", [(1, 128), (2, 128)])
@pytest.mark.parametrize("codes", [DType.E4M3, DType.E2M1])
@pytest.mark.parametrize("scale_type", [DType.F32, DType.UE8M0])
def test_zeros_nan_and_infinity(device, block, codes, scale_type):
    values = np.zeros((2, 512))
    values[:, 130], values[:, 300], values[:, 400] = np.nan, -np.inf, 1
    quantized = Quantized(device, values, block, source=DType.F32, codes=codes, scale_type=scale_type)
    ferrogemm.quantize(quantized.input.tensor, quantized.operand)
    restored = quantized.restored()
    assert (restored[:, :128] == 0).all()
    assert np.isnan(restored[:, 128:384]).all()
    assert np.allclose(restored[:, 384:], values[:, 384:])


def test_the_float_just_above_a_power_of_two_rounds_up(device):
    values = np.full((2, 128), 448 * 1024, np.float32)
    values[1] = np.nextafter(values[1], np.float32(np.inf))
    quantized = Quantized(device, values, source=DType.F32)
    ferrogemm.quantize(quantized.input.tensor, quantized.operand, power_of_two_scales=True)
    assert quantized.scales.values().tolist() == [[1024], [2048]]


def test_converting_scales(device):
    scales = 2.0 ** np.random.default_rng(9).integers(-127, 128, (2, 3, 7))
    source = Placed(device, encode(scales, DType.F32), DType.F32, backwards)
    packed = Placed(device, np.zeros((2, 5, 2), np.uint32), DType.UE8M0X4, aligned_column_major)
    unpacked = Placed(device, np.zeros((2, 5, 7), np.uint32), DType.F32)
    packed.poison()
    ferrogemm.convert_scales(source.tensor, packed.tensor, repeat_rows=2)
    ferrogemm.convert_scales(packed.tensor, unpacked.tensor)
    assert np.array_equal(unpacked.values(), np.repeat(scales, 2, 1)[:, :5])
    assert (packed.bits()[..., 1] >> 24 == 0).all()


def test_packing_what_is_no_power_of_two_gives_nan(device):
    source = Placed(device, encode([[0.3, 1, -2, 0]], DType.F32), DType.F32)
    packed = Placed(device, np.zeros((1, 1), np.uint32), DType.UE8M0X4)
    ferrogemm.convert_scales(source.tensor, packed.tensor)
    assert packed.bits().view(np.uint8).tolist() == [[255, 127, 255, 0]]


def test_bad_arguments(device):
    quantized = Quantized(device, random_values(4, 256))
    values, (data, scales, *_) = quantized.input.tensor, quantized.operand
    for output, message in [
        ((replace(data, shape=(4, 128)), scales), r"output.data has shape \[4, 128\], but values has \[4, 256\]"),
        (Operand(data, scales, 1, 32), r"output.scales has shape \[4, 2\], .* 1x32 blocks needs \[4, 8\]"),
        ((replace(data, address=values.address), scales), "output.data overlaps values"),
        ((data, replace(scales, address=0)), "output.scales is a null pointer"),
        ((data, replace(scales, strides=(0, 1))), "overlap each other"),
        ((replace(data, dtype=DType.E2M1, strides=(257, 1)), scales), "whole, contiguous bytes"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.quantize(values, output)
    with pytest.raises(InvalidArgumentError, match="does not fit an input"):
        ferrogemm.convert_scales(values, scales)
    assert quantized.data.is_untouched()
    assert quantized.scales.is_untouched()


def test_explain_tells_one_pass_from_two():
    h100 = ferrogemm.Context.model("h100", path="hopper")
    for block, slow in [((1, 128), False), ((128, 128), True)]:
        quantized = Quantized(ferrogemm.CPU, np.zeros((1, 128)), block)
        assert ferrogemm.explain_quantize(quantized.input.tensor, quantized.operand, context=h100).slow == slow


def test_the_first_call_can_be_captured(gpu):
    quantized, stream = Quantized(gpu, random_values(9, 256)), cuda.new_stream()
    with cuda.capture(stream) as replay:
        ferrogemm.quantize(
            quantized.input.tensor, quantized.operand, stream=stream, context=ferrogemm.Context.cuda(gpu)
        )
    replay()
    quantized.verify()


@pytest.mark.parametrize("block_rows", [1, 128])
def test_offsets_past_four_gibibytes(gpu, block_rows):
    rows, k = 524416, 4096
    scale_shape = (rows // block_rows, k // 128)
    with (
        cuda.filled(2 * rows * k, 0) as values,
        cuda.filled(rows * k, 0xFF) as data,
        cuda.filled(4 * rows * k // 128, 0) as scales,
    ):
        cuda.fill(values + 2 * (rows - 1) * k, 2 * k, 0x40)
        output = Operand(
            Tensor(data, DType.E4M3, (rows, k), device=gpu),
            Tensor(scales, DType.F32, scale_shape, device=gpu),
            block_rows,
        )
        ferrogemm.quantize(Tensor(values, DType.BF16, (rows, k), device=gpu), output)
        last_rows = cuda.download(np.empty((2, k), np.uint8), data + (rows - 2) * k)
    assert (E4M3_VALUES[last_rows] == [[0], [448]]).all()


def test_every_code_dequantises_to_its_own_bits(device):
    codes, scale = Placed(device, np.arange(256, dtype=np.uint8)[None], DType.E4M3), floats(device, [[1]])
    values, exists = blank(device, (1, 256)), ~np.isnan(E4M3_VALUES)
    ferrogemm.dequantize(Operand(codes.tensor, scale.tensor, 1, 256), values.tensor)
    assert np.array_equal(values.bits()[0, exists], encode(E4M3_VALUES[exists], DType.F32))
    assert np.isnan(values.values()[0, ~exists]).all()
