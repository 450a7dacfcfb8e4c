"""E4M3 tokens times MXFP4 weights. Only the CPU context runs them so far."""

from dataclasses import replace

import numpy as np
import pytest
from support.groups import ids_of, integers
from support.layers import Weights, blank, floats
from support.memory import column_major
from support.products import Product

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, UnsupportedError


def tokens(m, k, **keywords):
    product = Product(CPU, m, 0, k, **keywords)
    return product, product.arguments()["a"], product.operand_values("a")


@pytest.mark.parametrize("size", [(1, 1, 2), (5, 70, 360), (40, 33, 2880), (3, 8, 0)])
@pytest.mark.parametrize("token_block", [128, 32])
@pytest.mark.parametrize("scale_type", [DType.UE8M0, DType.UE8M0X4, DType.F32])
def test_dense_products_are_exact(size, token_block, scale_type):
    m, n, k = size
    _keep, a, values = tokens(m, k, block_k=token_block)
    b, d = Weights(CPU, "fp4", (n, k), (-1, 2), scale_type, column_major), blank(CPU, (m, n))
    ferrogemm.gemm(a, b.operand[:2], d.tensor)
    assert np.array_equal(d.values(), values @ b.values.T)


def test_neighbouring_scales_may_be_any_distance_apart():
    _keep, a, values = tokens(128, 128, values={"a": np.eye(128), "a_scales": 1})
    b, d = Weights(CPU, "fp4", (64, 128), (-127, 125)), blank(CPU, (128, 64))
    ferrogemm.gemm(a, b.operand, d.tensor)
    assert np.array_equal(d.values(), values @ b.values.T)


def test_contiguous_groups_with_a_bias():
    ids = ids_of([3, 0, 40], 8)
    _keep, a, values = tokens(len(ids), 288)
    b, d, bias = Weights(CPU, "fp4", (3, 50, 288), (-1, 2)), blank(CPU, (len(ids), 50)), np.arange(150).reshape(3, 50)
    layout, placed_bias = integers(CPU, ids), floats(CPU, bias, DType.BF16)
    ferrogemm.grouped_gemm(a, b.operand, d.tensor, ids=layout.tensor, bias=placed_bias.tensor)
    expected = np.einsum("mk,mnk->mn", values, b.values[ids]) + bias[ids]
    assert np.array_equal(d.values(), np.where(ids[:, None] < 0, np.nan, expected), equal_nan=True)


def test_masked_groups():
    _keep, a, values = tokens(9, 160, batch=(2,))
    b, d, counts = Weights(CPU, "fp4", (2, 20, 160), (-1, 2)), blank(CPU, (2, 9, 20)), integers(CPU, [9, 4])
    ferrogemm.masked_gemm(a, b.operand, d.tensor, counts.tensor)
    expected = values @ b.values.swapaxes(1, 2)
    expected[1, 4:] = np.nan
    assert np.array_equal(d.values(), expected, equal_nan=True)


def test_bad_arguments():
    _keep, a, _ = tokens(4, 64)
    weights, d = Weights(CPU, "fp4", (4, 64)), blank(CPU, (4, 4))
    b, halves = weights.operand, floats(CPU, np.ones((4, 64)), DType.BF16)
    for operands, error, message in [
        ((a, b._replace(block_k=128)), UnsupportedError, "E2M1 takes only 1x32"),
        ((a, b._replace(scales=None)), InvalidArgumentError, "E2M1 data needs scales"),
        ((a, b._replace(data=replace(b.data, shape=(4, 62)))), InvalidArgumentError, "must be the same K"),
        ((a, b._replace(data=replace(b.data, strides=(1, 4)))), InvalidArgumentError, "whole, contiguous bytes"),
        ((halves.tensor, b), UnsupportedError, "or E4M3 and E2M1"),
        ((b, b), UnsupportedError, "E2M1 for a layer's weights"),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.gemm(*operands, d.tensor)
    assert d.is_untouched()


def test_a_gpu_says_no_up_front():
    _keep, a, _ = tokens(4, 64)
    b, d, ids, card = Weights(CPU, "fp4", (4, 64)), blank(CPU, (4, 4)), integers(CPU, [0] * 4), Context.model("h200")
    with pytest.raises(UnsupportedError, match="no GPU kernel for E2M1 weights"):
        ferrogemm.explain_gemm(a, b.operand, d.tensor, context=card)
    b, bias = Weights(CPU, "fp8", (1, 4, 64)), floats(CPU, np.ones((1, 4)))
    with pytest.raises(UnsupportedError, match="no GPU kernel for a grouped product's bias"):
        ferrogemm.explain_grouped_gemm(a, b.operand, d.tensor, ids=ids.tensor, bias=bias.tensor, context=card)


def test_under_deep_gemms_names():
    torch = pytest.importorskip("torch")
    from ferrogemm import deep_gemm  # noqa: PLC0415

    x, w, d = torch.randn(7, 256), torch.randn(40, 256), torch.empty(7, 40)
    a = deep_gemm.per_token_cast_to_fp8(x, False)
    for packed, recipes in [(False, {}), (True, {}), (True, {"recipe_a": (1, 128), "recipe_b": (1, 32)})]:
        deep_gemm.fp8_fp4_gemm_nt(a, deep_gemm.per_token_cast_to_fp4(w, True, 32, packed), d.zero_(), **recipes)
        assert deep_gemm.testing.calc_diff(d, x @ w.T) < 1e-2
