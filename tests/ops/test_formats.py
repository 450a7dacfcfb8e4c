"""Dense products in the other formats and layouts: 16-bit, finer scales, transposes, gaps and sums over batches."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.formats import decode, encode
from support.memory import (
    POISON,
    Placed,
    backwards,
    batch_in_the_middle,
    column_major,
    padded,
    row_major,
    transposed,
    with_workspace,
)
from support.products import FORMATS, Product

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError, WorkspaceError

H100 = Context.model("h100", path="hopper")


@pytest.mark.parametrize("operands", FORMATS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 576, 1024), (20, 33, 48), (133, 264, 400), (300, 136, 1152), (70, 136, 357), (3, 5, 0)]
)
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
def test_every_format(device, operands, m, n, k, output):
    product = Product(device, m, n, k, types={"d": output}, **FORMATS[operands])
    product.check()
    tuned_paths = ["hopper"] if operands == "16bit" else ["hopper", "sm120"]
    assert product.explain().slow == (
        device != CPU and (k == 357 or (k == 0 and ferrogemm.device_info().path in tuned_paths))
    )


@pytest.mark.parametrize("operands", ["scales1x128", "scales32x32", "scales1x32"])
@pytest.mark.parametrize("scales", [DType.F32, DType.BF16, DType.UE8M0, DType.UE8M0X4])
@pytest.mark.parametrize("m", [5, 200])
def test_finer_scales_of_every_type(device, operands, scales, m):
    for layout in (row_major, column_major, backwards):
        names = ("a_scales", "b_scales")
        Product(
            device,
            m,
            200,
            656,
            types=dict.fromkeys(names, scales),
            layouts=dict.fromkeys(names, layout),
            **FORMATS[operands],
        ).check()


@pytest.mark.parametrize("data", [DType.E4M3, DType.BF16, DType.F16])
@pytest.mark.parametrize("sides", ["a", "b", "ab"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 200, 512), (7, 100, 144), (300, 392, 656)])
def test_transposed_storage_takes_the_tuned_kernels(device, data, sides, m, n, k):
    product = Product(device, m, n, k, data=data, layouts=dict.fromkeys(sides, transposed))
    product.check()
    plan = product.explain()
    assert not (plan.path == "hopper" and plan.kernel.startswith("portable"))
    is_copied = device != CPU and data == DType.E4M3
    assert (plan.slow, plan.workspace_bytes > 0) == (is_copied, is_copied)


@pytest.mark.parametrize("data", [DType.E4M3, DType.BF16])
def test_batches_of_transposes_in_odd_strides(device, data):
    Product(device, 77, 131, 203, batch=(3,), data=data, layouts=dict.fromkeys("ab", column_major)).check()
    layouts = {"a": batch_in_the_middle, "b": transposed, "d": batch_in_the_middle}
    Product(device, 77, 136, 256, batch=(3,), data=data, layouts=layouts).check()
    shared = {name: Product(CPU, 77, 136, 256).values[name] for name in ("b", "b_scales")}
    Product(device, 77, 136, 256, batch=(3,), data=data, layouts=layouts, values=shared).check()


@pytest.mark.parametrize(("m", "n", "k"), [(1536, 256, 2048), (576, 16, 7168), (128, 7168, 1152)])
@pytest.mark.parametrize("operands", ["scales1x128", "16bit"])
def test_shapes_that_broke_other_libraries(device, m, n, k, operands):
    assert (Product.of_ones(device, m, n, k, types={"d": DType.F32}, **FORMATS[operands]).run() == k).all()


def test_workspace_is_checked_before_anything_is_written(gpu):
    product = Product(gpu, 40, 64, 256, layouts={"b": transposed})
    size = product.explain().workspace_bytes
    enough = Placed(gpu, np.full(size + 1, POISON, np.uint8), DType.UE8M0)
    on_host = np.zeros(size + 16, np.uint8)
    for workspace, error, message in [
        (None, WorkspaceError, f"0 bytes, but these arguments need {size}"),
        (replace(enough.tensor, shape=(size - 1,)), WorkspaceError, f"{size - 1} bytes"),
        (replace(enough.tensor, address=enough.tensor.address + 1), InvalidArgumentError, "aligned to 16"),
        (replace(enough.tensor, address=product.d.tensor.address), InvalidArgumentError, "workspace overlaps"),
        (
            replace(enough.tensor, address=-(-on_host.ctypes.data // 16) * 16),
            InvalidArgumentError,
            "workspace is in host memory",
        ),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.gemm(**product.arguments(), workspace=workspace)
    assert product.d.is_untouched()
    assert enough.is_untouched()


def test_a_repack_waits_for_a_late_writer_and_can_be_captured(gpu):
    product, stream = Product(gpu, 40, 264, 512, layouts={"b": transposed}), cuda.new_stream()
    weights, workspace = (
        product.placed["b"],
        Placed(gpu, np.zeros(product.explain().workspace_bytes, np.uint8), DType.UE8M0),
    )
    source, options = (
        Placed(gpu, weights.bits(), DType.E4M3, transposed),
        Options(dependent_launch=True, constant_weights=True),
    )
    weights.poison()
    cuda.late_copy(stream, milliseconds=0)
    with cuda.capture(stream) as replay:
        cuda.late_copy(stream, weights.base, source.base, weights.host.size, milliseconds=1)
        ferrogemm.gemm(
            **product.arguments(), workspace=workspace.tensor, options=options, stream=stream, context=Context.cuda(gpu)
        )
    replay()
    product.verify()


@pytest.mark.parametrize("heads", [(128, 64, 128), (8, 16, 24), (64, 8, 0), (0, 64, 64), (64, 0, 64)])
@pytest.mark.parametrize(("m", "k"), [(3, 1024), (200, 256), (70, 72)])
@pytest.mark.parametrize("types", [{}, {"d": DType.F32, "bias": DType.BF16}])
def test_gaps_in_the_heads_are_not_written(device, heads, m, k, types):
    (left, gap, right), count = heads, 5
    product = Product(device, m, count * (left + right), k, types=types)
    is_written = np.tile(np.repeat([True, False, True], heads), count)
    d = Placed(device, encode(np.zeros((m, len(is_written))), product.types["d"]), product.types["d"])
    d.poison()
    ferrogemm.gemm(**product.arguments({"d": d.tensor}), heads=heads)
    assert np.array_equal(d.values()[:, is_written], product.expected())
    assert np.isnan(d.values()[:, ~is_written]).sum() == m * count * gap


@pytest.mark.parametrize(
    ("batches", "m", "n", "k"),
    [(129, 128, 384, 128), (40, 70, 33, 200), (3, 5, 8, 64), (50, 20, 16, 35), (0, 4, 8, 64)],
)
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
@pytest.mark.parametrize("layout", [row_major, transposed])
def test_the_sum_over_batches(device, batches, m, n, k, output, layout):
    product = Product(device, m, n, k, batch=(batches,), data=DType.BF16, layouts={"b": layout})
    a, b = (product.placed[side].tensor for side in "ab")
    start = np.arange(m * n).reshape(m, n) % 50
    exact = (product.operand_values("a") @ product.operand_values("b").swapaxes(1, 2)).sum(0) + start
    for options in (Options(dependent_launch=True), Options(batch_invariant=True), Options(sm_budget=3)):
        d = Placed(device, encode(start, output), output, padded(8))
        with_workspace(
            device,
            ferrogemm.gemm,
            ferrogemm.explain_gemm,
            a,
            b,
            d.tensor,
            c=d.tensor,
            sum_batches=True,
            options=options,
        )
        assert np.array_equal(d.values(), decode(encode(exact, output), output))


@pytest.mark.parametrize("operands", FORMATS)
def test_a_rows_bits_do_not_depend_on_m(device, operands):
    rows, random = [], np.random.default_rng(3)
    token, weights = random.integers(0, 112, 1024), random.integers(0, 112, (136, 1024))
    for m in (1, 31, 129):
        product = Product.of_ones(device, m, 136, 1024, types={"d": DType.F32}, **FORMATS[operands])
        for side, codes in (("a", token), ("b", weights)):
            product.placed[side].write(codes + 0x3F00 if operands == "16bit" else codes)
        rows.append(product.run(batch_invariant=True)[-1])
    assert all(np.array_equal(rows[0], other) for other in rows[1:])


def half(*shape, dtype=DType.BF16):
    return Tensor(0, dtype, shape)


def scaled(rows, k, block_rows, block_k):
    return ferrogemm.Operand(
        half(rows, k, dtype=DType.E4M3), half(rows // block_rows, k // block_k, dtype=DType.F32), block_rows, block_k
    )


@pytest.mark.parametrize(
    ("a", "b", "d", "keywords", "error", "message"),
    [
        (half(4, 64), half(8, 64, dtype=DType.F16), half(4, 8), {}, UnsupportedError, "must be F16 to meet"),
        ((half(4, 64), half(4, 1)), half(8, 64), half(4, 8), {}, UnsupportedError, "only E4M3, .* can be scaled"),
        (
            scaled(4, 128, 1, 32),
            scaled(8, 128, 1, 128),
            half(4, 8),
            {},
            UnsupportedError,
            "each 32 along K and b for each 128",
        ),
        (half(4, 64), half(40, 64), half(4, 48), {"heads": (8, 8, 8)}, InvalidArgumentError, "whole number of heads"),
        (
            half(4, 64),
            half(16, 64),
            half(4, 16),
            {"heads": (8, 8, 8)},
            InvalidArgumentError,
            r"need \[4, 24\] with the heads",
        ),
        (half(4, 64), half(16, 64), half(4, 20), {"heads": (8, 4, 8)}, UnsupportedError, "multiple of 8"),
        (half(2, 4, 64), half(3, 8, 64), half(4, 8), {"sum_batches": True}, InvalidArgumentError, "sum_batches needs"),
        (
            half(4, 64),
            half(8, 64),
            half(4, 8),
            {"options": Options(kernel="wide_64x64")},
            UnsupportedError,
            "other operands",
        ),
    ],
)
def test_bad_arguments(a, b, d, keywords, error, message):
    with pytest.raises(error, match=message):
        ferrogemm.explain_gemm(a, b, d, context=H100, **keywords)
