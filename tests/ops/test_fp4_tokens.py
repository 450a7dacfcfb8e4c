"""Tokens in E2M1, in every product."""

import numpy as np
import pytest
from support.groups import Grouped, ids_of, integers
from support.layers import blank
from support.memory import padded, with_workspace
from support.products import KERNEL_FORMATS, Product

import ferrogemm
from ferrogemm import CPU, Context, DType, UnsupportedError

FORMS = ["fp4x32", "fp4", "scales1x32", ""]
SIZES = [70, 0, 133]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [(1, 72, 2880), (300, 200, 416), (5, 8, 6), (0, 8, 32), (3, 8, 0)])
@pytest.mark.parametrize("layout", [padded(16), padded(1, 1)])
def test_dense_products(device, form, size, layout):
    keywords = {"types": {"a_scales": DType.UE8M0X4, "d": DType.F32}, "layouts": {"a": layout}}
    Product(device, *size, batch=(2,), fp4_tokens=True, **keywords, **KERNEL_FORMATS[form]).check()


@pytest.mark.parametrize("form", FORMS)
def test_groups_of_rows(device, form):
    keywords = KERNEL_FORMATS[form] | {"fp4_tokens": True}
    Grouped(device, ids := ids_of(SIZES, 64), 3, 136, 256, **keywords).check("ids", ids, alignment=64)
    Grouped.masked(device, SIZES, 140, 136, 256, **keywords).check("counts", SIZES)


@pytest.mark.parametrize("is_fp4", [False, True])
def test_groups_along_k_with_a_scale_for_each_32(device, is_fp4):
    ends, types = [96, 96, 416], dict.fromkeys(("a_scales", "b_scales"), DType.UE8M0X4)
    product = Product(device, 72, 136, 448, blocks=(1, 1), block_k=32, fp4=is_fp4, fp4_tokens=is_fp4, types=types)
    d, offsets = blank(device, (3, 72, 136)), integers(device, [0, *ends])
    given = product.arguments({"d": d.tensor}) | {"offsets": offsets.tensor}
    with_workspace(device, ferrogemm.k_grouped_gemm, ferrogemm.explain_k_grouped_gemm, **given)
    a, b = (np.split(product.operand_values(side), ends, 1)[:3] for side in "ab")
    np.testing.assert_array_equal(d.values(), [first @ second.T for first, second in zip(a, b, strict=True)])


def test_they_take_the_tuned_kernels_and_meet_no_16_bit_weights():
    product = Product(CPU, 64, 128, 256, fp4_tokens=True, **KERNEL_FORMATS["fp4x32"])
    plan = ferrogemm.explain_gemm(**product.arguments(), context=Context.model("h100", path="hopper"))
    assert (plan.path, plan.slow, plan.workspace_bytes) == ("hopper", False, 64 * 256)
    wide = blank(CPU, (128, 256), DType.BF16)
    with pytest.raises(UnsupportedError, match="meets only E4M3 and E2M1"):
        ferrogemm.gemm(**product.arguments() | {"b": wide.tensor})
    assert product.d.is_untouched()
