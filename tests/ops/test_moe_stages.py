"""The stages of a mixture-of-experts layer, each on its own."""

import numpy as np
import pytest
from support.experts import GPT_OSS, Layer, check_routing
from support.groups import integers
from support.layers import Weights, blank, floats, relative_error, rounded
from support.memory import column_major, every_other, row_major, with_workspace
from support.products import Product, cdiv

import ferrogemm
from ferrogemm import Context, DType, Operand, Options, Tensor


def gate_up_stage(device, *arguments, **keywords):
    with_workspace(device, ferrogemm.moe_gate_up, ferrogemm.explain_moe_gate_up, *arguments, **keywords)


def test_the_stages_give_the_layers_bits(device):
    layer, rows = Layer(device, output=DType.BF16), 9 * 3
    whole, given = layer.run(biased=True, activation=GPT_OSS), layer.arguments(biased=True)
    offsets, sources, places = (blank(device, shape, DType.I32) for shape in (6, rows, (9, 3)))
    pairs = [(blank(device, (m, k), DType.E4M3), blank(device, (m, cdiv(k, 128)))) for m, k in ((9, 160), (rows, 80))]
    tokens, hidden = (tuple(part.tensor for part in pair) for pair in pairs)
    results = blank(device, (rows, 160), DType.BF16)

    ferrogemm.quantize(given["tokens"], tokens)
    ferrogemm.moe_route(given["ids"], offsets.tensor, sources.tensor, places.tensor)
    first = {"sources": sources.tensor, "gate_up_bias": given["gate_up_bias"], "activation": GPT_OSS}
    gate_up_stage(device, tokens, given["gate_up"], offsets.tensor, hidden, **first)
    ferrogemm.grouped_gemm(hidden, given["down"], results.tensor, offsets=offsets.tensor, bias=given["down_bias"])
    layer.output.poison()
    ferrogemm.moe_combine(results.tensor, places.tensor, given["output"], weights=given["weights"])
    assert np.array_equal(layer.output.values(), whole)
    assert np.isnan(pairs[1][1].values()[:, 0]).tolist() == (np.arange(rows) >= offsets.bits()[-1]).tolist()


def test_routing_keeps_the_order_within_an_expert(device):
    ids, weights = integers(device, [[2, 0], [-1, 2], [0, 3]]), floats(device, [[1, 2], [3, 4], [5, 6]])
    outputs, row_weights = [blank(device, shape, DType.I32) for shape in (4, 6, (3, 2))], blank(device, 6)
    tensors = (output.tensor for output in outputs)
    ferrogemm.moe_route(ids.tensor, *tensors, weights=weights.tensor, row_weights=row_weights.tensor)
    assert [output.bits().view(np.int32).tolist() for output in outputs] == [
        [0, 2, 2, 4],
        [0, 2, 0, 1, -1, -1],
        [[2, 0], [-1, 3], [1, -1]],
    ]
    assert row_weights.values().tolist() == [2, 5, 1, 4, 0, 0]


def test_the_stages_read_nothing_that_does_not_exist(device):
    tokens, gate_up = floats(device, np.ones((2, 32)), DType.BF16), floats(device, np.ones((1, 2, 32)), DType.BF16)
    offsets, sources, hidden = (
        integers(device, [1, 2**30]),
        integers(device, [0, 2, -7, 1]),
        blank(device, (4, 1), DType.F16),
    )
    gate_up_stage(device, tokens.tensor, gate_up.tensor, offsets.tensor, hidden.tensor, sources=sources.tensor)
    assert np.array_equal(hidden.values()[:, 0], [np.nan, 0, 0, 1024], equal_nan=True)
    places, output = integers(device, [[3, 4, -1, 3]]), blank(device, (1, 1))
    ferrogemm.moe_combine(hidden.tensor, places.tensor, output.tensor)
    assert output.values().tolist() == [[2048]]


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 8, 256), (33, 8, 5), (5000, 7, 300), (400, 1, 16384), (0, 2, 3)]
)
@pytest.mark.parametrize("sm_budget", [0, 2])
def test_routing_is_a_stable_sort(device, tokens, top_k, experts, sm_budget):
    if device != ferrogemm.CPU and ferrogemm.device_info().path != "hopper":
        experts = min(experts, 12_500)  # what the smallest shared memory holds
    chosen = np.random.default_rng(tokens).integers(-1, experts + 1, (tokens, top_k))
    check_routing(device, chosen, experts, sm_budget=sm_budget)


@pytest.mark.parametrize("block_k", [128, 32])
@pytest.mark.parametrize("scale_type", [DType.F32, DType.UE8M0X4])
@pytest.mark.parametrize("layout", [row_major, column_major])
@pytest.mark.parametrize("gathers", [False, True])
def test_hidden_values_in_any_format(device, block_k, scale_type, layout, gathers):
    rows, width, random = 40, 176, np.random.default_rng(4)
    tokens = Product(device, rows, 0, 384, types={"a_scales": scale_type}, layouts={"a_scales": layout})
    weights, offsets = Weights(device, "fp8", (2, 2 * width, 384)), integers(device, [2, 30, 37], every_other)
    order, shares = random.permutation(rows) if gathers else np.arange(rows), rounded(random.random(rows), DType.BF16)
    placed = {"row_weights": floats(device, shares, DType.BF16)} | (
        {"sources": integers(device, order)} if gathers else {}
    )
    codes = floats(device, np.zeros((rows, width)), DType.E4M3, layout)
    scales = floats(device, np.ones((rows, cdiv(width, block_k))), scale_type, layout)
    hidden, found = Operand(codes.tensor, scales.tensor, 1, block_k), blank(device, (rows, width))
    keywords = {name: part.tensor for name, part in placed.items()}
    gate_up_stage(device, tokens.arguments()["a"], weights.operand, offsets.tensor, hidden, **keywords)
    ferrogemm.dequantize(hidden, found.tensor)
    both = np.einsum("rk,rnk->rn", tokens.operand_values("a")[order], weights.values[1 * (np.arange(rows) >= 30)])
    expected = both[:, :width] / (1 + np.exp(-both[:, :width])) * both[:, width:] * shares[:, None]
    expected[:2] = expected[37:] = 0
    assert relative_error(found.values(), weights.inputs(expected, block_k, scale_type != DType.F32)) < 2e-3


@pytest.mark.parametrize(("width", "top_k"), [(2048, 8), (1100, 11), (33, 2)])
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32])
def test_combining_is_exact_on_small_integers(device, width, top_k, dtype):
    random = np.random.default_rng(width)
    values, chosen, shares = (
        random.integers(-8, 9, (50, width)),
        random.integers(-3, 50, (9, top_k)),
        random.integers(-2, 3, (9, top_k)),
    )
    rows, places, weights = floats(device, values, dtype), integers(device, chosen), floats(device, shares, DType.BF16)
    output = blank(device, (9, width), dtype)
    ferrogemm.moe_combine(rows.tensor, places.tensor, output.tensor, weights=weights.tensor)
    assert np.array_equal(output.values(), np.einsum("tkh,tk->th", values[chosen], shares * (chosen >= 0)))


def test_a_batch_invariant_first_product_takes_one_path_for_any_rows():
    def path(rows):
        tokens, gate_up = Tensor(0, DType.BF16, (rows, 100)), Tensor(0, DType.BF16, (1, 256, 100), (0, 104, 1))
        outputs = Tensor(0, DType.I32, (2,)), Tensor(0, DType.BF16, (rows, 128))
        keywords = {"options": Options(batch_invariant=True), "context": Context.model("h200", path="hopper")}
        return ferrogemm.explain_moe_gate_up(tokens, gate_up, *outputs, **keywords).path

    assert path(1) == path(2)
