"""The formats of checkpoints, as those store them, in every operation and off the grid."""

from dataclasses import replace

import numpy as np
import pytest
from support.formats import E2M1_VALUES, E4M3_VALUES, encode, in_words
from support.groups import integers
from support.layers import blank, floats, relative_error, rounded, through_e4m3
from support.memory import Placed, column_major, row_major, with_workspace

import ferrogemm
from ferrogemm import (
    CPU,
    WHOLE,
    Context,
    DType,
    InvalidArgumentError,
    Operand,
    Options,
    Packing,
    Tensor,
    UnsupportedError,
)

H100 = Context.model("h100", path="hopper")
# The type, the block, and what else there is.
FORMATS = {
    "fp8 by channel": (DType.E4M3, (1, WHOLE), ""),
    "fp8 by tensor": (DType.E4M3, (WHOLE, WHOLE), ""),
    "fp8 64x64": (DType.E4M3, (64, 64), ""),
    "fp8 96x160": (DType.E4M3, (96, 160), ""),
    "fp8 32x32, weights only": (DType.E4M3, (32, 32), "weight_only"),
    "fp8, weights only": (DType.E4M3, (128, 128), "weight_only"),
    "mxfp4, weights only": (DType.E2M1, (1, 32), "weight_only"),
    "nvfp4": (DType.E2M1, (1, 16), "global"),
    "int8": (DType.I8, (1, WHOLE), ""),
    "int8 in words": (DType.U8X4, (1, 128), "zeros"),
    "int4": (DType.U4X8, (1, 32), ""),
    "int4 with zero points": (DType.U4X8, (1, 64), "zeros"),
    "gptq": (DType.U4X8, (1, 128), "zeros gptq"),
    "awq": (DType.U4X8, (1, 128), "zeros awq"),
    "gptq, repacked": (DType.U8X4, (1, WHOLE), "zeros gptq repacked"),
    "awq, repacked": (DType.U4X8, (1, 128), "zeros awq repacked"),
    "mxfp4, repacked": (DType.E2M1, (1, 32), "weight_only repacked"),
}
each_format = pytest.mark.parametrize("name", FORMATS)


class Weights:
    def __init__(self, device, name, *shape):
        (dtype, self.block, self.more), random = FORMATS[name], np.random.default_rng(shape)
        self.device, self.placed = device, []
        rows, columns = (np.arange(extent) // side for extent, side in zip(shape[-2:], self.block, strict=True))
        blocks = (*shape[:-2], rows[-1] + 1, columns[-1] + 1)
        # Those two store the transpose.
        self.layout = column_major if "awq" in self.more or "gptq" in self.more else row_major
        scale_type = {DType.E2M1: DType.UE8M0, DType.U4X8: DType.F16 if self.more else DType.BF16}.get(dtype, DType.F32)
        scales = 2.0 ** random.integers(-6, -2, blocks)
        scales = scales if dtype == DType.E2M1 else rounded(scales * random.uniform(1, 2, blocks), scale_type)
        self.operand = Operand(None, self._place(encode(scales, scale_type), scale_type), *self.block)
        if dtype in (DType.U4X8, DType.U8X4):
            values = self._integers(random, dtype, shape, columns)
        else:
            values = random.choice(E2M1_VALUES, shape) if dtype == DType.E2M1 else random.integers(-16, 17, shape)
            self._set(data=self._place(encode(values, dtype), dtype))
        self.meets_fp8 = dtype == DType.E4M3 and self.block[1] == WHOLE
        factors = np.ones(shape[:-1])
        if "global" in self.more:
            factors, codes = (
                rounded(random.uniform(0.1, 1, shape[:-1]), DType.F32),
                random.integers(1, 40, blocks, np.uint8),
            )
            scales = E4M3_VALUES[codes]
            self._set(
                scales=self._place(codes, DType.E4M3),
                global_scales=self._place(encode(factors, DType.F32), DType.F32),
                block_k=0,
            )
        values = values * scales[..., rows[:, None], columns]
        self.values = values * factors[..., None]
        self.in_bf16 = rounded(values, DType.BF16) * factors[..., None]
        self.keywords = {"weight_only": "weight_only" in self.more}
        if "repacked" in self.more:
            stored = (*shape[:-1], shape[-1] // {DType.E2M1: 2, DType.U4X8: 8, DType.U8X4: 4}[dtype])
            self.layout = row_major
            self.operand = ferrogemm.repack(
                self.operand, self._place(np.zeros(stored, np.uint8 if dtype == DType.E2M1 else np.uint32), dtype)
            )

    def _place(self, bits, dtype):
        self.placed.append(Placed(self.device, bits, dtype, self.layout))
        return self.placed[-1].tensor

    def _set(self, **fields):
        self.operand = self.operand._replace(**fields)

    def _integers(self, random, dtype, shape, columns):
        levels, is_awq, is_gptq = 16 if dtype == DType.U4X8 else 256, "awq" in self.more, "gptq" in self.more
        codes, order = random.integers(0, levels, shape), [0, 2, 4, 6, 1, 3, 5, 7] if is_awq else range(8)
        self._set(data=self._place(in_words(codes, dtype, -2 if is_awq else -1, order), dtype))
        self._set(packing=Packing.AWQ if is_awq else Packing.GPTQ if is_gptq else Packing.PLAIN)
        if "zeros" not in self.more:
            return codes - levels // 2
        zeros = random.integers(0, levels, self.operand.scales.shape)
        self._set(zero_points=self._place(in_words((zeros - is_gptq) % levels, dtype, -2, order), dtype))
        return codes - zeros[..., columns]

    def inputs(self, x, block_k=0):
        is_quantised = self.meets_fp8 or block_k
        return through_e4m3(x, min(block_k or 128, x.shape[-1])) if is_quantised else rounded(x, DType.BF16)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def run(device, name, *arguments, **keywords):
    """Its output, which is the last of the arguments that is FP32."""
    tensors = (each.tensor if isinstance(each, Placed) else each for each in arguments)
    with_workspace(device, getattr(ferrogemm, name), getattr(ferrogemm, f"explain_{name}"), *tensors, **keywords)
    return [each for each in arguments if isinstance(each, Placed) and each.tensor.dtype == DType.F32][-1].values()


def tolerance(device, on_cpu=1e-6):
    """A GPU rounds each weight to BF16."""
    return on_cpu if device == CPU else 3e-3 + 2 * on_cpu


@each_format
@pytest.mark.parametrize("shape", [(1, 352, 2880), (40, 704, 352), (300, 200, 704)])
def test_a_linear_layer_and_its_weights(device, name, shape):
    (m, n, k), b, values = shape, Weights(device, name, *shape[1:]), blank(device, shape[1:])
    ferrogemm.dequantize(b.operand, values.tensor)
    np.testing.assert_allclose(values.values(), b.values, rtol=2e-7)
    found = run(device, "linear", floats(device, normal(m, k)), b.operand, blank(device, (m, n)), **b.keywords)
    assert relative_error(found, b.inputs(normal(m, k)) @ b.values.T) < tolerance(device)


@each_format
def test_a_gpu_rounds_each_weight_once(gpu, name):
    b, eye = Weights(gpu, name, 200, 352), floats(gpu, np.eye(352), DType.BF16)
    found = run(gpu, "gemm", eye, b.operand, blank(gpu, (352, 200)), options=Options(batch_invariant=True)).T
    # Global scales come after the rounding on Hopper, and before it elsewhere.
    assert any(np.allclose(found, each, 2e-7, 0) for each in (b.in_bf16, rounded(b.values, DType.BF16)))


@each_format
def test_grouped_products(device, name):
    b, x = Weights(device, name, 3, 72, 352), np.random.default_rng(0).integers(-16, 17, (3, 20, 352))
    is_fp8 = b.operand.data.dtype == DType.E4M3 and not b.more
    data = floats(device, x if is_fp8 else x / 2, DType.E4M3 if is_fp8 else DType.BF16)
    static = floats(device, np.full((3, 1, 1), 0.5))
    a = Operand(data.tensor, static.tensor, WHOLE, WHOLE) if is_fp8 else Operand(data.tensor, None)
    expected, counts = x / 2 @ b.values.swapaxes(1, 2), np.array([20, 0, 7])
    masked = run(device, "masked_gemm", a, b.operand, floats(device, 0 * expected), integers(device, counts))
    assert relative_error(masked, expected * (np.arange(20) < counts[:, None])[..., None]) < tolerance(device)
    rows = a._replace(
        data=replace(a.data, shape=(60, 352), strides=None),
        scales=a.scales and replace(a.scales, shape=(1, 1), strides=None),
    )
    sizes = integers(device, [20] * 3)
    grouped = run(device, "grouped_gemm", rows, b.operand, blank(device, (60, 72)), sizes=sizes.tensor)
    assert relative_error(grouped, expected.reshape(60, 72)) < tolerance(device)


def mlp_of(x, first, down, index=(), block_k=0):
    gate, up = np.split(first.inputs(x, block_k) @ first.values[index].T, 2, 1)
    return down.inputs(gate / (1 + np.exp(-np.maximum(gate, -80))) * up, block_k) @ down.values[index].T


@pytest.mark.parametrize(
    ("name", "block_k"), [*((name, 0) for name in FORMATS), ("fp8 by channel", WHOLE), ("fp8 64x64", 64)]
)
@pytest.mark.parametrize("tokens", [1, 30])
def test_a_layer_with_shared_experts_and_an_mlp(device, name, block_k, tokens):
    experts, shared = (
        [Weights(device, name, *front, 704, 288), Weights(device, name, *front, 288, 352)] for front in ([3], [])
    )
    x, ids, shares = normal(tokens, 288) / 64, np.arange(2 * tokens).reshape(-1, 2) % 3, normal(tokens, 2)
    dense, keywords = mlp_of(x, *shared, (), block_k), experts[0].keywords | {"block_k": block_k}
    # Rounded weights move some hidden values to the next FP8 code.
    placed, limit = floats(device, x), 0.03 if block_k == 64 and device != CPU else tolerance(device, 3e-3)
    found = run(device, "mlp", placed, *(each.operand for each in shared), blank(device, x.shape), **keywords)
    assert relative_error(found, dense) < limit
    routed = sum(
        (shares * (ids == expert)).sum(1, keepdims=True) * mlp_of(x, *experts, expert, block_k) for expert in range(3)
    )
    keywords |= {"shared_gate_up": shared[0].operand, "shared_down": shared[1].operand}
    routing = integers(device, ids), floats(device, shares)
    found = run(
        device, "moe", placed, *routing, *(each.operand for each in experts), blank(device, x.shape), **keywords
    )
    assert relative_error(found, routed + dense) < limit


@pytest.mark.parametrize("name", ["fp8 by channel", "fp8 by tensor", "fp8 64x64"])
@pytest.mark.parametrize("block_k", [64, WHOLE])
@pytest.mark.parametrize("m", [5, 150])
def test_tokens_by_block_or_by_token(device, name, block_k, m):
    b, x = Weights(device, name, 72, 352), normal(m, 352)
    found = run(device, "linear", floats(device, x), b.operand, blank(device, (m, 72)), block_k=block_k)
    assert relative_error(found, b.inputs(x, block_k) @ b.values.T) < tolerance(device)


@pytest.mark.parametrize(
    "kernel", [name for name in ferrogemm.kernel_names() if name.count("_") == 1 and "gated" not in name]
)
def test_every_fp8_kernel_takes_scales_by_channel(gpu, kernel):
    b, x = Weights(gpu, "fp8 by channel", 328, 384), np.random.default_rng(0).integers(-16, 17, (150, 384))
    codes, scales, bias = floats(gpu, x, DType.E4M3), floats(gpu, normal(150, 1)), floats(gpu, normal(328))
    for split in (1, 1 if kernel.startswith(("portable", "wide")) else 2):
        keywords = {"bias": bias.tensor, "alpha": 2, "options": Options(kernel=f"{kernel},split={split}")}
        found = run(
            gpu, "gemm", Operand(codes.tensor, scales.tensor, 1, WHOLE), b.operand, blank(gpu, (150, 328)), **keywords
        )
        assert relative_error(found, 2 * normal(150, 1) * x @ b.values.T + normal(328)) < 1e-3


@each_format
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_hopper_is_slow_only_in_the_wrong_packing_and_says_so(name, tokens):
    x, ids = Tensor(0, DType.BF16, (tokens, 256)), Tensor(0, DType.I32, (tokens, 2))
    one, first, second = (Weights(CPU, name, *shape, 256) for shape in ([256], [3, 512], [3, 256]))
    keywords = {"context": H100, **one.keywords}
    for plan in [
        ferrogemm.explain_linear(x, one.operand, x, **keywords),
        ferrogemm.explain_moe(x, ids, replace(ids, dtype=DType.F32), first.operand, second.operand, x, **keywords),
    ]:
        is_slow = name in ("awq", "gptq", "mxfp4, repacked") and not plan.kernel.startswith("gemv")
        assert (plan.path, plan.slow) == ("portable" if is_slow else "hopper", is_slow)
        assert not is_slow or "repack" in plan.text


@pytest.mark.parametrize("name", ["int4", "nvfp4", "fp8 by channel", "awq, repacked"])
def test_a_repack_leaves_what_lies_well_as_it_is(device, name):
    b = Weights(device, name, 2, 24, 96)
    stored = next(each for each in b.placed if each.tensor == b.operand.data)
    copy, before = Placed(device, 0 * stored.bits(), stored.tensor.dtype), stored.bits()
    assert ferrogemm.repack(b.operand, copy.tensor) == b.operand._replace(data=copy.tensor)
    assert ferrogemm.repack(b.operand, stored.tensor) == b.operand
    assert np.array_equal(copy.bits(), before)
    assert np.array_equal(stored.bits(), before)


def test_bad_arguments_of_repack():
    awq, output = Weights(CPU, "awq", 16, 128), np.zeros((16, 16), np.int32)
    for weights, room, words in [
        (awq.operand, output[:, :8], r"holds \[16, 64\] values .* the input's \[16, 128\]"),
        (awq.operand, output.T, "in contiguous rows"),
        (awq.operand, replace(awq.operand.data, shape=(16, 16), strides=None), "overlaps"),
        (normal(16, 16), output, "only quantised weights"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            ferrogemm.repack(weights, room)
    assert not output.any()


def test_a_gpu_names_the_blocks_that_its_activation_does_not_make():
    x, experts = Tensor(0, DType.BF16, (1, 256)), Tensor(0, DType.BF16, (1, 512, 256))
    codes = Operand(Tensor(0, DType.E4M3, (1, 256)), Tensor(0, DType.F32, (1, 4)), 1, 64)
    with pytest.raises(UnsupportedError, match="blocks of 1x64, which only the CPU context"):
        ferrogemm.explain_moe_gate_up(x, experts, Tensor(0, DType.I32, (2,)), codes, context=H100)


def test_bad_arguments():
    kept = [Weights(CPU, *each, 128) for each in [("int4 with zero points", 16), ("fp8 by channel", 16), ("int8", 128)]]
    (b, fp8, square), x, y = (each.operand for each in kept), normal(2, 128), np.zeros((2, 16), np.float32)
    for weights, error, words in [
        (b._replace(block_k=48), UnsupportedError, "1x48, but each side must be a multiple of 32"),
        (
            b._replace(zero_points=replace(b.zero_points, shape=(2, 1))),
            InvalidArgumentError,
            r"8 rows to a word it must be \[2, 2\]",
        ),
        (b._replace(zero_points=b.scales), InvalidArgumentError, "zero_points has type F16"),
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
    with pytest.raises(InvalidArgumentError, match="tokens has zero points or global scales"):
        ferrogemm.mlp(Operand(x, None, global_scales=y[0, :1]), square, square, x.copy(), up=square)
    with pytest.raises(UnsupportedError, match="the quantiser makes none"):
        ferrogemm.quantize(normal(16, 128), fp8._replace(global_scales=y[0, :1]))
    assert not y.any()
