"""Every GGUF type on the CPU context, against the `gguf` package. Blocks are random bytes, so no code goes untried."""

import numpy as np
import pytest
from support.formats import decode, encode
from support.layers import relative_error, rounded

import ferrogemm
from ferrogemm import Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError

gguf = pytest.importorskip("gguf")
TYPES = [dtype for dtype in DType if dtype.name.startswith("GGUF_")]
ON_A_GPU = {DType.GGUF_Q8_0, DType.GGUF_Q4_0, DType.GGUF_MXFP4}
each_type = pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)


def random_weights(dtype, *shape, largest=np.inf):
    """Their tensor, and the values that the package reads. Blocks with a value past `largest` are drawn again."""
    kind, random = gguf.GGMLQuantizationType[dtype.name.removeprefix("GGUF_")], np.random.default_rng(shape)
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
        return Tensor.of(stored, dtype), gguf.dequantize(stored, kind)


def test_these_are_the_types():
    names = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ2_XXS MXFP4"
    assert {dtype.name for dtype in TYPES} == {f"GGUF_{name}" for name in names.split()}


@each_type
def test_dequantize_gives_the_packages_bits(dtype):
    weights, expected = random_weights(dtype, 2, 100, 2304)
    found, is_nan = ferrogemm.dequantize(weights, np.empty_like(expected)), np.isnan(expected)
    assert np.array_equal(np.isnan(found), is_nan)
    assert np.array_equal(found.view(np.uint32)[~is_nan], expected.view(np.uint32)[~is_nan])
    transposed = np.empty((2, 2304, 100), np.uint16).swapaxes(1, 2)
    ferrogemm.dequantize(weights, Tensor.of(transposed, DType.BF16))
    assert np.array_equal(transposed[~is_nan], encode(expected, DType.BF16)[~is_nan])
    assert np.isnan(decode(transposed, DType.BF16)[is_nan]).all()


@each_type
@pytest.mark.parametrize("rows", [1, 16, 17])
def test_a_linear_layer(dtype, rows):
    (weights, values), x = (
        random_weights(dtype, 70, 2304, largest=1),
        np.random.default_rng(0).normal(size=(rows, 2304)),
    )
    found = ferrogemm.linear(x.astype(np.float32), weights, np.empty((rows, 70), np.float32))
    assert relative_error(found, rounded(x, DType.BF16) @ values.T) < 1e-6


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_whose_three_weights_differ_in_type(tokens):
    types = DType.GGUF_IQ2_XXS, DType.GGUF_Q4_K, DType.GGUF_Q2_K
    (gate, gates), (up, ups), (down, downs) = (random_weights(dtype, 3, 256, 256, largest=0.3) for dtype in types)
    random = np.random.default_rng(1)
    x, ids = rounded(random.normal(size=(tokens, 256)), DType.BF16), random.integers(0, 3, (tokens, 2))
    g, u = (np.einsum("tjih,th->tji", each[ids], x) for each in (gates, ups))
    expected = np.einsum("tjhi,tji->th", downs[ids], rounded(g / (1 + np.exp(-g)) * u, DType.BF16))
    x, shares = x.astype(np.float32), np.ones(ids.shape, np.float32)
    found = ferrogemm.moe(x, ids, shares, gate, down, np.empty_like(x), up=up, options=Options(batch_invariant=True))
    assert relative_error(found, expected) < 1e-3


@each_type
def test_a_gpu_names_what_it_has_no_kernel_for(dtype):
    h100, x, ids = Context.model("h100"), Tensor(0, DType.F32, (4, 256)), Tensor(0, DType.I32, (4, 2))
    one, experts = Tensor(0, dtype, (256, 256)), Tensor(0, dtype, (3, 256, 256))
    for explain in [
        lambda: ferrogemm.explain_linear(x, one, x, context=h100),
        lambda: ferrogemm.explain_mlp(x, one, one, x, up=one, context=h100),
        lambda: ferrogemm.explain_moe(
            x, ids, Tensor(0, DType.F32, (4, 2)), experts, experts, x, up=experts, context=h100
        ),
    ]:
        if dtype in ON_A_GPU:
            assert explain().path == "portable"
        else:
            with pytest.raises(UnsupportedError, match=f"has type {dtype.name}, which only the CPU context"):
                explain()


def test_bad_arguments_of_dequantize():
    (weights, values), output = random_weights(DType.GGUF_Q4_K, 4, 256), np.zeros((4, 512), np.float32)
    with pytest.raises(InvalidArgumentError, match=r"values has shape \[4, 512\]"):
        ferrogemm.dequantize(weights, output)
    with pytest.raises(UnsupportedError, match="can be scaled"):
        ferrogemm.dequantize((weights, values), output[:, :256])
    with pytest.raises(InvalidArgumentError, match="GGUF_Q4_K"):
        ferrogemm.quantize(output[:, :256], (weights, values))
    assert not output.any()
