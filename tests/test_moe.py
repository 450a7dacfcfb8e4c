"""The mixture-of-experts layer and its stages. Only the CPU context runs them so far."""

from dataclasses import replace

import numpy as np
import pytest
from support.groups import integers
from support.layers import WEIGHT_FORMATS, Weights, blank, floats, relative_error, rounded
from support.memory import Placed, column_major
from support.products import cdiv

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Swiglu, UnsupportedError

GPT_OSS = Swiglu(interleave=1, limit=1.5, alpha=1.702, beta=1)


class Layer:
    def __init__(self, name="fp8", tokens=9, top_k=3, experts=5, model_width=160, width=72, output=DType.F32):
        random = np.random.default_rng([tokens, width])
        self.x, self.shares = (
            rounded(random.normal(size=(tokens, model_width)), DType.BF16),
            random.random((tokens, top_k)),
        )
        self.ids = random.integers(-1, experts + 1, (tokens, top_k))
        self.gate_up = Weights(CPU, name, (experts, 2 * width, model_width))
        self.down = Weights(CPU, name, (experts, model_width, width))
        self.biases = {
            "gate_up_bias": random.normal(size=(experts, 2 * width)),
            "down_bias": random.normal(size=(experts, model_width)),
        }
        self.placed = {name: floats(CPU, values) for name, values in self.biases.items()}
        self.placed |= {"tokens": floats(CPU, self.x, DType.BF16), "weights": floats(CPU, self.shares)}
        self.output = blank(CPU, (tokens, model_width), output)

    def arguments(self, biased=False):
        self.placed["ids"] = Placed(CPU, self.ids.astype(np.int64).view(np.uint64), DType.I64, column_major)
        tensors = {name: placed.tensor for name, placed in self.placed.items() if biased or name not in self.biases}
        return tensors | {"gate_up": self.gate_up.operand, "down": self.down.operand, "output": self.output.tensor}

    def run(self, biased=False, **keywords):
        self.output.poison()
        ferrogemm.moe(**self.arguments(biased) | keywords)
        return self.output.values()

    def expected(self, biased=False, activation=None, power_of_two_scales=False, weights_before_down=False):
        act, total = activation or Swiglu(), np.zeros(self.x.shape)
        x = self.gate_up.inputs(self.x, 0, power_of_two_scales)
        for (token, slot), expert in np.ndenumerate(self.ids):
            if 0 <= expert < len(self.down.values):
                first_bias, second_bias = (bias[expert] * biased for bias in self.biases.values())
                both = self.gate_up.values[expert] @ x[token] + first_bias
                gate, up = both.reshape(-1, 2, act.interleave or len(both) // 2).swapaxes(0, 1).reshape(2, -1)
                gate, up = np.minimum(gate, act.limit), np.clip(up, -act.limit, act.limit)
                hidden = gate / (1 + np.exp(-act.alpha * gate)) * (up + act.beta)
                before, after = (self.shares[token, slot], 1)[:: 1 if weights_before_down else -1]
                hidden = self.down.inputs(hidden * before, 0, power_of_two_scales)
                total[token] += after * (self.down.values[expert] @ hidden + second_bias)
        return total


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"biased": True, "activation": GPT_OSS},
        {"activation": Swiglu(interleave=8, limit=1), "power_of_two_scales": True, "weights_before_down": True},
    ],
)
@pytest.mark.parametrize("size", [{}, {"tokens": 1, "model_width": 576, "width": 288}, {"tokens": 70, "experts": 2}])
def test_it_matches_the_reference(name, keywords, size):
    layer = Layer(name, **size)
    # A value on the edge between two codes may round either way.
    assert relative_error(layer.run(**keywords), layer.expected(**keywords)) < 1e-4


def test_every_token_may_pick_the_same_experts():
    layer = Layer(tokens=50, experts=3, model_width=2880, width=32)
    layer.ids[:] = [2, 0, 2]
    assert relative_error(layer.run(), layer.expected()) < 1e-4


def test_skipped_choices_add_nothing_whatever_their_weights():
    layer = Layer()
    layer.ids[:4] = [-1, 2**32 + 1, -(2**63)]
    layer.placed["weights"] = floats(CPU, np.where((layer.ids >= 0) & (layer.ids < 5), layer.shares, np.nan))
    found = layer.run(biased=True)
    assert not found[:4].any()
    assert relative_error(found, layer.expected(biased=True)) < 1e-4


def test_an_expert_map_picks_the_experts_here():
    layer, table = Layer(), np.array([4, -1, 0, 99, 2])
    expert_map = integers(CPU, table)
    found = layer.run(expert_map=expert_map.tensor)
    layer.ids = np.append(table, -1)[layer.ids]
    assert np.array_equal(found, layer.run())


def test_a_nan_stays_in_its_token():
    layer = Layer()
    layer.ids[:], layer.x[3, 7] = 1, np.nan
    layer.placed["tokens"] = floats(CPU, layer.x)
    assert np.isnan(layer.run(activation=GPT_OSS)).sum(1).tolist() == [160 * (token == 3) for token in range(9)]


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "model_width", "width"])
def test_any_size_may_be_zero(empty):
    assert not Layer(**{empty: 0}).run().any()


def test_the_bits_do_not_depend_on_threads_or_on_other_tokens():
    layer = Layer(tokens=80)
    found = layer.run(context=Context.cpu(1))
    assert np.array_equal(found, layer.run(context=Context.cpu(5)))
    layer.ids[1:] = -1
    assert np.array_equal(found[0], layer.run()[0])


def test_the_stages_give_the_layers_bits():
    layer, rows = Layer(output=DType.BF16), 9 * 3
    whole, given = layer.run(biased=True, activation=GPT_OSS), layer.arguments(biased=True)
    offsets, sources, places = (blank(CPU, shape, DType.I32) for shape in (6, rows, (9, 3)))
    pairs = [(blank(CPU, (m, k), DType.E4M3), blank(CPU, (m, cdiv(k, 128)))) for m, k in ((9, 160), (rows, 72))]
    tokens, hidden = (tuple(part.tensor for part in pair) for pair in pairs)
    results = blank(CPU, (rows, 160), DType.BF16)

    ferrogemm.quantize(given["tokens"], tokens)
    ferrogemm.moe_route(given["ids"], offsets.tensor, sources.tensor, places.tensor)
    first = {"sources": sources.tensor, "gate_up_bias": given["gate_up_bias"], "activation": GPT_OSS}
    ferrogemm.moe_gate_up(tokens, given["gate_up"], offsets.tensor, hidden, **first)
    ferrogemm.grouped_gemm(hidden, given["down"], results.tensor, offsets=offsets.tensor, bias=given["down_bias"])
    layer.output.poison()
    ferrogemm.moe_combine(results.tensor, places.tensor, given["output"], weights=given["weights"])
    assert np.array_equal(layer.output.values(), whole)
    assert np.isnan(pairs[1][1].values()[:, 0]).tolist() == (np.arange(rows) >= offsets.bits()[-1]).tolist()


def test_routing_keeps_the_order_within_an_expert():
    ids, weights = integers(CPU, [[2, 0], [-1, 2], [0, 3]]), floats(CPU, [[1, 2], [3, 4], [5, 6]])
    outputs, row_weights = [blank(CPU, shape, DType.I32) for shape in (4, 6, (3, 2))], blank(CPU, 6)
    tensors = (output.tensor for output in outputs)
    ferrogemm.moe_route(ids.tensor, *tensors, weights=weights.tensor, row_weights=row_weights.tensor)
    assert [output.bits().view(np.int32).tolist() for output in outputs] == [
        [0, 2, 2, 4],
        [0, 2, 0, 1, -1, -1],
        [[2, 0], [-1, 3], [1, -1]],
    ]
    assert row_weights.values().tolist() == [2, 5, 1, 4, 0, 0]


def test_the_stages_read_nothing_that_does_not_exist():
    tokens, gate_up = floats(CPU, np.ones((2, 32)), DType.BF16), floats(CPU, np.ones((1, 2, 32)), DType.BF16)
    offsets, sources, hidden = integers(CPU, [1, 2**30]), integers(CPU, [0, 2, -7, 1]), blank(CPU, (4, 1), DType.F16)
    ferrogemm.moe_gate_up(tokens.tensor, gate_up.tensor, offsets.tensor, hidden.tensor, sources=sources.tensor)
    assert np.array_equal(hidden.values()[:, 0], [np.nan, 0, 0, 1024], equal_nan=True)
    places, output = integers(CPU, [[3, 4, -1, 3]]), blank(CPU, (1, 1))
    ferrogemm.moe_combine(hidden.tensor, places.tensor, output.tensor)
    assert output.values().tolist() == [[2048]]


def test_bad_arguments():
    layer = Layer()
    given = layer.arguments(biased=True)
    for changes, message in [
        ({"down": given["gate_up"]}, r"gate_up.data has shape \[5, 144, 160\], but must be \[E, 2I, H\]"),
        ({"down": given["down"]._replace(block_rows=1)}, r"down.scales has shape \[5, 2, 1\], but H = 160"),
        ({"down_bias": given["gate_up_bias"]}, r"down_bias has shape \[5, 144\], .* here \[5, 160\]"),
        ({"ids": given["weights"]}, "ids has type F32"),
        ({"weights": given["tokens"]}, r"weights has shape \[9, 160\], but must be \[T, top_k\]"),
        ({"tokens": given["weights"]}, r"tokens.data has shape \[9, 3\], but must be \[T, H\]"),
        ({"tokens": given["output"]}, "output overlaps tokens.data"),
        ({"ids": replace(given["ids"], address=0)}, "ids is a null pointer"),
        ({"activation": Swiglu(interleave=7)}, "interleave is 7, but must divide I = 72"),
        ({"activation": Swiglu(limit=-1)}, "the limit must be above 0"),
        ({"activation": Swiglu(alpha=0)}, "alpha cannot be 0"),
        ({"activation": "silu"}, "must be a ferrogemm.Swiglu"),
        ({"weights_before_down": True}, "would then miss down_bias"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.moe(**given | changes)
    assert layer.output.is_untouched()


@pytest.mark.parametrize("tokens", [9, 0])
def test_a_gpu_says_no_up_front(tokens):
    layer = Layer(tokens=tokens)
    assert ferrogemm.explain_moe(**layer.arguments()).path == "cpu"
    with pytest.raises(UnsupportedError, match="no GPU kernel for a mixture-of-experts layer"):
        ferrogemm.explain_moe(**layer.arguments(), context=Context.model("h100"))


def test_it_matches_the_gpt_oss_layer_of_transformers():
    torch, modeling = map(pytest.importorskip, ("torch", "transformers.models.gpt_oss.modeling_gpt_oss"))
    torch.manual_seed(0)
    experts = modeling.GptOssExperts(modeling.GptOssConfig(hidden_size=96, intermediate_size=48, num_local_experts=6))
    for parameter in experts.requires_grad_(False).parameters():
        parameter.copy_(torch.randn_like(parameter).half())
    x, (shares, ids) = torch.randn(11, 96).half(), torch.rand(11, 6).topk(4)
    found = ferrogemm.moe(
        x,
        ids,
        shares,
        experts.gate_up_proj.half().mT,
        experts.down_proj.half().mT,
        torch.empty(11, 96),
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
        activation=replace(GPT_OSS, limit=7),
    )
    assert relative_error(found.numpy(), experts(x.float(), ids, shares).numpy()) < 1e-3
