"""The product that quantises its own activations."""

from dataclasses import replace

import numpy as np
import pytest
from support.layers import (
    CODE_FORMATS,
    WEIGHT_FORMATS,
    WEIGHTS_OF_KERNELS,
    Weights,
    blank,
    floats,
    relative_error,
    rounded,
)
from support.memory import column_major, row_major, with_workspace
from support.products import PRODUCT_KERNELS, cdiv, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Operand, Options, Tensor, UnsupportedError

LOW_KERNELS = [name for name in PRODUCT_KERNELS if name.startswith(("mixed_8x", "mixed_16x"))]


def linear(device, *arguments, **keywords):
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, *arguments, **keywords)


@pytest.mark.parametrize("name", WEIGHT_FORMATS | CODE_FORMATS)
@pytest.mark.parametrize(
    "shape", [(1, 576, 1024), (16, 72, 360), (2, 11, 200, 416), (2, 130, 40, 288), (3, 8, 0), (0, 8, 64)]
)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_it_matches_the_reference(device, name, shape, power_of_two):
    *front, n, k = shape
    random = np.random.default_rng(k)
    x, bias, c = (rounded(random.normal(size=size), DType.BF16) for size in ((*front, k), n, (*front, n)))
    a, placed_bias = floats(device, x, DType.BF16), floats(device, bias)
    b, d = Weights(device, name, (n, k)), floats(device, c)
    keywords = {"power_of_two_scales": power_of_two, "options": Options(dependent_launch=True)}
    linear(device, a.tensor, b.operand, d.tensor, c=d.tensor, bias=placed_bias.tensor, **keywords)
    assert relative_error(d.values(), b.inputs(x, 0, power_of_two) @ b.values.T + bias + c) < (
        1e-6 if device == CPU else 1e-3
    )


def assert_the_bits_of_quantize_and_gemm(device, a, b, block_k, options):
    (m, k), n = a.shape, b.values.shape[0]
    codes, scales = blank(device, (m, k), DType.E4M3), blank(device, (m, cdiv(k, block_k)))
    fused, apart = (blank(device, (m, n)) for _ in range(2))
    for power_of_two in (False, True):
        keywords = {"power_of_two_scales": power_of_two}
        linear(device, a.tensor, b.operand, fused.tensor, block_k=block_k, options=options, **keywords)
        quantised = ferrogemm.quantize(a.tensor, Operand(codes.tensor, scales.tensor, 1, block_k), **keywords)
        ferrogemm.gemm(quantised, b.operand, apart.tensor, options=options)
        assert np.array_equal(fused.bits(), apart.bits())


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32])
@pytest.mark.parametrize("layout", [row_major, column_major])
@pytest.mark.parametrize("m", [3, 20])
def test_the_bits_are_those_of_quantize_and_gemm(device, dtype, layout, m):
    a = floats(device, np.random.default_rng(1).normal(size=(m, 400)), dtype, layout)
    assert_the_bits_of_quantize_and_gemm(
        device, a, Weights(device, "fp8", (200, 400)), 128, Options(batch_invariant=True)
    )


@pytest.mark.parametrize("kernel", [name for name in LOW_KERNELS if WEIGHTS_OF_KERNELS[format_of(name)][1]])
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32])
def test_every_kernel_that_quantises(gpu, kernel, dtype):
    name, block_k = WEIGHTS_OF_KERNELS[format_of(kernel)]
    b, random = Weights(gpu, name, (328, 2448)), np.random.default_rng(3)
    for m, settings in [(1, ",split=3"), (5, ",split=1,stages=2"), (16, "")]:
        a = floats(gpu, random.normal(size=(m, 2448)) * 2.0 ** random.integers(-9, 9, (m, 1)), dtype)
        plan = ferrogemm.explain_linear(
            a.tensor,
            b.operand,
            Tensor(0, DType.F32, (m, 328), device=gpu),
            block_k=block_k,
            options=Options(kernel=kernel + settings),
        )
        assert plan.workspace_bytes == 0
        assert_the_bits_of_quantize_and_gemm(gpu, a, b, block_k, Options(kernel=plan.kernel))


@pytest.mark.parametrize("kernel", [name for name in LOW_KERNELS if not WEIGHTS_OF_KERNELS[format_of(name)][1]])
@pytest.mark.parametrize("dtype", [DType.F16, DType.F32])
def test_every_kernel_that_rounds(gpu, kernel, dtype):
    k = 2304 if "gguf" in kernel else 2448
    b, random = Weights(gpu, format_of(kernel), (328, k)), np.random.default_rng(3)
    for m, settings in [(1, ",split=3"), (5, ",split=1,stages=2"), (16, ",split=2")]:
        x, options = rounded(random.normal(size=(m, k)), dtype), Options(kernel=kernel + settings)
        (a, fused), (narrow, apart) = ((floats(gpu, x, each), blank(gpu, (m, 328))) for each in (dtype, DType.BF16))
        ferrogemm.linear(a.tensor, b.operand, fused.tensor, options=options)
        ferrogemm.gemm(narrow.tensor, b.operand, apart.tensor, options=options)
        assert np.array_equal(fused.bits(), apart.bits())
        assert relative_error(fused.values(), b.inputs(x) @ b.values.T) < 1e-5


def test_fp4_weights_may_meet_narrow_blocks(device):
    x = np.random.default_rng(2).normal(size=(4, 128)) * np.repeat([1e6, 1, 1, 1], 32)
    a, b, d = floats(device, x), Weights(device, "fp4", (8, 128)), blank(device, (4, 8))
    linear(device, a.tensor, b.operand, d.tensor, block_k=32)
    assert relative_error(d.values(), b.inputs(x, 32) @ b.values.T) < (1e-6 if device == CPU else 1e-3)


def test_bad_arguments(device):
    a, b, d = floats(device, np.ones((4, 128))), Weights(device, "fp8", (4, 128)), blank(device, (4, 4))
    for tensor, keywords, error, message in [
        (replace(a.tensor, dtype=DType.E4M3), {}, InvalidArgumentError, "a has type E4M3"),
        (replace(a.tensor, shape=(4, 64)), {}, InvalidArgumentError, "must be the same K"),
        (replace(a.tensor, address=d.tensor.address), {}, InvalidArgumentError, "d overlaps a in memory"),
        (a.tensor, {"block_k": 32}, UnsupportedError, "block_k is 32, but must be 0 or one that b.data takes: 128"),
    ]:
        with pytest.raises(error, match=message):
            linear(device, tensor, b.operand, d.tensor, **keywords)
    assert d.is_untouched()


def test_16_bit_weights_take_their_own_type_and_no_block():
    a, b, d = (Tensor(0, DType.BF16, (8, 8)) for _ in range(3))
    with pytest.raises(UnsupportedError, match="a has type F16, but must be BF16"):
        ferrogemm.explain_linear(replace(a, dtype=DType.F16), b, d)
    with pytest.raises(InvalidArgumentError, match="block_k is 32, but nothing is quantised"):
        ferrogemm.explain_linear(a, b, d, block_k=32)


def test_the_quantisers_default_fp4_block_is_the_one_that_products_take():
    w, a = floats(CPU, np.arange(128).reshape(2, 64) % 4 * 2), floats(CPU, np.ones((1, 64)))
    codes, scales, d = blank(CPU, (2, 32), DType.E4M3), blank(CPU, (2, 2), DType.UE8M0), blank(CPU, (1, 2))
    b = ferrogemm.quantize(w.tensor, (Tensor(codes.tensor.address, DType.E2M1, (2, 64)), scales.tensor))
    ferrogemm.linear(a.tensor, b, d.tensor, power_of_two_scales=True)
    assert d.values().tolist() == [[192, 192]]


def test_up_to_16_tokens_need_no_workspace_and_give_the_same_result_with_it(gpu):
    x, b = rounded(np.random.default_rng(0).normal(size=(16, 512)), DType.BF16), Weights(gpu, "fp8", (256, 512))
    a, d, options = floats(gpu, x, DType.BF16), blank(gpu, (16, 256)), Options(unsplit_k=True)
    with_workspace(gpu, ferrogemm.linear, ferrogemm.explain_linear, a.tensor, b.operand, d.tensor, options=options)
    apart = d.bits()
    if ferrogemm.explain_linear(a.tensor, b.operand, d.tensor).path == "hopper":
        d.poison(), ferrogemm.linear(a.tensor, b.operand, d.tensor, options=options)
    assert np.array_equal(d.bits(), apart)
    assert relative_error(d.values(), b.inputs(x) @ b.values.T) < 1e-3


@pytest.mark.parametrize("m", [1, 8, 9, 17])
def test_few_tokens_take_one_launch_and_no_workspace(m):
    a, d = Tensor(0, DType.BF16, (m, 7168)), Tensor(0, DType.BF16, (m, 576))
    b = Tensor(0, DType.E4M3, (576, 7168)), Tensor(0, DType.F32, (5, 56))
    plan = ferrogemm.explain_linear(a, b, d, context=Context.model("h200", path="hopper"))
    assert (plan.workspace_bytes == 0) == ("quantises a as it loads it" in plan.text) == (m <= 8)


def test_the_query_gives_the_workspace():
    a, d, card = (
        Tensor(0, DType.BF16, (16, 360)),
        Tensor(0, DType.BF16, (16, 128)),
        Context.model("h200", path="hopper"),
    )
    b = Operand(Tensor(0, DType.E4M3, (128, 360), (368, 1)), Tensor(0, DType.F32, (1, 3)))
    plan = ferrogemm.explain_linear(a, b, d, context=card)
    assert (plan.path, plan.workspace_bytes) == ("hopper", 256 + 16 * 368)
    assert ferrogemm.explain_linear(a, b, d).workspace_bytes == 0
    with pytest.raises(UnsupportedError, match="not contiguous along K"):
        ferrogemm.explain_linear(a, b._replace(data=replace(b.data, strides=(1, 128))), d, context=card)
