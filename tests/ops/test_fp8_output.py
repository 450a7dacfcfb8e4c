"""A product's output in E4M3, with its scales, its clamp and its count."""

import numpy as np
import pytest
from support import cuda
from support.formats import E4M3_VALUES, encode
from support.fp8_output import Fp8Output
from support.layers import blank
from support.memory import aligned_column_major, column_major, padded
from support.products import KERNEL_FORMATS, Product, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError

QUANTIZING = [name for name in ferrogemm.kernel_names() if name.startswith(("wide_128x128", "wide_128x256"))]
SIZES = [(1, 4096, 256), (300, 392, 384), (130, 75, 128), (0, 64, 128), (3, 40, 0)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("scale_type", [DType.UE8M0X4, DType.UE8M0, DType.F32])
@pytest.mark.parametrize("clamp", [0, 100.5])
def test_it_is_the_quantised_bf16_output(device, size, scale_type, clamp):
    product = Product(device, *size, types={"bias": DType.F32, "c": DType.BF16}, alpha=0.5)
    Fp8Output(product, scale_type, scale_layout=aligned_column_major).check(clamp)


@pytest.mark.parametrize("form", ["16bit", "fp4", "int4"])
@pytest.mark.parametrize("layout", [padded(16), padded(1, 1), column_major])
def test_other_formats_batches_and_layouts(device, form, layout):
    Fp8Output(Product(device, 70, 264, 256, batch=(3,), **KERNEL_FORMATS[form]), layout=layout).check(50)


@pytest.mark.parametrize("size", SIZES[:3])
def test_scales_in_tiles(device, size):
    Fp8Output(Product(device, *size, batch=(2,)), tiled=True).check()


@pytest.mark.parametrize("kernel", QUANTIZING)
def test_a_kernel_that_quantises_as_it_stores(gpu, kernel):
    for size, scale_type, tiled in [((300, 800, 384), DType.UE8M0X4, True), ((133, 96, 128), DType.F32, False)]:
        product = Product(gpu, *size, batch=(2,), **KERNEL_FORMATS[format_of(kernel)])
        for share in ("none", "weights", "tokens"):
            options = Options(kernel=f"{kernel},share={share}", sm_budget=4)
            Fp8Output(product, scale_type, tiled=tiled).check(options=options, clamped_count=None)


@pytest.mark.parametrize("kernel", ["wide_128x256"])
@pytest.mark.parametrize("least", [0, 1e-4])
def test_it_has_the_bits_of_two_kernels_from_tiny_sums_to_huge_ones(gpu, kernel, least):
    product = Product(gpu, 280, 512, 256)
    scales = np.append(2.0 ** np.arange(-149, 128), [0, np.inf, np.nan])[:, None].repeat(2, 1)
    product.placed["a_scales"].write(encode(scales, DType.F32))
    one, two = (Fp8Output(product, DType.UE8M0) for _ in range(2))
    settings = {"options": Options(kernel=kernel), "least_magnitude": least}
    one.launch(**settings, clamped_count=None), two.launch(**settings)
    np.testing.assert_array_equal(one.scales.bits(), two.scales.bits())
    np.testing.assert_array_equal(E4M3_VALUES[one.data.bits()], E4M3_VALUES[two.data.bits()])


def test_many_rows_take_one_launch_unless_there_is_more_to_do():
    def plan(m=4096, n=7168, **keywords):
        a, b = (
            (Tensor(0, DType.E4M3, (rows, 2048)), Tensor(0, DType.F32, (rows // side, 16)))
            for rows, side in [(m, 1), (n, 128)]
        )
        outputs = {"d": Tensor(0, DType.E4M3, (m, n)), "d_scales": Tensor(0, DType.UE8M0X4, (m, n // 128))}
        return ferrogemm.explain_gemm(a, b, **outputs, **keywords, context=Context.model("h100", path="hopper"))

    assert (plan().workspace_bytes, "quantises d as it stores" in plan().text) == (0, True)
    assert plan(clamp=7).workspace_bytes == plan(alpha=2).workspace_bytes == 2 * 4096 * 7168
    assert plan(1).workspace_bytes == 2 * 7168


def test_few_rows_do_without_the_workspace_that_many_do_not_need(gpu, gpu_path):
    if gpu_path != "hopper":
        pytest.skip("only Hopper's kernels quantise their output")
    output = Fp8Output(product := Product(gpu, 1, 4096, 256))
    output.check()
    expected = output.data.bits()
    output.data.poison()
    ferrogemm.gemm(**product.arguments() | {"d": output.data.tensor}, d_scales=output.scales.tensor)
    np.testing.assert_array_equal(output.data.bits(), expected)


def test_a_nan_stays_in_its_row_and_is_not_counted(device):
    output = Fp8Output(product := Product(device, 3, 64, 128), DType.F32)
    product.placed["a_scales"].write(encode([[1], [np.nan], [1]], DType.F32))
    output.launch(clamp=1e6)
    assert (np.isnan(output.values()).mean(1).tolist(), output.count.bits()[0]) == ([0, 1, 0], 0)


def test_the_least_magnitude_bounds_the_scales(device):
    output = Fp8Output(Product(device, 2, 64, 128, values={"a": 0}), DType.F32)
    output.launch(least_magnitude=1e-4)
    assert (output.scales.values() == 2.0**-22).all()


def test_each_replay_of_a_graph_counts_afresh(gpu):
    output, stream = Fp8Output(product := Product(gpu, 70, 264, 256)), cuda.new_stream()
    output.check(50)
    count, workspace = output.count.bits(), blank(gpu, 1 << 20, DType.UE8M0)
    with cuda.capture(stream) as replay:
        given = {"d": output.data.tensor, "d_scales": output.scales.tensor, "clamped_count": output.count.tensor}
        ferrogemm.gemm(**product.arguments() | given, clamp=50, workspace=workspace.tensor, stream=stream)
    replay(), replay()
    assert output.count.bits() == count > 0


def test_bad_arguments():
    output, narrow = Fp8Output(product := Product(CPU, 4, 256, 128)), blank(CPU, (4, 1), DType.UE8M0X4)
    for changes, message in [
        ({"clamp": -1}, "clamp is -1"),
        ({"d_scales": narrow.tensor}, "a scale for each 32"),
        ({"d": product.d.tensor}, "d has type BF16"),
        ({"d": product.d.tensor, "d_scales": None}, "d_scales is absent"),
        ({"d_scales": None, "clamped_count": None}, "d has type E4M3"),
        ({"heads": (64, 0, 64)}, "head gaps"),
    ]:
        with pytest.raises((InvalidArgumentError, UnsupportedError), match=message):
            output.launch(**changes)
        assert all(each.is_untouched() for each in (output.data, output.scales, output.count, product.d))
