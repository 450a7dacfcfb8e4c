"""A product whose last wave would leave SMs idle gives those columns a launch of their own."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from support.memory import transposed
from support.products import FORMATS, Product, cdiv

import ferrogemm
from ferrogemm import Context, DType, Operand, Options, Tensor

H100 = Context.model("h100", path="hopper")
M, MOST_COLUMNS, K = 2040, 5520, 4096


def explain(n, m=M, **options):
    a, b = (
        (Tensor(0, DType.E4M3, (rows, K)), Tensor(0, DType.F32, (scales, K // 128)))
        for rows, scales in [(m, m), (n, cdiv(n, 128))]
    )
    return ferrogemm.explain_gemm(a, b, Tensor(0, DType.BF16, (m, n)), options=Options(**options), context=H100)


def launches(plan):
    return len(re.findall(r"^\d\. ", plan.text, re.MULTILINE)) or 1


def first_with_a_cut(plan_of):
    """Its last block of scales is not whole."""
    return next(n for n in range(2184, MOST_COLUMNS, 128) if launches(plan_of(n)) == 2)


def test_the_cut_needs_no_workspace_and_is_quicker_than_the_whole():
    n = first_with_a_cut(explain)
    plan, whole = explain(n), explain(n, batch_invariant=True)
    assert (plan.workspace_bytes, plan.slow, launches(whole)) == (0, False, 1)
    assert 0.5 < plan.estimated_microseconds / whole.estimated_microseconds < 0.99


@pytest.mark.parametrize("options", [{"sm_budget": 130}, {"kernel": "wide_128x256"}])
def test_a_budget_or_a_forced_kernel_gets_one_launch(options):
    assert launches(explain(first_with_a_cut(explain), **options)) == 1


def test_a_short_product_is_never_cut():
    assert {launches(explain(n, m=m)) for m, n in itertools.product((1, 64, 300), range(128, 6000, 384))} == {1}


@pytest.fixture
def hopper(gpu, gpu_path):
    return gpu if gpu_path == "hopper" else pytest.skip("only the hopper path cuts")


def with_columns(arguments, n):
    """Those of a wider product, for its first n rows of weights."""

    def cut(tensor, axis, extent):
        return replace(tensor, shape=tuple(extent if index == axis else own for index, own in enumerate(tensor.shape)))

    b, columns = (
        arguments["b"],
        {name: cut(arguments[name], len(arguments[name].shape) - 1, n) for name in {"c", "d", "bias"} & set(arguments)},
    )
    return (
        arguments
        | columns
        | {"b": b._replace(data=cut(b.data, 0, n), scales=b.scales and cut(b.scales, 0, cdiv(n, b.block_rows)))}
    )


def check_a_cut(product, arguments, **keywords):
    n = first_with_a_cut(lambda n: ferrogemm.explain_gemm(**with_columns(arguments, n), **keywords))
    for options in (Options(), Options(dependent_launch=True, constant_weights=True)):
        product.d.poison()
        ferrogemm.gemm(**with_columns(arguments, n), **keywords, options=options)
        found = product.d.values()
        np.testing.assert_array_equal(found[:, :n], product.expected()[:, :n])
        assert np.isnan(found[:, n:]).all()


@pytest.mark.parametrize(
    "keywords",
    [
        *FORMATS.values(),
        {"types": {"c": DType.F32, "bias": DType.BF16, "d": DType.F32, "b_scales": DType.UE8M0X4}, "alpha": 2},
        {"data": DType.F16, "layouts": {"b": transposed}, "types": {"bias": DType.F16}},
        {"types": {"c": DType.BF16}},
    ],
)
def test_both_runs_of_columns_are_right(hopper, keywords):
    product = Product(hopper, M, MOST_COLUMNS, K, **keywords)
    check_a_cut(product, product.arguments(), alpha=product.alpha)


@pytest.mark.parametrize("block_rows", [1, ferrogemm.WHOLE])
def test_scales_by_channel_or_by_tensor_follow_their_columns(hopper, block_rows):
    product = Product(hopper, M, MOST_COLUMNS, K, blocks=(1, 1))
    arguments, scales, rows = product.arguments(), product.placed["b_scales"].tensor, cdiv(MOST_COLUMNS, block_rows)
    arguments["b"] = Operand(arguments["b"].data, replace(scales, shape=(rows, 1)), block_rows, ferrogemm.WHOLE)
    product.values["b_scales"] = np.broadcast_to(product.values["b_scales"][:rows, :1], scales.shape)
    check_a_cut(product, arguments)
