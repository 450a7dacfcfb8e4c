"""Weights in GGUF's blocks."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.experts import GPT_OSS, Layer
from support.formats import GGUF_BYTES, GGUF_KINDS
from support.layers import GGUF_FORMATS, Weights, blank, floats, relative_error, rounded
from support.memory import Placed, column_major, padded, row_major, with_workspace
from support.products import Product

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError

# Those that the package can quantise to.
TYPES = [DType.GGUF_Q8_0, DType.GGUF_Q4_0, DType.GGUF_MXFP4]


def linear(device, a, b, **keywords):
    d = blank(device, (*a.shape[:-1], b.shape[-2]))
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, a.tensor, b, d.tensor, **keywords)
    return d.values()


def quantised_by_gguf(values, dtype):
    """Its bytes, and what it reads from them."""
    kind = GGUF_KINDS[dtype]
    stored = gguf.quants.quantize(values.astype(np.float32), kind)
    return stored, gguf.quants.dequantize(stored, kind)


@pytest.mark.parametrize("dtype", TYPES)
def test_each_weight_is_the_one_that_the_gguf_package_reads(device, dtype):
    random = np.random.default_rng(0)
    stored, values = quantised_by_gguf(random.normal(size=(70, 160)) * 2.0 ** random.integers(-12, 12, (70, 1)), dtype)
    b, eye = Placed(device, stored, dtype), np.eye(160)
    for rows in (160, 8):
        found = np.concatenate([linear(device, floats(device, part), b.tensor) for part in np.split(eye, 160 // rows)])
        # Hopper's kernels for more than a few tokens round them.
        may_round = device != CPU and ferrogemm.device_info().path == "hopper" and rows > 16
        assert np.array_equal(found, values.T) or (may_round and np.array_equal(found, rounded(values.T, DType.BF16)))


@pytest.mark.parametrize("dtype", TYPES)
def test_arrays_of_bytes_describe_themselves(dtype):
    random = np.random.default_rng(1)
    (stored, values), x = quantised_by_gguf(random.normal(size=(9, 128)), dtype), random.normal(size=(3, 64))
    first_half = Tensor.of(stored[:, : 2 * GGUF_BYTES[dtype]], dtype)
    found = ferrogemm.linear(x.astype(np.float32), first_half, np.empty((3, 9), np.float32))
    assert relative_error(found, x @ values[:, :64].T) < 3e-3
    with pytest.raises(InvalidArgumentError, match=f"whole blocks of {GGUF_BYTES[dtype]} bytes"):
        Tensor.of(stored[:, :-1], dtype)


@pytest.mark.parametrize("name", GGUF_FORMATS)
@pytest.mark.parametrize("tokens", [DType.F32, DType.F16, DType.BF16])
@pytest.mark.parametrize(
    "shape", [(1, 70, 2880), (8, 33, 32), (2, 5, 40, 1056), (16, 200, 512), (150, 136, 288), (3, 8, 0)]
)
def test_a_linear_layer_rounds_its_tokens_to_bf16(device, name, tokens, shape):
    *front, n, k = shape
    random = np.random.default_rng(k)
    x, bias, b = rounded(random.normal(size=(*front, k)), tokens), random.normal(size=n), Weights(device, name, (n, k))
    placed_bias = floats(device, bias)
    for layout in (row_major, column_major):
        keywords = {"bias": placed_bias.tensor, "options": Options(dependent_launch=True)}
        found = linear(device, floats(device, x, tokens, layout), b.operand, **keywords)
        assert relative_error(found, b.inputs(x) @ b.values.T + bias) < 2e-6


@pytest.mark.parametrize("dtype", GGUF_KINDS)
@pytest.mark.parametrize("m", [3, 30, 130])
def test_rows_may_start_anywhere(device, dtype, m):
    for offset in (0, 1, 15) if dtype == DType.GGUF_MXFP4 else (0, 2, 8, 14):
        layouts = {"b": padded(1, 3 * GGUF_BYTES[dtype])}
        Product(device, m, 70, 1120, batch=(2,), gguf=dtype, layouts=layouts, offsets={"b": offset}).check()


def test_mxfp4_scales_keep_their_whole_range(device):
    stored = np.full((256, 17), 0x11, np.uint8)
    stored[:, 0] = np.arange(256)
    b = Placed(device, stored, DType.GGUF_MXFP4)
    found = linear(device, floats(device, np.eye(32)[:1]), b.tensor)
    np.testing.assert_array_equal(found[0], [*2.0 ** np.arange(-128, 127), np.nan])


@pytest.mark.parametrize("name", GGUF_FORMATS)
@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_a_layer_of_experts_on_fp32_tokens(device, name, tokens):
    layer = Layer(device, name, tokens=tokens, model_width=288, width=96)
    layer.placed["tokens"] = floats(device, layer.x * (1 + 2**-10))
    layer.check()
    layer.check(biased=True, activation=GPT_OSS)


def test_the_two_products_of_a_layer_may_differ_in_format(device):
    layer = Layer(device, "gguffp4", width=64)
    layer.down = Weights(device, "ggufq8", layer.down.values.shape)
    layer.check()


@pytest.mark.parametrize(("card", "path"), [("h200", "hopper"), ("spark", "portable")])
@pytest.mark.parametrize(("m", "workspace"), [(2, 0), (17, 17 * 4096 * 2)])
def test_the_weights_are_never_copied(card, path, m, workspace):
    a, b = Tensor(0, DType.F32, (m, 4096)), Tensor(0, DType.GGUF_Q8_0, (4096, 4096))
    plan = ferrogemm.explain_linear(a, b, a, context=Context.model(card, path=path))
    assert (plan.path, plan.slow, plan.workspace_bytes) == (path, False, workspace)


def test_eight_tokens_need_no_workspace(gpu):
    x, b, d = np.ones((8, 64)), Weights(gpu, "ggufq8", (40, 64)), blank(gpu, (8, 40))
    a = floats(gpu, x)
    ferrogemm.linear(a.tensor, b.operand, d.tensor)
    assert np.array_equal(d.values(), x @ b.values.T)


def test_bad_arguments():
    a, weights, d = floats(CPU, np.ones((4, 64))), Weights(CPU, "ggufq8", (4, 64)), blank(CPU, (4, 4))
    b = weights.operand
    for given, keywords, error, message in [
        (replace(b, shape=(4, 48)), {}, InvalidArgumentError, "whole, contiguous blocks of 32"),
        (replace(b, strides=(68, 1)), {}, InvalidArgumentError, "whole, contiguous blocks of 32"),
        (replace(b, address=b.address + 1), {}, InvalidArgumentError, "aligned to 2 bytes"),
        (replace(b, shape=(4, 32)), {}, InvalidArgumentError, "must be the same K"),
        ((b, a.tensor), {}, UnsupportedError, "only E4M3, .* can be scaled"),
        (b, {"block_k": 32}, InvalidArgumentError, "nothing is quantised"),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.linear(a.tensor, given, d.tensor, **keywords)
    with pytest.raises(UnsupportedError, match=r"must be BF16 to meet b\.data of GGUF"):
        ferrogemm.gemm(replace(a.tensor, dtype=DType.F16), b, d.tensor)
    with pytest.raises(UnsupportedError, match="for a layer's weights"):
        ferrogemm.gemm(b, b, d.tensor)
    assert d.is_untouched()
