"""Sums that are rounded at random, so that their mean is exact."""

import functools

import numpy as np
import pytest
from support.fp8_output import Fp8Output
from support.groups import Grouped, ids_of, integers
from support.k_groups import KGrouped
from support.layers import rounded
from support.memory import with_workspace
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, Options

COLUMNS = 16384
#: Where each row's sums lie between two codes.
SHARES = np.array([0, 1 / 64, 0.25, 0.5, 0.875])


def randomly(product, **options):
    given = product.arguments() | {"stochastic_rounding": True, "options": Options(**options)}
    product.d.poison(), with_workspace(product.device, ferrogemm.gemm, ferrogemm.explain_gemm, **given)
    return product.d.values()


def of_constants(device, sums):
    values = {"a": 0, "c": np.broadcast_to(sums, (len(SHARES), COLUMNS))}
    return Product(device, len(SHARES), COLUMNS, 128, values=values, types={"c": DType.F32})


def assert_unbiased(steps):
    assert set(np.unique(steps)) == {0, 1}
    assert (np.abs(steps.mean(1) - SHARES) <= 4 * np.sqrt(SHARES * (1 - SHARES) / steps.shape[1])).all()


def assert_rounded_either_way(found, exact):
    step = 2.0 ** (np.frexp(exact)[1] - 8)
    assert (np.abs(found - exact) < step).all()
    assert (found != rounded(exact, DType.BF16)).mean() > 0.02
    assert abs(((found - exact) / step * np.sign(exact)).mean()) < 0.015


@pytest.mark.parametrize(("below", "step"), [(1, 2**-7), (-384, -2)])
def test_the_mean_of_bf16_is_exact(device, below, step):
    assert_unbiased((randomly(of_constants(device, below + step * SHARES[:, None])) - below) / step)


@pytest.mark.parametrize(("below", "step"), [(256, 32), (-1, -1 / 8), (3 * 2**-9, 2**-9)])
def test_the_mean_of_e4m3_is_exact_in_its_subnormals_too(device, below, step):
    sets_scale = np.arange(COLUMNS) % 32 == 0
    output = Fp8Output(of_constants(device, np.where(sets_scale, 448, below + step * SHARES[:, None])), DType.F32)
    output.launch(stochastic_rounding=True)
    assert_unbiased((output.values()[:, ~sets_scale] - below) / step)


def test_what_is_not_finite_stays(device):
    sums = np.array([np.inf, -np.inf, np.nan, 0, 1])[:, None]
    np.testing.assert_array_equal(randomly(of_constants(device, sums)), np.broadcast_to(sums, (5, COLUMNS)))


@functools.cache
def with_bias(device, operands):
    return Product(device, 150, 264, 1024, types={"bias": DType.BF16}, **KERNEL_FORMATS[operands])


@pytest.mark.parametrize("kernel", PRODUCT_KERNELS)
def test_every_kernel_has_the_bits_of_the_cpu(gpu, kernel):
    found, expected = (with_bias(device, format_of(kernel)) for device in (gpu, CPU))
    np.testing.assert_array_equal(randomly(found, kernel=kernel), randomly(expected))


def test_the_grouped_products_take_it(device):
    sizes, keywords = [70, 0, 133], {"stochastic_rounding": True}
    layout = integers(device, sizes)
    for product, kind in [
        (Grouped(device, ids_of(sizes), 3, 264, 512), "sizes"),
        (Grouped.masked(device, sizes, 140, 264, 512), "counts"),
    ]:
        product.launch(kind, layout, **keywords)
        assert_rounded_either_way(product.d.values()[product.ids >= 0], product.exact[product.ids >= 0])
    along_k, layout = KGrouped(device, [500, 300], 136, 264, output=DType.BF16), integers(device, [500, 300])
    functions = ferrogemm.k_grouped_gemm, ferrogemm.explain_k_grouped_gemm
    with_workspace(device, *functions, *along_k.operands, along_k.d.tensor, sizes=layout.tensor, **keywords)
    assert_rounded_either_way(along_k.d.values(), along_k.product)


@pytest.mark.parametrize("output", [DType.F16, DType.F32])
def test_other_outputs_are_refused(output):
    with pytest.raises((InvalidArgumentError, ferrogemm.UnsupportedError), match="stochastic"):
        randomly(Product(CPU, 2, 8, 128, types={"d": output}))
