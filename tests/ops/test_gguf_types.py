"""Every GGUF type, against the `gguf` package. Blocks are random bytes, so no code goes untried."""

import gguf
import numpy as np
import pytest
from support.formats import GGUF_KINDS, decode, encode
from support.groups import integers
from support.layers import blank, floats, relative_error, rounded
from support.memory import Placed, column_major, with_workspace
from support.products import GGUF_KERNELS, PRODUCT_KERNELS, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError

each_type = pytest.mark.parametrize("dtype", GGUF_KINDS, ids=lambda dtype: dtype.name)


def random_weights(device, dtype, *shape, largest=np.inf):
    """They, and the values that the package reads. Blocks with a value past `largest` are drawn again."""
    kind, random = GGUF_KINDS[dtype], np.random.default_rng(shape)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (4000 + 8 * np.prod(shape) // values, size), np.uint8)
    with np.errstate(all="ignore"):
        reach = np.abs(gguf.dequantize(blocks, kind)).max(1)
        # To ggml an MXFP4 scale of 255 is a number, and to the standard NaN.
        blocks = (
            blocks[(reach <= largest) & (blocks[:, 0] != 255)]
            if dtype == DType.GGUF_MXFP4 or largest < np.inf
            else blocks
        )
        stored = np.resize(blocks, (*shape[:-1], shape[-1] // values * size))
        return Placed(device, stored, dtype), gguf.dequantize(stored, kind)


def test_these_are_the_types():
    names = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ2_XXS MXFP4"
    assert {dtype.name for dtype in GGUF_KINDS} == {f"GGUF_{name}" for name in names.split()}


@each_type
def test_dequantize_gives_the_packages_bits(device, dtype):
    weights, expected = random_weights(device, dtype, 2, 100, 2304)
    found, is_nan = blank(device, expected.shape), np.isnan(expected)
    ferrogemm.dequantize(weights.tensor, found.tensor)
    assert np.array_equal(np.isnan(found.values()), is_nan)
    assert np.array_equal(found.bits()[~is_nan], expected.view(np.uint32)[~is_nan])
    transposed = floats(device, np.zeros(expected.shape), DType.BF16, column_major)
    ferrogemm.dequantize(weights.tensor, transposed.tensor)
    assert np.array_equal(transposed.bits()[~is_nan], encode(expected, DType.BF16)[~is_nan])
    assert np.isnan(decode(transposed.bits(), DType.BF16)[is_nan]).all()


@pytest.mark.parametrize("kernel", [name for name in PRODUCT_KERNELS if format_of(name) in GGUF_KERNELS])
def test_every_kernel_multiplies_by_those_values_or_their_nearest_in_bf16(gpu, kernel):
    weights, values = random_weights(gpu, GGUF_KERNELS[format_of(kernel)], 150, 512, largest=1e30)
    eye, found = floats(gpu, np.eye(512), DType.BF16), blank(gpu, (512, 150))
    with_workspace(
        gpu,
        ferrogemm.gemm,
        ferrogemm.explain_gemm,
        eye.tensor,
        weights.tensor,
        found.tensor,
        options=Options(kernel=kernel),
    )
    # An offset is added in FP32, beside a larger multiple of the scale.
    of_runs = np.abs(values).reshape(150, -1, 16).max(2).repeat(16, 1)
    assert (np.abs(found.values().T - values) <= 2**-8 * np.abs(values) + 2**-14 * of_runs + 2**-126).all()


@each_type
@pytest.mark.parametrize("rows", [1, 16, 17])
def test_a_linear_layer(device, dtype, rows):
    weights, values = random_weights(device, dtype, 70, 2304, largest=1)
    x = rounded(np.random.default_rng(0).normal(size=(rows, 2304)), DType.F32)
    a, d = floats(device, x), blank(device, (rows, 70))
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, a.tensor, weights.tensor, d.tensor)
    assert relative_error(d.values(), rounded(x, DType.BF16) @ values.T) < (1e-6 if device == CPU else 3e-3)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_whose_three_weights_differ_in_type(device, tokens):
    types = DType.GGUF_IQ2_XXS, DType.GGUF_Q4_K, DType.GGUF_Q2_K
    (gate, gates), (up, ups), (down, downs) = (
        random_weights(device, dtype, 3, 256, 256, largest=0.3) for dtype in types
    )
    random = np.random.default_rng(1)
    x, ids = rounded(random.normal(size=(tokens, 256)), DType.BF16), random.integers(0, 3, (tokens, 2))
    g, u = (np.einsum("tjih,th->tji", each[ids], x) for each in (gates, ups))
    expected = np.einsum("tjhi,tji->th", downs[ids], rounded(g / (1 + np.exp(-g)) * u, DType.BF16))
    placed = (
        floats(device, x),
        integers(device, ids),
        floats(device, np.ones(ids.shape)),
        gate,
        down,
        blank(device, x.shape),
    )
    keywords = {"up": up.tensor, "options": Options(batch_invariant=True)}
    with_workspace(device, ferrogemm.moe, ferrogemm.explain_moe, *(each.tensor for each in placed), **keywords)
    assert relative_error(placed[-1].values(), expected) < (1e-3 if device == CPU else 8e-3)


@each_type
@pytest.mark.parametrize("rows", [1, 100, 5000])
def test_hopper_has_tuned_kernels_for_it(dtype, rows):
    x, weights = Tensor(0, DType.F32, (rows, 768)), Tensor(0, dtype, (768, 768))
    plan = ferrogemm.explain_linear(x, weights, x, context=Context.model("h100", path="hopper"))
    assert (plan.path, plan.slow) == ("hopper", False)


def test_bad_arguments_of_dequantize():
    (placed, values), output = random_weights(CPU, DType.GGUF_Q4_K, 4, 256), np.zeros((4, 512), np.float32)
    weights = placed.tensor
    with pytest.raises(InvalidArgumentError, match=r"values has shape \[4, 512\]"):
        ferrogemm.dequantize(weights, output)
    with pytest.raises(UnsupportedError, match="can be scaled"):
        ferrogemm.dequantize((weights, values), output[:, :256])
    with pytest.raises(InvalidArgumentError, match="GGUF_Q4_K"):
        ferrogemm.quantize(output[:, :256], (weights, values))
    assert not output.any()
