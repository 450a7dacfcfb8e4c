"""Contiguous and masked products: every layout, hostile contents, dead rows, graphs, and each kernel."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.formats import decode
from support.groups import DEAD, INT_MAX, INT_MIN, Grouped, check_signals, ends_of, ids_of, integers
from support.memory import backwards, column_major, every_other, padded, transposed
from support.products import FORMATS, KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of

import ferrogemm
from ferrogemm import Context, DType, InvalidArgumentError, Tensor, UnsupportedError

SIZES = [130, 0, 1, 64, 300, 17, 0, 128]


@pytest.mark.parametrize("alignment", [1, 16, 24, 128])
@pytest.mark.parametrize(("n", "k"), [(264, 384), (33, 72)])
def test_the_three_layouts(device, alignment, n, k):
    ids = np.concatenate([ids_of(SIZES, alignment), [DEAD] * 200])
    product = Grouped(device, ids, len(SIZES), n, k)
    for zero_padding in (False, True):
        product.check("ids", ids, alignment=alignment, zero_padding=zero_padding)
        product.check("ends", ends_of(SIZES, alignment), alignment=alignment, zero_padding=zero_padding)
    if alignment == 1:
        product.check("offsets", np.cumsum([0, *SIZES]))
        product.check("sizes", SIZES)


@pytest.mark.parametrize("output", [DType.F16, DType.F32])
def test_other_outputs_scales_and_strides(device, output):
    ids = ids_of(SIZES, 32)
    for layouts in ({}, {"d": column_major, "a_scales": backwards}, {"d": padded(8, 8), "b": padded(16, 16)}):
        product = Grouped(
            device, ids, len(SIZES), 136, 256, output=output, layouts=layouts, types={"b_scales": DType.UE8M0}
        )
        product.d.poison()
        product.launch("ids", integers(device, ids, every_other), alignment=32, zero_padding=True)
        product.verify(32)


@pytest.mark.parametrize(
    "ids",
    [
        [0] * 128 + [DEAD] * 128 + [1] * 128,
        [0] * 64 + [1] * 64,
        [2] * 256 + [DEAD] * 10240,
        [DEAD] * 10240,
        [DEAD] * 5003 + [1] * 3 + [DEAD] * 2 + [0] * 2500,
        np.random.default_rng(6).integers(-1, 3, 300),
        np.arange(9001) // 61 % 4 - 1,
    ],
    ids=["dead block", "two in a block", "dead tail", "all dead", "dead head", "shuffled", "many runs"],
)
def test_ids_in_any_order(device, ids):
    product = Grouped(device, ids, 3, 72, 128)
    product.check("ids", ids)
    product.check("ids", ids, zero_padding=True)


@pytest.mark.parametrize("alignment", [128, 96, 2048])
def test_padding_among_many_ids(device, alignment):
    ids = np.append(ids_of([1, 1023, 0, 1025, 2100, 60, 3000, 700], alignment), [DEAD] * 2501)
    product = Grouped(device, ids, 8, 264, 128)
    product.check("ids", ids, alignment=alignment, zero_padding=True)
    product.d.poison()
    product.launch("ids", integers(device, ids), zero_padding="all")
    product.verify(len(ids))


def test_hostile_layouts(device):
    ids = np.array([0] * 5 + [DEAD] * 4 + [2] * 31)
    Grouped(device, ids, 3, 64, 256).check("ids", [0] * 5 + [3, -2, INT_MAX, INT_MIN] + [2] * 31)
    product = Grouped(device, [0] * 5 + [DEAD] * 3 + [2] * 32, 4, 64, 256)
    product.check("ends", [5, INT_MIN, INT_MAX, 12], alignment=8)
    Grouped(device, [DEAD] * 2 + [0] * 8 + [2] * 30, 4, 64, 256).check("offsets", [2, 10, -7, INT_MAX, 20])


@pytest.mark.parametrize("capacity", [1, 8, 16, 37, 128, 200])
@pytest.mark.parametrize("expected_rows", [0, 1, 1000])
def test_masked(device, capacity, expected_rows):
    counts = [capacity, 1, 0, capacity + 1, -1, 3, capacity // 2, INT_MAX, INT_MIN]
    Grouped.masked(device, counts, capacity, 136, 256).check("counts", counts, expected_rows=expected_rows)


@pytest.mark.parametrize("operands", FORMATS)
@pytest.mark.parametrize("layout", [padded(16), transposed])
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
def test_every_format_and_transposed_weights(device, operands, layout, output):
    keywords, counts = FORMATS[operands] | {"layouts": {"b": layout}, "output": output}, [70, 0, 3, 16]
    ids = ids_of(SIZES, 16)
    Grouped(device, ids, len(SIZES), 136, 272, **keywords).check("ids", ids, alignment=16, zero_padding=True)
    Grouped.masked(device, counts, 70, 136, 272, **keywords).check("counts", counts, expected_rows=4)


def test_transposed_16_bit_tokens_in_groups_that_start_anywhere(device):
    keywords, sizes = {"data": DType.BF16, "layouts": {"a": transposed}}, [3, 130, 0, 123]
    Grouped(device, ids_of(sizes, 1), 4, 136, 272, **keywords).check("sizes", sizes)
    Grouped(device, ids_of(sizes, 8), 4, 136, 272, **keywords).check("ends", ends_of(sizes, 8), alignment=8)


def test_short_fp32_tiles_follow_full_ones_closely(gpu):
    counts = [140, 129, 256, 131] * 8
    product = Grouped.masked(gpu, counts, 256, 2048, 64, data=DType.BF16, output=DType.F32)
    product.check("counts", counts, expected_rows=256, options={"sm_budget": 4})


@pytest.mark.parametrize(("n", "k"), [(520, 256), (33, 72)])
@pytest.mark.parametrize("expected_rows", [2, 200])
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
def test_signals_count_the_columns_of_live_blocks(device, n, k, expected_rows, output):
    counts = [200, 0, 1, 64, 65, 999]
    check_signals(Grouped.masked(device, counts, 200, n, k, output=output), counts, expected_rows=expected_rows)


def test_rows_are_in_memory_once_they_are_signalled(gpu):
    counts, n = [256] * 8, 2048
    product, layout, seen = Grouped.masked(gpu, counts, 256, n, 256), integers(gpu, counts), integers(gpu, [0] * 32 * n)
    first, second = cuda.new_stream(), cuda.new_stream()
    product.check("counts", counts, options={"sm_budget": 8})
    expected = product.d.bits().reshape(32, 64 * n)
    for block in (0, 13, 31):
        signal = integers(gpu, [0] * 32)
        product.d.poison()
        product.launch("counts", layout, signal=signal.tensor, options={"sm_budget": 8})
        product.d.poison(), signal.write(0)
        cuda.wait_for_word(second, signal.tensor.address + 4 * block, n)
        cuda.copy_on_stream(second, seen.tensor.address, product.d.tensor.address + block * 128 * n, 128 * n)
        product.launch("counts", layout, signal=signal.tensor, stream=first, options={"sm_budget": 8})
        assert np.array_equal(seen.bits().view(np.uint16), expected[block])


def test_a_signal_that_is_too_short_is_refused(device):
    product, counts = Grouped.masked(device, [1, 1], 65, 8, 128), integers(device, [1, 1])
    with pytest.raises(InvalidArgumentError, match="4 or more counters"):
        product.launch("counts", counts, signal=integers(device, [0] * 3).tensor)


def test_no_expert_has_tokens(device):
    product = Grouped.masked(device, [0, 0], 128, 64, 128)
    product.check("counts", [0, 0])
    assert product.d.is_untouched()


def test_no_rows_no_groups_and_no_k(device):
    Grouped(device, np.zeros(0, int), 2, 8, 128).check("offsets", [0, 0, 0])
    Grouped(device, [DEAD] * 4, 0, 8, 128).check("ids", [0, 1, 2, 3])
    Grouped(device, [1, DEAD, 0], 2, 8, 0).check("ids", [1, DEAD, 0])


def test_a_nan_scale_stays_in_its_group(device):
    product = Grouped.masked(device, [128, 128], 128, 128, 256)
    scales = product.weights.placed["b_scales"]
    scales.write(np.where(np.arange(2)[:, None, None] == 0, 0xFFFFFFFF, scales.bits()))
    layout = integers(device, [128, 128])
    product.launch("counts", layout)
    found = product.d.values()
    assert np.isnan(found[0]).all()
    assert np.allclose(found[1], product.exact[1], rtol=2**-8)


def test_many_groups(device):
    sizes = np.random.default_rng(7).choice([0, 0, 1, 4, 9], 2100)
    Grouped(device, ids_of(sizes), len(sizes), 8, 16).check("offsets", np.cumsum([0, *sizes]))
    Grouped.masked(device, sizes, 9, 8, 16).check("counts", sizes)


def test_a_hint_changes_no_bit_when_batch_invariant(device):
    product, layout, random = (
        Grouped.masked(device, [150, 3], 150, 136, 512),
        integers(device, [150, 3]),
        np.random.default_rng(8),
    )
    for side, holder in (("a", product.tokens), ("b", product.weights)):
        holder.placed[side].write(random.integers(0, 120, holder.values[side].shape))
    results = []
    for hint in (1, 40, 150):
        product.launch("counts", layout, expected_rows=hint, options={"batch_invariant": True})
        results.append(product.d.bits())
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_bad_arguments(device):
    product = Grouped(device, [0, 1, 1], 2, 8, 128)
    (a, b, d), layout = product.arguments(), integers(device, [0, 1, 1])
    ids = layout.tensor
    too_many = [replace(tensor, shape=(16385, *tensor.shape[1:]), strides=(0, *tensor.strides[1:])) for tensor in b[:2]]
    product.d.poison()
    for arguments, keywords, error, message in [
        ((a, b, d), {}, InvalidArgumentError, "exactly one"),
        (
            (a, b, d),
            {"ends": ids},
            InvalidArgumentError,
            r"layout has shape \[3\], but must hold an end for each group: \[2\]",
        ),
        ((a, b, d), {"ids": replace(ids, dtype=DType.F32)}, InvalidArgumentError, "layout has type F32"),
        ((a, b, d), {"ids": replace(ids, address=0)}, InvalidArgumentError, "layout is a null pointer"),
        ((a, b, d), {"ids": replace(ids, address=d.address)}, InvalidArgumentError, "d overlaps layout"),
        ((a, b, d), {"ids": ids, "alignment": -1}, InvalidArgumentError, "alignment is -1"),
        ((a, a, d), {"ids": ids}, InvalidArgumentError, "b.data .* must have 3 axes"),
        ((a, too_many, d), {"ids": ids}, UnsupportedError, "16385 groups, but the most supported is 16384"),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.grouped_gemm(*arguments, **keywords)
    assert product.d.is_untouched()


def test_counts_in_host_memory_are_refused(gpu):
    product, on_host = Grouped.masked(gpu, [1], 8, 8, 128), integers(ferrogemm.CPU, [1])
    with pytest.raises(InvalidArgumentError, match="counts is in host memory"):
        ferrogemm.masked_gemm(*product.arguments(), replace(on_host.tensor, device=gpu))


def test_explain_names_the_groups():
    product, h100 = Grouped.masked(ferrogemm.CPU, [1, 2], 256, 128, 128), Context.model("h100", path="hopper")
    counts = Tensor(0, DType.I32, (2,))
    assert (
        "2 groups of about 4 rows"
        in ferrogemm.explain_masked_gemm(*product.arguments(), counts, expected_rows=4, context=h100).text
    )
    contiguous = Grouped(ferrogemm.CPU, [0, 1], 2, 8, 360).arguments()
    assert ferrogemm.explain_grouped_gemm(*contiguous, ids=counts, context=h100).slow


def test_a_graph_follows_new_routing_from_a_late_writer(gpu):
    stream, context = cuda.new_stream(), Context.cuda(gpu)
    product, layout, later = Grouped(gpu, [1] * 256, 2, 136, 256), integers(gpu, [128, 256]), integers(gpu, [0, 256])
    product.d.poison()
    cuda.late_copy(stream, milliseconds=0)
    with cuda.capture(stream) as replay:
        cuda.late_copy(stream, layout.base, later.base, layout.host.size, milliseconds=1)
        product.launch(
            "ends", layout, stream=stream, context=context, options={"dependent_launch": True, "constant_weights": True}
        )
    replay()
    product.verify()


def test_the_last_group_lies_past_four_gibibytes(gpu):
    groups, n, k = 65, 8192, 8192
    tokens, layout = Product.of_ones(gpu, 4, n, 0), integers(gpu, [groups - 1] * 4)
    ones = Product.of_ones(gpu, 4, 1, k)
    with cuda.filled(groups * n * k, 0) as weights:
        cuda.fill(weights + (groups - 1) * n * k, n * k, 0x38)
        scales = replace(ones.placed["b_scales"].tensor, shape=(groups, n // 128, k // 128), strides=(0, 0, 0))
        b = Tensor(weights, DType.E4M3, (groups, n, k), device=gpu), scales
        ferrogemm.grouped_gemm(ones.arguments()["a"], b, tokens.d.tensor, ids=layout.tensor)
        assert (decode(tokens.d.bits(), DType.BF16) == k).all()


@functools.cache
def ragged_products(device, operands):
    counts = [200, 0, 9, 65, 129]
    return (
        Grouped(device, ids_of(SIZES, 24), len(SIZES), 392, 384, **KERNEL_FORMATS[operands]),
        Grouped(device, ids_of(SIZES), len(SIZES), 392, 256, bias=DType.BF16, **KERNEL_FORMATS[operands]),
        Grouped.masked(device, counts, 200, 264, 128, **KERNEL_FORMATS[operands]),
        counts,
    )


@pytest.mark.parametrize("kernel", PRODUCT_KERNELS)
def test_every_kernel(gpu, kernel):
    contiguous, biased, masked, counts = ragged_products(gpu, format_of(kernel))
    for share in (",share=none", ",share=either") if kernel.startswith("wide") else ("",):
        options = {"kernel": kernel + share}
        contiguous.check("ids", contiguous.ids, alignment=24, zero_padding=True, options=options | {"sm_budget": 5})
        contiguous.check("ends", ends_of(SIZES, 24), alignment=24, options=options)
        masked.check("counts", counts, options=options)
        biased.check("sizes", SIZES, options=options)
        if kernel.startswith(("wide", "portable_128")):
            check_signals(masked, counts, options=options | {"sm_budget": 3})
