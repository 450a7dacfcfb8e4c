"""Ways in which libraries of this kind have given wrong numbers: scales, rounding, dead rows, shapes and offsets."""

import ctypes
import itertools
import mmap
from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.formats import E4M3_VALUES, decode, dequantize, encode
from support.memory import padded
from support.products import Product

import ferrogemm
from ferrogemm import CPU, DType, Tensor

FP32_OUT = {"d": DType.F32}
E4M3_ONE, E4M3_NAN = 0x38, 0x7F
BOTH_TUNED_FAMILIES = [4, 256]


@pytest.mark.parametrize("m", BOTH_TUNED_FAMILIES)
@pytest.mark.parametrize(
    ("k", "scales", "expected"),
    [
        (128, {"a_scales": 1.5}, 192),
        (512, {"b_scales": [0.3, 1, 1, 1]}, 422.4),
        (640, {"b_scales": [1, 2, 3, 4, 5]}, 1920),
    ],
)
def test_scales_are_used_as_given(device, m, k, scales, expected):
    np.testing.assert_allclose(Product.of_ones(device, m, 256, k, scales, types=FP32_OUT).run(), expected, rtol=2e-7)


def test_weights_are_not_requantised(device):
    blocks = np.random.default_rng(3).normal(size=(4, 128, 16, 128))
    scales = (np.abs(blocks).max((1, 3), keepdims=True) / 448).astype(np.float32)
    scaled, scales = (blocks / scales).reshape(512, 2048), scales[:, 0, :, 0]
    codes = np.searchsorted(E4M3_VALUES[:126], np.abs(scaled)) + 128 * (scaled < 0)
    # Each token picks out one weight, so the tensor cores have nothing to round.
    product = Product.of_ones(device, 16, 512, 2048, {"a": np.eye(2048)[5::128], "b_scales": scales}, types=FP32_OUT)
    product.placed["b"].write(codes)
    np.testing.assert_allclose(product.run(), dequantize(E4M3_VALUES[codes], scales, 128)[:, 5::128].T, rtol=2e-7)


@pytest.mark.parametrize("m", BOTH_TUNED_FAMILIES)
@pytest.mark.parametrize("k", [128, 72])
@pytest.mark.parametrize(("dtype", "spread"), [(DType.UE8M0, 1), (DType.UE8M0X4, 0x01010101)])
def test_the_ends_of_the_ue8m0_range(device, m, k, dtype, spread):
    product = Product.of_ones(device, m, 8, k, {"b_scales": 2.0**100}, types=FP32_OUT | {"a_scales": dtype})
    for code, expected in [(0, k * 2.0**-27), (1, k * 2.0**-26), (255, np.nan)]:
        product.placed["a_scales"].write(code * spread)
        np.testing.assert_array_equal(product.run(), expected)


@pytest.mark.parametrize("m", BOTH_TUNED_FAMILIES)
def test_small_terms_survive_a_large_one(device, m):
    product = Product.of_ones(device, m, 128, 8192, types=FP32_OUT)
    sixteen, quarter = 0x58, 0x28
    for side in "ab":
        product.placed[side].write(np.where(np.arange(8192) < 128, sixteen, quarter))
    assert (product.run() == 33272).all()


@pytest.mark.parametrize("k", [1024, 360])
def test_a_row_of_garbage_stays_in_its_row(device, k):
    product = Product(device, 8, 200, k)
    clean, is_last = product.run(), np.arange(8)[:, None] == 7
    product.placed["a"].write(np.where(is_last, E4M3_NAN, product.placed["a"].bits()))
    product.placed["a_scales"].write(encode(np.where(is_last, 3e38, product.values["a_scales"]), DType.F32))
    dirty = product.run()
    assert np.array_equal(dirty[:7], clean[:7])
    assert np.isnan(dirty[7]).all()


def test_a_nan_scale_stays_in_its_batch(device):
    product = Product.of_ones(device, 128, 128, 256, {"b_scales": [[[np.nan]], [[1]]]}, batch=(2,))
    found = product.run()
    assert np.isnan(found[0]).all()
    assert (found[1] == 256).all()


@pytest.mark.parametrize(
    "size",
    [
        (576, 16, 7168),
        (128, 7168, 1152),
        (1536, 256, 2048),
        *itertools.product((1, 83), (576, 2112), [1024]),
        *itertools.product((1, 3, 133), [128], [384]),
    ],
)
def test_shapes_that_others_reject(device, size):
    assert (Product.of_ones(device, *size).run() == size[2]).all()


def test_a_store_stops_at_the_end_of_its_row(device):
    product = Product.of_ones(device, 4, 33, 64, {"a": np.tile([[1], [2], [4], [8]], 64)})
    assert (product.run() == [[64], [128], [256], [512]]).all()


def test_a_slice_of_columns(device):
    Product(device, 20, 64, 128, layouts={"a": padded(256)}, offsets={"a": 8}).check()


def test_empty_tensors_may_be_null(device):
    arguments = Product(device, 0, 64, 256).arguments()
    a = [replace(tensor, address=0) for tensor in arguments["a"][:2]]
    d = replace(arguments["d"], address=0)
    assert ferrogemm.gemm(a, arguments["b"], d) is d


def test_every_pair_of_data_types_is_right_or_refused(device):
    product = Product.of_ones(device, 4, 8, 256)
    for a_type, b_type in itertools.product(DType, DType):
        arguments = product.arguments()
        for side, dtype in (("a", a_type), ("b", b_type)):
            arguments[side] = replace(arguments[side].data, dtype=dtype), arguments[side].scales
        if a_type == b_type == DType.E4M3:
            ferrogemm.gemm(**arguments)
            product.verify()
        else:
            # These are types that weights can have, but not with these scales.
            has_other_blocks = a_type == DType.E4M3 and b_type in (DType.E2M1, DType.I8, DType.U4X8, DType.U8X4)
            has_other_blocks |= a_type == DType.E2M1 and b_type in (DType.E2M1, DType.E4M3)
            words = r"in 1x\d+ blocks" if has_other_blocks else r"[ab]\.data has type"
            with pytest.raises((ferrogemm.InvalidArgumentError, ferrogemm.UnsupportedError), match=words):
                ferrogemm.gemm(**arguments)


def test_a_row_has_the_same_bits_in_any_batch(device):
    random, k = np.random.default_rng(4), 7168
    rows = 4096 if device != CPU else 300
    product = Product.of_ones(device, rows, 128, k, types=FP32_OUT)
    for side in "ab":
        product.placed[side].write(random.integers(0, 256, product.values[side].shape, np.uint8) & 0xF7)
        product.placed[f"{side}_scales"].write(encode(random.random(product.values[f"{side}_scales"].shape), DType.F32))
    everything, arguments = product.run(batch_invariant=True), product.arguments()
    assert np.isfinite(everything).all()
    for m, budget in itertools.product((1, 31, 32, 129), (0, 7)):
        a, a_scales, d = (
            replace(tensor, shape=(m, tensor.shape[1])) for tensor in (*arguments["a"][:2], arguments["d"])
        )
        product.d.poison()
        ferrogemm.gemm(
            (a, a_scales), arguments["b"], d, options=ferrogemm.Options(batch_invariant=True, sm_budget=budget)
        )
        assert np.array_equal(product.d.values()[:m], everything[:m])


def test_one_row_takes_the_path_of_many_when_batch_invariant(gpu, gpu_path):
    product = Product(gpu, 1, 64, 360, layouts={"b": padded(16)})
    assert (product.explain().path, product.explain(batch_invariant=True).path) == (
        gpu_path,
        "portable16" if gpu_path == "portable16" else "portable",
    )


def test_host_offsets_past_four_gibibytes():
    product, pitch = Product(CPU, 2, 8, 128), 1 << 32
    with mmap.mmap(-1, pitch + 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as sparse:
        address = ctypes.addressof(ctypes.c_char.from_buffer(sparse))
        ferrogemm.gemm(**product.arguments() | {"d": Tensor(address, DType.BF16, (2, 8), (pitch // 2, 1))})
        found = np.frombuffer(sparse[:16] + sparse[pitch : pitch + 16], np.uint16).reshape(2, 8)
    assert np.array_equal(decode(found, DType.BF16), product.expected())


@pytest.mark.parametrize("kernel", [None, "narrow_32x64", "portable_32x128"])
@pytest.mark.parametrize(("batches", "m", "n", "k"), [(1, 524416, 4096, 128), (65, 8, 8192, 8192)])
def test_device_offsets_past_four_gibibytes(gpu, kernel, batches, m, n, k):
    with (
        cuda.filled(batches * m * k, E4M3_ONE) as a,
        cuda.filled(batches * n * k, 0) as b,
        cuda.filled(2 * batches * m * n, 0xFF) as d,
    ):
        cuda.fill(b + (batches - 1) * n * k, n * k, E4M3_ONE)
        one = Product.of_ones(gpu, 1, 1, 1).placed["a_scales"]
        a_scales, b_scales = (
            replace(one.tensor, shape=(batches, rows, k // 128), strides=(0, 0, 0)) for rows in (m, n // 128)
        )
        ferrogemm.gemm(
            (Tensor(a, DType.E4M3, (batches, m, k), device=gpu), a_scales),
            (Tensor(b, DType.E4M3, (batches, n, k), device=gpu), b_scales),
            Tensor(d, DType.BF16, (batches, m, n), device=gpu),
            options=ferrogemm.Options(kernel=kernel),
        )
        last_row = cuda.download(np.empty(n, np.uint16), d + 2 * (batches * m - 1) * n)
    assert (decode(last_row, DType.BF16) == k).all()
