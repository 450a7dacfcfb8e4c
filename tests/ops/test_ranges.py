"""Values at the ends of a type's range: small ones keep their precision, and only an answer may overflow."""

import numpy as np
import pytest
from support.experts import Layer
from support.formats import E2M1_VALUES, E4M3_VALUES
from support.groups import integers
from support.layers import Weights, blank, floats, relative_error
from support.memory import with_workspace
from support.quantized import Quantized

import ferrogemm
from ferrogemm import DType, Options

SMALLEST_NORMAL = 2.0**-126


def moe(device, tokens, ids, weights, gate_up, down, output=DType.F16, **keywords):
    placed, result = (
        [floats(device, tokens, DType.F16), integers(device, ids), floats(device, weights)],
        blank(device, np.shape(tokens), output),
    )
    arguments = *(each.tensor for each in placed), gate_up, down, result.tensor
    with_workspace(device, ferrogemm.moe, ferrogemm.explain_moe, *arguments, **keywords)
    return result.values()


@pytest.mark.parametrize("block", [(1, 128), (1, 32), (128, 128), (128, 1), (3, 50)])
@pytest.mark.parametrize("scale_type", [DType.F32, DType.UE8M0])
@pytest.mark.parametrize("size", [1e-11, 1e-30, SMALLEST_NORMAL, 1e37])
def test_any_block_of_normal_values_keeps_its_precision(device, block, scale_type, size):
    values = size * np.random.default_rng(0).uniform(1, 8, (130, 256))
    cast = Quantized(device, values, block, source=DType.F32, scale_type=scale_type)
    cast.check()
    np.testing.assert_allclose(cast.restored(), values, rtol=1 / 15)


def test_small_values_in_fp4(device):
    values = 2.0**-100 * np.tile(E2M1_VALUES, (2, 2))
    cast = Quantized(device, values, (1, 32), codes=DType.E2M1, scale_type=DType.UE8M0)
    cast.check()
    np.testing.assert_array_equal(cast.restored(), values)


@pytest.mark.parametrize("block", [(1, 32), (1, 18)])
def test_fp4_ties_go_to_the_even_code(device, block):
    ties, even = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]), np.array([0, 1, 1, 2, 2, 4, 4, 6])
    values, expected = (np.resize([*each, *-each], (1, block[1])) for each in (ties, even))
    cast = Quantized(device, values, block, codes=DType.E2M1)
    cast.check()
    np.testing.assert_array_equal(cast.restored(), expected)


def test_a_least_magnitude_on_request(device):
    cast = Quantized(device, np.full((2, 128), 2.0**-20))
    ferrogemm.quantize(cast.input.tensor, cast.operand, least_magnitude=448 / 1024)
    assert (cast.scales.values() == 1 / 1024).all()
    assert (E4M3_VALUES[cast.data.bits()] == 0).all()
    for bad in (-1, np.nan, np.inf):
        with pytest.raises(ferrogemm.InvalidArgumentError, match="least_magnitude"):
            ferrogemm.quantize(cast.input.tensor, cast.operand, least_magnitude=bad)


@pytest.mark.parametrize("name", ["fp8", "fp4"])
@pytest.mark.parametrize("rows", [1, 16, 40])
def test_a_linear_layer_on_small_tokens(device, name, rows):
    weights, x = Weights(device, name, (72, 256)), np.random.default_rng(0).normal(size=(rows, 256)).astype(np.float32)
    a, d = floats(device, x * 2.0**-80), blank(device, (rows, 72))
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, a.tensor, weights.operand, d.tensor)
    assert relative_error(d.values() * 2.0**80, weights.inputs(x) @ weights.values.T) < 1e-3


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_of_experts_on_small_tokens(device, tokens):
    layer = Layer(device, tokens=tokens, width=128)
    layer.x *= 2.0**-30
    layer.ids %= 5
    layer.placed["tokens"] = floats(device, layer.x, DType.BF16)
    assert relative_error(layer.run().astype(np.float64) * 2.0**60, layer.expected() * 2.0**60) < 8e-3


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_result_past_fp16_that_its_weight_brings_back(device, tokens, is_fp8):
    placed = [floats(device, np.full((1, rows, 128), value), DType.F16) for rows, value in ((256, 1 / 8), (128, 4))]
    experts = [each.tensor for each in placed]
    if is_fp8:
        placed = [Quantized(device, each.values(), (128, 128)) for each in placed]
        experts = [each.check() or each.operand for each in placed]
    found = moe(device, np.ones((tokens, 128)), np.zeros((tokens, 1)), np.full((tokens, 1), 1 / 4), *experts)
    assert (found == 32768).all()


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("width", [128, 75])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("first", "second"), [(4, 2.0**-14), (2.0**-21, 2.0**15)], ids=["large", "small"])
def test_hidden_values_outside_fp16_whose_answer_fits(device, tokens, width, mapped, first, second):
    gate_up, down = (
        floats(device, np.full((2, *shape), value), DType.F16)
        for shape, value in (((2 * width, 128), first), ((128, width), second))
    )
    bias, expert_map = floats(device, np.arange(256).reshape(2, 128) / 4096), integers(device, [1, -1, 0])
    more = {"down_bias": bias.tensor} | ({"expert_map": expert_map.tensor} if mapped else {})
    ids, weights = np.tile([0, 2, 1] if mapped else [1, 0, 7], (tokens, 1)), np.tile([0.5, 0.25, 9], (tokens, 1))
    found = moe(device, np.ones((tokens, 128)), ids, weights, gate_up.tensor, down.tensor, **more)
    gate = 128 * first
    result = width * second * gate / (1 + np.exp(-gate)) * gate
    expected = 0.75 * result + 0.5 * bias.values()[1] + 0.25 * bias.values()[0]
    np.testing.assert_allclose(found, np.tile(expected, (tokens, 1)), rtol=1e-3)


def test_fp16_experts_give_the_bits_of_their_stages_within_its_range(device):
    random, options = np.random.default_rng(0), Options(batch_invariant=True)
    x, shares = random.normal(size=(9, 128)), random.random((9, 1))
    gate_up, down = (floats(device, random.normal(size=(1, rows, 128)) / 8, DType.F16) for rows in (256, 128))
    whole = moe(device, x, np.zeros((9, 1)), shares, gate_up.tensor, down.tensor, options=options)
    inputs = (
        floats(device, x, DType.F16),
        integers(device, [0, 9]),
        integers(device, np.arange(9)[:, None]),
        floats(device, shares),
    )
    tokens, offsets, places, weights = (each.tensor for each in inputs)
    hidden, results, output = (blank(device, (9, 128), dtype) for dtype in (DType.F16, DType.F32, DType.F16))
    first = ferrogemm.moe_gate_up, ferrogemm.explain_moe_gate_up
    with_workspace(device, *first, tokens, gate_up.tensor, offsets, hidden.tensor, options=options)
    ferrogemm.grouped_gemm(hidden.tensor, down.tensor, results.tensor, offsets=offsets, options=options)
    ferrogemm.moe_combine(results.tensor, places, output.tensor, weights=weights)
    np.testing.assert_array_equal(output.values(), whole)
