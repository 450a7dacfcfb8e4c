"""Quantisers, their inverse and scale conversion, bit for bit against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.formats import E4M3_VALUES, decode, encode
from support.layers import blank, floats
from support.memory import Placed, aligned_column_major, backwards, column_major, padded, row_major, transposed
from support.quantized import Quantized, random_values

import ferrogemm
from ferrogemm import DType, InvalidArgumentError, Operand, Options, Tensor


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


@pytest.mark.parametrize("block", [(128, 128), (128, 1)])
@pytest.mark.parametrize("source", [DType.BF16, DType.F16, DType.F32])
@pytest.mark.parametrize("codes_layout", [padded(16, 16), transposed])
@pytest.mark.parametrize("scale_type", [DType.F32, DType.UE8M0X4])
def test_tall_blocks_in_one_pass(device, block, source, codes_layout, scale_type):
    for shape, budget in [((1, 16), 0), ((2, 277, 400), 1), ((256, 640), 0)]:
        values = random_values(*shape) * np.linspace(0.01, 1, shape[-1])
        quantized = Quantized(device, values, block, source=source, scale_type=scale_type, codes_layout=codes_layout)
        quantized.check(options=Options(sm_budget=budget))
        assert not ferrogemm.explain_quantize(quantized.input.tensor, quantized.operand).slow


def test_odd_sizes(device):
    Quantized(device, random_values(7, 131), (2, 5)).check()


@pytest.mark.parametrize("block", [(1, 128), (2, 128), (128, 128)])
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
    for block, slow in [((1, 128), False), ((128, 128), False), ((32, 32), True)]:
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
