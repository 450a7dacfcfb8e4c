"""E4M3 tokens times MXFP4 weights."""

from dataclasses import replace

import numpy as np
import pytest
from support.formats import E2M1_VALUES
from support.groups import Grouped, ids_of
from support.layers import Weights, blank, floats
from support.memory import column_major, padded, row_major, transposed
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Packing, UnsupportedError

FP32_OUTPUT = {"d": DType.F32}


@pytest.mark.parametrize("size", [(1, 1, 2), (5, 70, 360), (40, 33, 2880), (16, 300, 1152), (150, 264, 512), (3, 8, 0)])
@pytest.mark.parametrize("token_block", [128, 32])
@pytest.mark.parametrize("scale_type", [DType.UE8M0, DType.UE8M0X4, DType.F32, DType.BF16])
@pytest.mark.parametrize("layout", [row_major, column_major])
def test_dense_products_are_exact(device, size, token_block, scale_type, layout):
    keywords = {"types": FP32_OUTPUT | {"b_scales": scale_type}, "layouts": {"b_scales": layout}}
    Product(device, *size, fp4=True, block_k=token_block, **keywords).check()


@pytest.mark.parametrize("layouts", [{"b": padded(1, 1)}, {"a": transposed}, {"a": padded(16), "d": column_major}])
def test_other_layouts(device, layouts):
    Product(device, 20, 72, 416, batch=(2,), fp4=True, layouts=layouts).check()


@pytest.mark.parametrize("exponents", [(-127, 125), (-127, -116), (-6, 6), (-6, 7), (114, 125)])
@pytest.mark.parametrize("scale_type", [DType.UE8M0, DType.F32])
@pytest.mark.parametrize("token_block", [128, 32])
def test_neighbouring_scales_may_be_any_distance_apart(device, exponents, scale_type, token_block):
    scales = 2.0 ** np.random.default_rng(0).integers(*exponents, (200, 12))
    values = {"a": np.eye(384), "a_scales": 1, "b_scales": scales}
    types = FP32_OUTPUT | {"b_scales": scale_type}
    Product(device, 384, 200, 384, fp4=True, block_k=token_block, values=values, types=types).check()


@pytest.mark.parametrize("kernel", [name for name in PRODUCT_KERNELS if format_of(name).startswith("fp4")])
@pytest.mark.parametrize("fp4", [True, "repacked"])
def test_every_kernel_folds_in_every_way(gpu, kernel, fp4):
    """The stages' scales lie close together, then only within each row, and then not at all."""
    random, keywords = np.random.default_rng(1), KERNEL_FORMATS[format_of(kernel)] | {"fp4": fp4, "types": FP32_OUTPUT}
    exponents = random.integers(0, 12, (300, 25))
    exponents[:, 8:16] += random.integers(-40, 40, (300, 1))
    exponents[:, 16:] += random.integers(-40, 40, (300, 9))
    Product(gpu, 800, 300, 800, values={"a": np.eye(800), "b_scales": 2.0**exponents}, **keywords).check(kernel=kernel)
    for m in (3, 20, 41, 70):
        Product(gpu, m, 264, 1120, **keywords).check(kernel=kernel)


@pytest.mark.parametrize("layout", [padded(16), padded(1, 1)])
@pytest.mark.parametrize("size", [(1, 8, 32), (150, 70, 2880), (3, 0, 64), (3, 8, 0)])
def test_repacked_weights_give_the_same_product(device, layout, size):
    Product(device, *size, batch=(2,), fp4="repacked", layouts={"b": layout}).check()


def test_version_1_of_the_repacked_format_stays_as_it_is(device):
    values = E2M1_VALUES[(np.arange(32) ** 2 // 3 + np.arange(32)) % 16][None]
    plain, scales, stored = (
        floats(device, values, DType.E2M1),
        floats(device, [[1]]),
        blank(device, (1, 16), DType.E4M3),
    )
    output = replace(plain.tensor, address=stored.tensor.address)
    weights = ferrogemm.repack_fp4((plain.tensor, scales.tensor), output)
    assert (weights.packing, stored.bits().tobytes().hex()) == (2, "10631d3ed9fa0177cd3b986bd427d9fa")
    tokens, d = Product(device, 32, 0, 32, values={"a": np.eye(32), "a_scales": 1}), blank(device, (32, 1))
    ferrogemm.gemm(tokens.arguments()["a"], weights, d.tensor)
    assert np.array_equal(d.values(), values.T)


def test_what_cannot_be_repacked(device):
    weights, odd, output = (Weights(device, "fp4", (4, k)) for k in (64, 48, 64))
    before, b = output.data.bits(), weights.operand
    for given, to, message in [
        (odd.operand, odd.data.tensor, "32 divides their K"),
        (Weights(device, "fp8", (4, 64)).operand, output.data.tensor, "repacked weights are E2M1"),
        (b, replace(output.data.tensor, shape=(2, 64)), "must be that of the input"),
        (b, replace(b.data, address=b.data.address + 16), "output overlaps input"),
        (b._replace(packing=Packing.FP4_V1), output.data.tensor, "only plain ones"),
        (b.data, output.data.tensor, "must be a .data, scales. pair"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.repack_fp4(given, to)
    assert np.array_equal(output.data.bits(), before)


def test_scales_of_zero_and_nan(device):
    scales = np.ones((8, 8))
    scales[1], scales[2, 3], scales[3, 5], scales[4] = 0, 0, np.nan, np.nan
    Product(device, 3, 8, 256, fp4=True, values={"b_scales": scales}, types={"b_scales": DType.F32}).check()
    product = Product(device, 3, 8, 256, fp4=True)
    product.placed["b_scales"].write(np.where(np.isnan(scales), 255, 127))
    assert np.isnan(product.run()).sum(0).tolist() == [0, 0, 0, 3, 3, 0, 0, 0]


@pytest.mark.parametrize("k", [288, 360])
def test_contiguous_groups_with_a_bias(device, k):
    ids = ids_of([3, 0, 40], 8)
    Grouped(device, ids, 3, 50, k, fp4=True, bias=DType.BF16, output=DType.F32).check("ids", ids)


@pytest.mark.parametrize("expected_rows", [0, 4, 200])
def test_masked_groups(device, expected_rows):
    counts = [9, 4, 0, 17, 200, 25]
    Grouped.masked(device, counts, 200, 520, 1312, fp4=True).check("counts", counts, expected_rows=expected_rows)


def test_bad_arguments():
    tokens = Product(CPU, 4, 0, 64)
    a = tokens.arguments()["a"]
    weights, d = Weights(CPU, "fp4", (4, 64)), blank(CPU, (4, 4))
    b, halves = weights.operand, floats(CPU, np.ones((4, 64)), DType.BF16)
    for operands, error, message in [
        ((a, b._replace(block_k=128)), UnsupportedError, "E2M1 takes only 1x32"),
        ((a, b._replace(scales=None)), InvalidArgumentError, "E2M1 data needs scales"),
        ((a, b._replace(data=replace(b.data, shape=(4, 62)))), InvalidArgumentError, "must be the same K"),
        ((a, b._replace(data=replace(b.data, strides=(1, 4)))), InvalidArgumentError, "whole, contiguous bytes"),
        ((replace(halves.tensor, dtype=DType.F16), b), UnsupportedError, "must be E4M3 to meet b.data of E2M1"),
        ((b._replace(packing=ferrogemm.Packing.FP4_V1), b), UnsupportedError, "E2M1 tokens must be plain"),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.gemm(*operands, d.tensor)
    assert d.is_untouched()


@pytest.mark.parametrize(
    ("k", "kernel", "words"), [(2880, "mixed", "stages"), (360, "portable", "multiple of 16 bytes")]
)
def test_the_query_names_the_kernel(k, kernel, words):
    product = Product(CPU, 4, 64, k, fp4=True, layouts={"a": padded(16)})
    plan = ferrogemm.explain_gemm(**product.arguments(), context=Context.model("h200", path="hopper"))
    assert (plan.kernel.split("_")[0], plan.slow, plan.workspace_bytes) == (kernel, kernel == "portable", 0)
    assert words in plan.text


def test_under_deep_gemms_names(device):
    torch = pytest.importorskip("torch")
    from ferrogemm import deep_gemm  # noqa: PLC0415

    x, w, d = (
        torch.randn(shape, device="cpu" if device == CPU else "cuda") for shape in ((7, 256), (40, 256), (7, 40))
    )
    a = deep_gemm.per_token_cast_to_fp8(x, False)
    for packed, recipes in [(False, {}), (True, {}), (True, {"recipe_a": (1, 128), "recipe_b": (1, 32)})]:
        deep_gemm.fp8_fp4_gemm_nt(a, deep_gemm.per_token_cast_to_fp4(w, True, 32, packed), d.zero_(), **recipes)
        assert deep_gemm.testing.calc_diff(d, x @ w.T) < 1e-2
