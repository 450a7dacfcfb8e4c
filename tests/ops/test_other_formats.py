"""The formats that only the CPU context reads, in every operation and off the grid; and that a GPU refuses them."""

from dataclasses import replace

import numpy as np
import pytest
from support.formats import E2M1_VALUES, E4M3_VALUES, encode
from support.layers import relative_error, rounded, through_e4m3

import ferrogemm
from ferrogemm import WHOLE, Context, DType, InvalidArgumentError, Operand, Packing, Tensor, UnsupportedError

# The type, the block, and what else there is.
FORMATS = {
    "fp8 by channel": (DType.E4M3, (1, WHOLE), ""),
    "fp8 by tensor": (DType.E4M3, (WHOLE, WHOLE), ""),
    "fp8 64x64": (DType.E4M3, (64, 64), ""),
    "fp8 96x160": (DType.E4M3, (96, 160), ""),
    "fp8, weights only": (DType.E4M3, (128, 128), "weight_only"),
    "mxfp4, weights only": (DType.E2M1, (1, 32), "weight_only"),
    "nvfp4": (DType.E2M1, (1, 16), "global"),
    "int8": (DType.I8, (1, WHOLE), ""),
    "int8 in words": (DType.U8X4, (1, 128), "zeros"),
    "int4": (DType.U4X8, (1, 32), ""),
    "int4 with zero points": (DType.U4X8, (1, 64), "zeros"),
    "gptq": (DType.U4X8, (1, 128), "zeros gptq"),
    "awq": (DType.U4X8, (1, 128), "zeros awq"),
}
each_format = pytest.mark.parametrize("name", FORMATS)


def in_words(codes, dtype, axis, order=range(8)):
    count = {DType.U4X8: 8, DType.U8X4: 4}[dtype]
    codes = np.moveaxis(codes, axis, -1)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    words = sum(codes[..., index::count] << 32 // count * place for place, index in enumerate(order[:count]))
    return np.moveaxis(words.astype(np.uint32), -1, axis)


class Weights:
    def __init__(self, name, *shape):
        (dtype, self.block, self.more), random = FORMATS[name], np.random.default_rng(shape)
        rows, columns = (np.arange(extent) // side for extent, side in zip(shape[-2:], self.block, strict=True))
        scales = random.choice(E4M3_VALUES[8:40], (*shape[:-2], rows[-1] + 1, columns[-1] + 1))
        self.operand = Operand(None, scales.astype(np.float32), *self.block)
        if dtype in (DType.U4X8, DType.U8X4):
            values = self._integers(random, dtype, shape, columns)
        else:
            values = random.choice(E2M1_VALUES, shape) if dtype == DType.E2M1 else random.integers(-16, 17, shape)
            self._set(data=Tensor.of(values.astype(np.int8) if dtype == DType.I8 else encode(values, dtype), dtype))
        if "global" in self.more:
            factors = random.uniform(0.1, 1, shape[:-1]).astype(np.float32)
            self._set(scales=Tensor.of(np.searchsorted(E4M3_VALUES[:127], scales).astype(np.uint8), DType.E4M3))
            self._set(global_scales=factors, block_k=0)
            values = values * factors[..., None]
        self.values = values * scales[..., rows[:, None], columns]
        self.keywords = {"weight_only": "weight_only" in self.more}
        self.meets_fp8 = dtype == DType.E4M3 and not self.more

    def _set(self, **fields):
        self.operand = self.operand._replace(**fields)

    def _integers(self, random, dtype, shape, columns):
        levels, is_awq, is_gptq = 16 if dtype == DType.U4X8 else 256, "awq" in self.more, "gptq" in self.more
        codes, order = random.integers(0, levels, shape), [0, 2, 4, 6, 1, 3, 5, 7] if is_awq else range(8)
        words = in_words(codes, dtype, -2 if is_awq else -1, order)
        # Those two store the transpose.
        words = words.swapaxes(-1, -2).copy().swapaxes(-1, -2) if is_awq or is_gptq else words.copy()
        self._set(data=Tensor.of(words, dtype), packing=Packing.AWQ if is_awq else Packing.GPTQ if is_gptq else 0)
        if "zeros" not in self.more:
            return codes - levels // 2
        zeros = random.integers(0, levels, self.operand.scales.shape)
        self._set(zero_points=Tensor.of(in_words((zeros - is_gptq) % levels, dtype, -2, order), dtype))
        return codes - zeros[..., columns]

    def inputs(self, x, block_k=0):
        return through_e4m3(x, min(block_k or self.block[1], x.shape[-1])) if self.meets_fp8 else rounded(x, DType.BF16)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@each_format
@pytest.mark.parametrize("shape", [(1, 352, 2880), (40, 704, 352)])
def test_a_linear_layer_and_its_weights(name, shape):
    (m, n, k), b = shape, Weights(name, *shape[1:])
    np.testing.assert_allclose(ferrogemm.dequantize(b.operand, np.empty((n, k), np.float32)), b.values, rtol=2e-7)
    found = ferrogemm.linear(normal(m, k), b.operand, np.empty((m, n), np.float32), **b.keywords)
    assert relative_error(found, b.inputs(normal(m, k)) @ b.values.T) < 1e-6


@each_format
def test_grouped_products(name):
    b, x = Weights(name, 3, 72, 352), np.random.default_rng(0).integers(-16, 17, (3, 20, 352))
    static = np.full((3, 1, 1), 0.5, np.float32)
    a = Operand(Tensor.of(encode(x, DType.E4M3), DType.E4M3), static, WHOLE, WHOLE)
    a = a if b.meets_fp8 else Operand(Tensor.of(encode(x / 2, DType.BF16), DType.BF16), None)
    expected, counts = x / 2 @ b.values.swapaxes(1, 2), np.array([20, 0, 7])
    masked = ferrogemm.masked_gemm(a, b.operand, np.zeros((3, 20, 72), np.float32), counts)
    assert relative_error(masked, expected * (np.arange(20) < counts[:, None])[..., None]) < 1e-6
    rows = a._replace(data=replace(a.data, shape=(60, 352), strides=None), scales=static[0] if b.meets_fp8 else None)
    grouped = ferrogemm.grouped_gemm(rows, b.operand, np.zeros((60, 72), np.float32), sizes=np.full(3, 20))
    assert relative_error(grouped, expected.reshape(60, 72)) < 1e-6


def mlp_of(x, first, down, index=()):
    gate, up = np.split(first.inputs(x) @ first.values[index].T, 2, 1)
    return down.inputs(gate / (1 + np.exp(-np.maximum(gate, -80))) * up) @ down.values[index].T


@each_format
@pytest.mark.parametrize("tokens", [1, 30])
def test_a_layer_with_shared_experts_and_an_mlp(name, tokens):
    experts, shared = ([Weights(name, *front, 704, 288), Weights(name, *front, 288, 352)] for front in ([3], []))
    x, ids, shares = normal(tokens, 288) / 64, np.arange(2 * tokens).reshape(-1, 2) % 3, normal(tokens, 2)
    dense, keywords = mlp_of(x, *shared), experts[0].keywords
    assert relative_error(ferrogemm.mlp(x, *(each.operand for each in shared), x.copy(), **keywords), dense) < 3e-3
    routed = sum((shares * (ids == expert)).sum(1, keepdims=True) * mlp_of(x, *experts, expert) for expert in range(3))
    keywords |= {"shared_gate_up": shared[0].operand, "shared_down": shared[1].operand}
    found = ferrogemm.moe(x, ids, shares, *(each.operand for each in experts), x.copy(), **keywords)
    assert relative_error(found, routed + dense) < 3e-3


@pytest.mark.parametrize(("name", "block_k"), [("fp8 by channel", 128), ("fp8 64x64", WHOLE)])
def test_tokens_by_block_or_by_token(name, block_k):
    b, x = Weights(name, 72, 352), normal(5, 352)
    found = ferrogemm.linear(x, b.operand, np.empty((5, 72), np.float32), block_k=block_k)
    assert relative_error(found, b.inputs(x, block_k) @ b.values.T) < 1e-6


@each_format
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_a_gpu_refuses_it_beside_weights_that_it_has_kernels_for(name, tokens):
    h100, x = Context.model("h100"), Tensor(0, DType.BF16, (tokens, 256))
    (one, many), ids = (Weights(name, *front, 256, 256) for front in ([], [3])), Tensor(0, DType.I32, (tokens, 2))
    usual = Operand(Tensor(0, DType.E4M3, (3, 256, 256)), Tensor(0, DType.F32, (3, 2, 2)))
    keywords, layer = {"context": h100, **one.keywords}, (x, ids, replace(ids, dtype=DType.F32))
    shared = {"shared_gate_up": one.operand, "shared_up": one.operand, "shared_down": one.operand}
    for explain in [
        lambda: ferrogemm.explain_linear(x, one.operand, x, **keywords),
        lambda: ferrogemm.explain_mlp(x, one.operand, one.operand, x, up=one.operand, **keywords),
        lambda: ferrogemm.explain_moe(*layer, usual, many.operand, x, up=usual, **keywords),
        lambda: ferrogemm.explain_moe(*layer, usual, usual, x, up=usual, **shared, **keywords),
    ]:
        with pytest.raises(UnsupportedError, match="only the CPU context"):
            explain()


def test_a_gpu_refuses_what_differs_from_its_formats_in_one_thing():
    h100, x = Context.model("h100"), Tensor(0, DType.BF16, (1, 256))
    usual = Operand(Tensor(0, DType.E4M3, (256, 256)), Tensor(0, DType.F32, (2, 2)))
    scaled = usual._replace(global_scales=Tensor(0, DType.F32, (1,)))
    codes = Operand(Tensor(0, DType.E4M3, (1, 256)), Tensor(0, DType.F32, (1, 4)), 1, 64)
    experts, offsets = Tensor(0, DType.BF16, (1, 512, 256)), Tensor(0, DType.I32, (2,))
    gate, tokens = (
        Operand(*(replace(each, shape=(1, *each.shape)) for each in usual[:2])),
        codes._replace(scales=Tensor(0, DType.F32, (1, 2)), block_k=0),
    )
    up = gate._replace(global_scales=scaled.global_scales)
    for explain in [
        lambda: ferrogemm.explain_moe_gate_up(tokens, gate, offsets, x, up=up, context=h100),
        lambda: ferrogemm.explain_mlp(x, usual, usual, x, up=scaled, context=h100),
        lambda: ferrogemm.explain_linear(x, usual, x, block_k=WHOLE, context=h100),
        lambda: ferrogemm.explain_gemm(x, usual, x, context=h100),
        lambda: ferrogemm.explain_moe_gate_up(x, experts, offsets, codes, context=h100),
    ]:
        with pytest.raises(UnsupportedError, match="only the CPU context"):
            explain()


def test_bad_arguments():
    b, x, y = Weights("int4 with zero points", 16, 128).operand, normal(2, 128), np.zeros((2, 16), np.float32)
    fp8 = Weights("fp8 by channel", 16, 128).operand
    for weights, error, words in [
        (b._replace(block_k=48), UnsupportedError, "1x48, but each side must be a multiple of 32"),
        (
            b._replace(zero_points=replace(b.zero_points, shape=(2, 1))),
            InvalidArgumentError,
            r"8 rows to a word it must be \[2, 2\]",
        ),
        (b._replace(zero_points=b.scales), InvalidArgumentError, "zero_points has type F32"),
        (b._replace(zero_points=None, packing=Packing.GPTQ), InvalidArgumentError, "needs zero points"),
        (b._replace(global_scales=np.ones(3, np.float32)), InvalidArgumentError, r"global_scales has shape \[3\]"),
        (b._replace(global_scales=y[0]), InvalidArgumentError, "global_scales"),
        (fp8._replace(zero_points=b.zero_points), InvalidArgumentError, "E4M3 has none"),
        (fp8._replace(packing=Packing.AWQ), InvalidArgumentError, "needs U4X8"),
        (Operand(x.astype(np.float16), None, global_scales=y[0]), InvalidArgumentError, "only for scaled weights"),
    ]:
        with pytest.raises(error, match=words):
            ferrogemm.linear(x, weights, y)
    with pytest.raises(UnsupportedError, match="only for a layer's weights"):
        ferrogemm.gemm(b, b, np.zeros((16, 16), np.float32))
    square = Weights("int8", 128, 128).operand
    with pytest.raises(InvalidArgumentError, match="tokens has zero points or global scales"):
        ferrogemm.mlp(Operand(x, None, global_scales=y[0, :1]), square, square, x.copy(), up=square)
    with pytest.raises(UnsupportedError, match="the quantiser makes none"):
        ferrogemm.quantize(normal(16, 128), fp8._replace(global_scales=y[0, :1]))
    assert not y.any()
