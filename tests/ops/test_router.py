"""The router, alone and as the first step of a layer."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda, routers
from support.experts import Layer
from support.layers import blank, floats, rounded
from support.memory import Placed, column_major, row_major, with_workspace

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, Options, Router, Scoring, UnsupportedError

MODELS = [
    (128, 8, False, routers.QWEN),
    (60, 4, False, {}),
    (256, 8, True, routers.DEEPSEEK_V3),
    (160, 6, False, {"groups": 8, "top_groups": 3, "scale": 16}),
    (384, 6, True, routers.DEEPSEEK_V4),
    (1024, 32, True, {"scoring": Scoring.SIGMOID}),
    (21, 5, True, {"groups": 3, "top_groups": 2}),
    (1, 1, False, routers.QWEN),
]


def choose(device, tokens, router, shape, index_type=DType.I32):
    ids, weights = blank(device, shape, index_type), blank(device, shape)
    functions = ferrogemm.choose_experts, ferrogemm.explain_choose_experts
    with_workspace(device, *functions, tokens, router, ids.tensor, weights.tensor)
    return ids, weights


@pytest.mark.parametrize(("experts", "top_k", "is_corrected", "settings"), MODELS)
@pytest.mark.parametrize(("dtype", "layout"), [(DType.F32, row_major), (DType.BF16, column_major)])
def test_from_logits(device, experts, top_k, is_corrected, settings, dtype, layout):
    random = np.random.default_rng(experts)
    logits, bias = rounded(random.normal(size=(70, experts)), dtype), rounded(random.normal(size=experts) / 8, dtype)
    placed = floats(device, logits, dtype, layout), floats(device, bias, dtype)
    router = Router(logits=placed[0].tensor, correction_bias=placed[1].tensor if is_corrected else None, **settings)
    found = choose(device, None, router, (70, top_k), DType.I64)
    routers.verify(*found, logits, correction_bias=bias if is_corrected else None, **settings)


@pytest.mark.parametrize("tokens", [0, 1, 3, 200])
@pytest.mark.parametrize(
    ("source", "dtype"), [(DType.BF16, DType.BF16), (DType.F16, DType.F16), (DType.F32, DType.BF16)]
)
def test_from_tokens(device, tokens, source, dtype):
    random = np.random.default_rng(tokens)
    x, matrix = rounded(random.normal(size=(tokens, 520)), source), rounded(random.normal(size=(40, 520)) / 16, dtype)
    bias, by_token = random.normal(size=40), random.normal(size=(tokens, 40)) / 64
    placed = [floats(device, *each) for each in ((x, source), (matrix, dtype), (bias,), (by_token,))]
    router = Router(weights=placed[1].tensor, bias=placed[2].tensor, correction_bias=placed[3].tensor, **routers.QWEN)
    found = choose(device, placed[0].tensor, router, (tokens, 4))
    routers.verify(*found, rounded(x, dtype) @ matrix.T + bias, correction_bias=by_token, **routers.QWEN)


@pytest.mark.parametrize("scoring", Scoring)
def test_ties_extremes_and_nan(device, scoring):
    logits = floats(device, [[0, -0.0, 0, 0], [30, 90, -np.inf, 60], [-200, -300, -np.inf, -np.inf], [1, 2, np.nan, 3]])
    ids, weights = choose(device, None, Router(logits=logits.tensor, scoring=scoring, renormalize=True), (4, 3))
    assert ids.bits().tolist() == [[0, 1, 2], [1, 3, 0], [0, 1, 2], [2, 3, 1]]
    np.testing.assert_allclose(weights.values()[:2].sum(1), 1, 1e-5)
    assert np.isnan(weights.values()).any(1).tolist() == [False, False, False, True]


def test_padding_chooses_nothing(device):
    values, flags = np.random.default_rng(0).normal(size=(5, 8)), np.array([0, 1, 0, 0, 2], np.uint8)
    values[1] = np.nan
    logits, is_padding = floats(device, values), Placed(device, flags, DType.UE8M0)
    router = Router(logits=logits.tensor, is_padding=replace(is_padding.tensor, dtype=DType.BOOL))
    ids, weights = choose(device, None, router, (5, 2))
    expected_ids, expected_weights, _ = routers.choices(np.nan_to_num(values), 2)
    np.testing.assert_array_equal(ids.bits().view(np.int32), np.where(flags[:, None], -1, expected_ids))
    np.testing.assert_allclose(weights.values(), np.where(flags[:, None], 0, expected_weights), 1e-5)


class Routed:
    """A layer with a router, whose choices the reference then takes from it."""

    def __init__(self, device, name, tokens, settings, experts=16, **sizes):
        self.layer, self.settings = Layer(device, name, tokens, 4, experts, **sizes), settings
        random = np.random.default_rng(0)
        self.matrix = rounded(random.normal(size=(experts, self.layer.x.shape[1])) / 16, DType.BF16)
        self.bias = random.normal(size=experts) / 8 if "groups" in settings else None
        self.placed = floats(device, self.matrix, DType.BF16), self.bias is not None and floats(device, self.bias)
        self.router = Router(
            weights=self.placed[0].tensor, correction_bias=self.placed[1].tensor if self.placed[1] else None, **settings
        )

    def verify(self):
        layer, (ids, weights) = self.layer, (self.layer.placed[name] for name in ("ids", "weights"))
        routers.verify(ids, weights, layer.x @ self.matrix.T, correction_bias=self.bias, **self.settings)
        layer.ids, layer.shares = ids.bits().view(np.int64), weights.values()
        layer.verify()


@pytest.mark.parametrize("name", ["fp8", "bf16", "fp4"])
@pytest.mark.parametrize("tokens", [1, 2, 40])
@pytest.mark.parametrize("settings", [routers.QWEN, routers.DEEPSEEK_V3])
def test_a_layer_writes_its_routing_and_follows_it(device, name, tokens, settings):
    routed = Routed(device, name, tokens, settings, model_width=512, width=128)
    routed.layer.run(router=routed.router)
    routed.verify()


@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_a_graph_follows_new_tokens(gpu, tokens):
    routed, stream = Routed(gpu, "fp8", tokens, routers.DEEPSEEK_V3, model_width=512, width=128), cuda.new_stream()
    layer = routed.layer.share("fp8", 256, has_gate=True)
    given = layer.arguments() | {"router": routed.router, "options": Options(dependent_launch=True)}
    workspace = blank(gpu, ferrogemm.explain_moe(**given).workspace_bytes, DType.UE8M0)
    with cuda.capture(stream) as replay:
        for _ in range(3):
            ferrogemm.moe(**given, workspace=workspace.tensor, stream=stream)
    for seed in range(4):
        layer.x = rounded(np.random.default_rng(seed).normal(size=layer.x.shape), DType.BF16)
        layer.placed["tokens"].write(floats(CPU, layer.x, DType.BF16).bits()), layer.output.poison(), replay()
        routed.verify()


def test_it_matches_deepseek_v3_in_transformers(device):
    torch, modeling = map(pytest.importorskip, ("torch", "transformers.models.deepseek_v3.modeling_deepseek_v3"))
    torch.manual_seed(0)
    theirs = modeling.DeepseekV3TopkRouter(modeling.DeepseekV3Config(hidden_size=64)).requires_grad_(False)
    theirs.weight.copy_(torch.randn_like(theirs.weight).bfloat16() / 8), theirs.e_score_correction_bias.uniform_(0, 0.1)
    x, place = torch.randn(30, 64).bfloat16(), "cpu" if device == CPU else "cuda"
    _, weights, ids = theirs(x)
    matrix, bias = theirs.weight.bfloat16().to(place), theirs.e_score_correction_bias.to(place)
    outputs = (torch.empty_like(each, device=place) for each in (ids, weights))
    found = ferrogemm.choose_experts(
        x.to(place), Router(weights=matrix, correction_bias=bias, **routers.DEEPSEEK_V3), *outputs
    )
    by_expert = [torch.zeros(30, 256).scatter(1, pair[0].cpu(), pair[1].cpu()) for pair in (found, (ids, weights))]
    torch.testing.assert_close(*by_expert)


def test_bad_arguments():
    x, matrix, logits = (
        floats(CPU, np.ones((3, 16))),
        floats(CPU, np.ones((8, 16)), DType.BF16),
        floats(CPU, np.ones((3, 8))),
    )
    ids, weights, router = blank(CPU, (3, 3), DType.I32), blank(CPU, (3, 3)), Router(weights=matrix.tensor)
    many = replace(logits.tensor, shape=(3, 1025), strides=(0, 0))
    for tokens, changes, error, message in [
        (None, {}, InvalidArgumentError, "needs tokens"),
        (logits, {}, InvalidArgumentError, r"tokens has shape \[3, 8\], but must be \[T, H\]"),
        (x, {"logits": logits.tensor}, InvalidArgumentError, "either weights, with any bias, or logits"),
        (x, {"weights": None}, InvalidArgumentError, "weights or logits"),
        (x, {"weights": x.tensor}, UnsupportedError, "for others, give router.logits"),
        (x, {"groups": 3, "top_groups": 1}, InvalidArgumentError, "must divide E = 8"),
        (x, {"groups": 4}, InvalidArgumentError, "0 top_groups"),
        (x, {"groups": 4, "top_groups": 1}, InvalidArgumentError, "only 2 experts to choose from"),
        (x, {"correction_bias": x.tensor}, InvalidArgumentError, r"\[E\] or \[T, E\]"),
        (x, {"scale": 0}, InvalidArgumentError, "scale cannot be 0"),
        (x, {"scale": np.inf}, InvalidArgumentError, "must be finite"),
        (x, {"scoring": 7}, UnsupportedError, "router.scoring is 7"),
        (x, {"weights": None, "logits": many}, UnsupportedError, "1024 experts"),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.choose_experts(tokens and tokens.tensor, replace(router, **changes), ids.tensor, weights.tensor)
    assert ids.is_untouched()


def test_a_layer_checks_its_router_and_what_that_writes():
    routed = Routed(CPU, "fp8", 4, routers.QWEN)
    given = routed.layer.arguments() | {"router": routed.router}
    for changes, message in [
        ({"identity_experts": 2}, "router has 16 experts, but the layer has 18 ids"),
        ({"weights": replace(given["weights"], strides=(0, 1))}, "weights"),
        ({"weights": replace(given["output"], shape=(4, 4))}, "overlaps"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.moe(**given | changes)
