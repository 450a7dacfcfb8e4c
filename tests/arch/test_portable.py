"""The portable kernels: their ring of stages, their ways to load, and their binaries for cards that are not here."""

from collections import Counter

import numpy as np
import pytest
from support.cubins import instructions_in, newest_cubin
from support.formats import E4M3_VALUES
from support.groups import Grouped, ids_of
from support.memory import backwards, column_major, every_other, padded
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError

KERNELS = [name for name in PRODUCT_KERNELS if name.startswith("portable")]
FP16_MMA, FP8_MMA = 0x23C, 0x27A  # the opcodes of HMMA and QMMA


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_depth_of_the_ring(gpu, kernel):
    types = {"a_scales": DType.BF16, "b_scales": DType.UE8M0}
    product = Product(gpu, 3 if "_16x" in kernel else 140, 260, 2208, types=types, **KERNEL_FORMATS[format_of(kernel)])
    product.check(kernel=f"{kernel},stages=2,early=3", sm_budget=2, dependent_launch=True)
    for stages in range(3, 6):
        try:
            product.check(kernel=f"{kernel},stages={stages}", sm_budget=2)
        except UnsupportedError:  # the card has no room for more
            break


@pytest.mark.parametrize("kernel", [name for name in KERNELS if format_of(name) in ("", "16bit", "fp4")])
def test_pieces_of_any_alignment(gpu, kernel):
    keywords = KERNEL_FORMATS[format_of(kernel)]
    for layout, offset in [(padded(16), 0), (padded(4, 4), 0), (padded(16), 1), (padded(1, 1), 0)]:
        layouts, offsets = dict.fromkeys("ab", layout), dict.fromkeys("ab", offset)
        Product(gpu, 37, 150, 650, layouts=layouts, offsets=offsets, **keywords).check(kernel=kernel)
    for layout in (backwards, every_other, column_major):
        layouts = dict.fromkeys("a" if "fp4" in kernel else "ab", layout)
        Product(gpu, 37, 150, 650, layouts=layouts, **keywords).check(kernel=kernel)


@pytest.mark.parametrize("kernel", [name for name in KERNELS if not format_of(name)])
def test_more_tiles_than_one_list_holds(gpu, kernel):
    for tiles in (32, 65):
        Product(gpu, 2, 8, 144, batch=(tiles,)).check(kernel=kernel, sm_budget=1)
    ids = ids_of([2] * 70, 4)
    options = {"kernel": kernel, "sm_budget": 2}
    Grouped(gpu, ids, 70, 24, 128).check("ids", ids, alignment=4, zero_padding=True, options=options)


@pytest.mark.parametrize("kernel", [name for name in KERNELS if not format_of(name)])
def test_every_code_keeps_its_value(gpu, kernel):
    product = Product.of_ones(gpu, 256, 256, 4, types={"d": DType.F32})
    for side in "ab":
        product.placed[side].write(np.arange(256)[:, None] * np.eye(4, dtype=int)[np.arange(256) % 4])
    meets = np.arange(256)[:, None] % 4 == np.arange(256) % 4
    np.testing.assert_array_equal(product.run(kernel=kernel), np.outer(E4M3_VALUES, E4M3_VALUES) * meets)


@pytest.mark.parametrize(
    ("card", "path"), [("a100", "portable16"), ("rtx3090", "portable16"), ("l40s", "portable"), ("spark", "portable")]
)
def test_the_query_names_the_path_and_the_form(card, path):
    context = Context.model(card, path="portable")
    for m, form in [(1, "portable_16x32,"), (4096, "portable_128x128,")]:
        b = Tensor(0, DType.E4M3, (2048, 4096)), Tensor(0, DType.F32, (16, 32))
        plan = ferrogemm.explain_linear(
            Tensor(0, DType.F32, (m, 4096)), b, Tensor(0, DType.F32, (m, 2048)), context=context
        )
        assert (plan.path, plan.slow, plan.kernel[: len(form)]) == (path, False, form)
    plan = ferrogemm.explain_gemm(**Product(CPU, 4, 8, 360).arguments(), context=context)
    assert (plan.path, plan.slow, "stride of a" in plan.text) == (path, True, True)


def test_what_the_portable_path_refuses():
    spark = Context.model("spark", path="portable")
    with pytest.raises(UnsupportedError, match="needs the hopper path"):
        ferrogemm.explain_gemm(
            **Product(CPU, 4, 8, 128).arguments(), options=Options(kernel="wide_64x64"), context=spark
        )
    x, ids = Tensor(0, DType.BF16, (2, 8)), Tensor(0, DType.I32, (2, 8))
    experts = Tensor(0, DType.BF16, (16000, 16, 8)), Tensor(0, DType.BF16, (16000, 8, 8))
    with pytest.raises(UnsupportedError, match="routing 16000 experts"):
        ferrogemm.explain_moe(x, ids, x, *experts, x, context=spark)
    with pytest.raises(InvalidArgumentError, match="path is 'fast'"):
        Context.model("spark", path="fast")


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"])
def test_each_target_multiplies_on_its_own_tensor_cores(target):
    cubins = list(newest_cubin("portable_logits", target).parent.glob(f"portable_*.{target}.cubin"))
    assert len(cubins) >= 7
    for cubin in cubins:
        is_fp8 = target in ("sm_89", "sm_120") and not any(word in cubin.name for word in ("16bit", "gguf", "e4m3"))
        counts = Counter(low & 0xFFF for low, _ in instructions_in(cubin))
        assert (counts[FP8_MMA] >= 4, counts[FP16_MMA] >= 4) == (is_fp8, not is_fp8), cubin.name
