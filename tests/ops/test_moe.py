"""The whole mixture-of-experts layer."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.experts import GPT_OSS, Layer
from support.groups import integers
from support.layers import WEIGHT_FORMATS, WEIGHTS_OF_KERNELS, blank, floats, relative_error
from support.memory import column_major, padded, transposed
from support.products import format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Swiglu, Tensor

INVARIANT = Options(batch_invariant=True)


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"biased": True, "activation": GPT_OSS},
        {"activation": Swiglu(interleave=8, limit=1), "power_of_two_scales": True, "weights_before_down": True},
    ],
)
@pytest.mark.parametrize(
    "size", [{"width": 72}, {"tokens": 1, "model_width": 576, "width": 288}, {"tokens": 70, "experts": 2}]
)
def test_it_matches_the_reference(device, name, keywords, size):
    Layer(device, name, **size).check(**keywords)


@pytest.mark.parametrize("name", ["fp8", "fp4", "bf16"])
@pytest.mark.parametrize("ids", [[4, 0, 4, 2], [-1, 2**32 + 1, 3, 5], [-1] * 4])
def test_one_token(device, name, ids):
    layer = Layer(device, name, tokens=1, top_k=4, model_width=1184, width=144)
    layer.ids[:] = ids
    layer.check(weights_before_down=True, power_of_two_scales=True)
    layer.check(biased=True, activation=GPT_OSS, block_k=32 * (name == "fp4"))
    short_ids = integers(device, np.clip([ids], -1, 9))
    assert np.array_equal(layer.run(), layer.run(ids=short_ids.tensor))


@pytest.mark.parametrize("tokens", [1, 9, 200])
def test_repacked_experts(device, tokens):
    layer = Layer(device, "fp4", tokens, model_width=416, width=96)
    for weights in (layer.gate_up, layer.down):
        weights.operand = ferrogemm.repack_fp4(weights.operand, weights.data.tensor)
    layer.check()


def test_every_token_may_pick_the_same_experts(device):
    layer = Layer(device, tokens=50, experts=3, model_width=2880, width=32)
    layer.ids[:] = [2, 0, 2]
    layer.check()


def test_skipped_choices_add_nothing_whatever_their_weights(device):
    layer = Layer(device)
    layer.ids[:4] = [-1, 2**32 + 1, -(2**63)]
    layer.placed["weights"] = floats(device, np.where((layer.ids >= 0) & (layer.ids < 5), layer.shares, np.nan))
    found = layer.run(biased=True)
    assert not found[:4].any()
    layer.verify(biased=True)


def test_an_expert_map_picks_the_experts_here(device):
    layer, table = Layer(device), np.array([4, -1, 0, 99, 2])
    expert_map = integers(device, table)
    found = layer.run(expert_map=expert_map.tensor, options=INVARIANT)
    layer.ids = np.append(table, -1)[layer.ids]
    assert np.array_equal(found, layer.run(options=INVARIANT))


def test_a_nan_stays_in_its_token(device):
    layer = Layer(device)
    layer.ids[:], layer.x[3, 7] = 1, np.nan
    layer.placed["tokens"] = floats(device, layer.x)
    assert np.isnan(layer.run(activation=GPT_OSS)).sum(1).tolist() == [160 * (token == 3) for token in range(9)]


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "model_width", "width"])
def test_any_size_may_be_zero(device, empty):
    assert not Layer(device, **{empty: 0}).run().any()


def test_the_bits_do_not_depend_on_threads():
    layer = Layer(CPU, tokens=80)
    assert np.array_equal(layer.run(context=Context.cpu(1)), layer.run(context=Context.cpu(5)))


@pytest.mark.parametrize("name", ["fp8", "fp4", "bf16"])
def test_batch_invariant_bits_do_not_depend_on_other_tokens(device, name):
    layer = Layer(device, name, tokens=300, model_width=1024)
    found, given = layer.run(options=INVARIANT), layer.arguments()
    first = {key: replace(given[key], shape=(1, given[key].shape[1])) for key in ("tokens", "ids", "weights", "output")}
    assert np.array_equal(found[0], layer.run(options=replace(INVARIANT, sm_budget=5), **first)[0])


@pytest.mark.parametrize("name", ["fp8", "fp4", "bf16", "fp8_32"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_graph_follows_new_routing(gpu, name, tokens):
    layer, stream = Layer(gpu, name, tokens, experts=6, model_width=512, width=128), cuda.new_stream()
    given = layer.arguments() | {"options": Options(dependent_launch=True)}
    workspace = blank(gpu, ferrogemm.explain_moe(**given).workspace_bytes, DType.UE8M0)
    with cuda.capture(stream) as replay:
        for _ in range(3):
            ferrogemm.moe(**given, workspace=workspace.tensor, stream=stream)
    for ids in ([5, 0, 1], np.random.default_rng(0).integers(-1, 7, (tokens, 3)), -1, [2, 2, 2]):
        layer.ids[:] = ids
        layer.write_ids(), layer.output.poison(), replay()
        layer.verify()


@pytest.mark.parametrize("layout", [transposed, padded(1, 1)])
@pytest.mark.parametrize("name", ["fp8", "bf16"])
def test_weights_in_other_layouts(device, name, layout):
    for activation in (Swiglu(), GPT_OSS):
        Layer(device, name, width=144, layouts=(layout, column_major)).check(biased=True, activation=activation)


@pytest.mark.parametrize("kernel", [name for name in ferrogemm.kernel_names() if name.startswith("gated")])
def test_every_gated_kernel(gpu, kernel):
    name, block_k = WEIGHTS_OF_KERNELS[format_of(kernel)]
    layer = Layer(gpu, name, tokens=100, top_k=4, experts=7, model_width=2208, width=256)
    layer.ids[:] = (
        np.random.default_rng(0).permutation(np.repeat(range(7), [200, 110, 50, 20, 17, 3, 0])).reshape(-1, 4)
    )
    layer.check({"kernel": kernel, "sm_budget": 3}, block_k=block_k, activation=Swiglu(interleave=128))
    if kernel.startswith("gated_128x"):
        return  # it takes only whole runs of gate rows
    layer = Layer(gpu, name, tokens=30, experts=3, model_width=2208, width=144)
    splits = (1, 2, 4, 8) if kernel.startswith(("gated_16", "gated_32")) else (1,) * 4
    for split, interleave in zip(splits, (2, 0, 1, 16), strict=True):
        options = {"kernel": f"{kernel},split={split}", "sm_budget": 2 * split}
        layer.check(options, block_k=block_k, biased=True, activation=replace(GPT_OSS, interleave=interleave))


def test_bad_arguments():
    layer = Layer(CPU, width=72)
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


@pytest.mark.parametrize(
    ("name", "width", "reason"), [("fp8", 80, ""), ("fp8", 72, "16 divides I"), ("fp8_32", 64, "128x128")]
)
def test_the_query_says_when_the_first_product_is_not_fused(name, width, reason):
    plan = ferrogemm.explain_moe(
        **Layer(CPU, name, width=width).arguments(), context=Context.model("h100", path="hopper")
    )
    assert (plan.slow, plan.kernel.startswith("gated")) == (bool(reason), not reason)
    assert reason in plan.text


def test_the_workspace_grows_with_the_choices_and_not_with_the_experts():
    def workspace(tokens, experts):
        x, ids, shares = (
            Tensor(0, DType.BF16, (tokens, 512)),
            *(Tensor(0, t, (tokens, 8)) for t in (DType.I32, DType.F32)),
        )
        weights = Tensor(0, DType.BF16, (experts, 256, 512)), Tensor(0, DType.BF16, (experts, 512, 128))
        return ferrogemm.explain_moe(
            x, ids, shares, *weights, x, context=Context.model("h200", path="hopper")
        ).workspace_bytes

    assert workspace(64, 1024) - workspace(64, 8) <= 4 * 1024
    assert workspace(640, 8) <= 10 * workspace(64, 8) < 640 * 8 * 1300


def test_it_matches_the_gpt_oss_layer_of_transformers(device):
    torch, modeling = map(pytest.importorskip, ("torch", "transformers.models.gpt_oss.modeling_gpt_oss"))
    torch.manual_seed(0)
    experts = modeling.GptOssExperts(modeling.GptOssConfig(hidden_size=96, intermediate_size=48, num_local_experts=6))
    for parameter in experts.requires_grad_(False).parameters():
        parameter.copy_(torch.randn_like(parameter).half())
    x, (shares, ids) = torch.randn(11, 96).half(), torch.rand(11, 6).topk(4)
    expected, place = experts(x.float(), ids, shares).numpy(), "cpu" if device == CPU else "cuda"
    experts, x, ids, shares = (part.to(place) for part in (experts, x, ids, shares))
    found = ferrogemm.moe(
        x,
        ids,
        shares,
        experts.gate_up_proj.half().mT,
        experts.down_proj.half().mT,
        torch.empty(11, 96, device=place),
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
        activation=replace(GPT_OSS, limit=7),
    )
    assert relative_error(found.cpu().numpy(), expected) < 1e-3
