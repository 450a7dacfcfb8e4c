"""The factor on every product."""

import functools

import numpy as np
import pytest
from support.formats import encode
from support.groups import Grouped, ids_of
from support.k_groups import KGrouped
from support.layers import WEIGHT_FORMATS, Weights, blank, floats, relative_error
from support.memory import with_workspace
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, UnsupportedError

SIZES = [(5, 200, 1408), (300, 392, 656), (70, 136, 360), (3, 8, 0)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
@pytest.mark.parametrize("addends", [(), ("c", "bias")])
def test_it_comes_before_the_bias_and_c(device, size, output, addends):
    Product(device, *size, types=dict.fromkeys(("d", *addends), output), alpha=-0.75).check()


@pytest.mark.parametrize("size", SIZES)
def test_zero_gives_the_bias_and_c_whatever_the_operands_hold(device, size):
    product = Product(device, *size, types={"d": DType.F32, "c": DType.F32, "bias": DType.BF16}, alpha=0)
    product.placed["a_scales"].write(encode(np.full(product.values["a_scales"].shape, np.nan), DType.F32))
    np.testing.assert_array_equal(product.run(), product.values["c"] + product.values["bias"])


def test_a_repeated_call_takes_its_own_alpha(device):
    product = Product(device, 5, 64, 128, types={"d": DType.F32})
    plain = product.run()
    for product.alpha in (2, 0, 1):
        np.testing.assert_array_equal(product.run(), product.alpha * plain)


@functools.cache
def with_bias(device, operands, output):
    return Product(device, 150, 264, 1024, types={"d": output, "bias": output}, alpha=0.5, **KERNEL_FORMATS[operands])


@pytest.mark.parametrize("kernel", PRODUCT_KERNELS)
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
def test_every_kernel_applies_it_once(gpu, kernel, output):
    product = with_bias(gpu, format_of(kernel), output)
    product.check(kernel=f"{kernel},split=1")
    try:
        product.explain(kernel=f"{kernel},split=2")
    except (InvalidArgumentError, UnsupportedError):
        return
    product.check(kernel=f"{kernel},split=2")


def test_the_grouped_products_take_it(device):
    sizes = [70, 0, 133]
    Grouped(device, ids_of(sizes), 3, 136, 256, bias=DType.F32, alpha=-2).check("sizes", sizes)
    Grouped.masked(device, sizes, 140, 136, 256, alpha=0.25).check("counts", sizes)
    KGrouped(device, sizes, 72, 136).check("sizes", sizes, alpha=0.5)


def test_a_sum_over_batches_takes_it_once(device):
    product, d = Product(device, 16, 24, 512, batch=(40,), data=DType.BF16), blank(device, (16, 24))
    given = product.arguments({"d": d.tensor}) | {"sum_batches": True, "alpha": 0.5}
    with_workspace(device, ferrogemm.gemm, ferrogemm.explain_gemm, **given)
    exact = np.einsum("smk,snk->mn", product.operand_values("a"), product.operand_values("b"))
    np.testing.assert_array_equal(d.values(), exact / 2)


@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, "ggufq8"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_linear_layer_takes_it(device, name, rows):
    x = np.random.default_rng(0).integers(-9, 10, (rows, 256)).astype(np.float64)
    a, b, d = floats(device, x, DType.BF16), Weights(device, name, (72, 256)), blank(device, (rows, 72))
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, a.tensor, b.operand, d.tensor, alpha=1 / 3)
    assert relative_error(d.values(), b.inputs(x) @ b.values.T / 3) < 2e-3


@pytest.mark.parametrize("alpha", [np.nan, -np.inf, 1e39, "2", None])
def test_it_must_be_a_finite_number(alpha):
    product = Product(CPU, 2, 8, 128, alpha=alpha)
    with pytest.raises(InvalidArgumentError, match="alpha is"):
        product.launch()
    assert product.d.is_untouched()
