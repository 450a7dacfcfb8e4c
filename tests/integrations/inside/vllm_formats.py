"""vLLM's own layers in each format of checkpoint."""

import copy
import dataclasses
import types

import checkpoints
import pytest
import reference
import torch
from reference import EXPERTS, INNER, WIDTH, assert_close
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kInt4Static,
)
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types
from vllm_setup import (
    DEVICE,
    RANKS,
    forward,
    fused,
    loaded,
    new_moe,
    one_rank,
    routed_by,
    tokens,
)

from ferrogemm.engines.vllm import _backends, _linear, _report


@pytest.fixture
def quantized(monkeypatch):
    """A format's config, under which vLLM takes the turns that it takes on an H100."""
    if DEVICE == "cpu":
        quantizers = "vllm.model_executor.layers.quantization"
        on_the_cpu = lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale)  # noqa: E731
        for name, replacement in {
            "vllm._custom_ops.scaled_fp8_quant": on_the_cpu,
            "vllm.model_executor.kernels.linear.prefers_humming": lambda _: True,
            f"{quantizers}.auto_gptq.verify_marlin_supported": lambda **_: None,
        }.items():
            monkeypatch.setattr(name, replacement)

    def new_config(form):
        settings = copy.deepcopy(checkpoints.FORMATS[form][0])
        name = {"modelopt": "modelopt_fp4"}.get(settings["quant_method"], settings["quant_method"])
        return get_quantization_config(name).from_config(settings)

    return new_config


def checkpoint_mlp(form, quant_config, **keywords):
    weights, mlp = (
        checkpoints.new_expert(form),
        Qwen3MoeMLP(WIDTH, INNER, "silu", quant_config, prefix="mlp", **keywords),
    )
    for layer, name, shard in [(mlp.gate_up_proj, "w1", [0]), (mlp.gate_up_proj, "w3", [1]), (mlp.down_proj, "w2", [])]:
        for key, tensor in weights[name].tensors.items():
            getattr(layer, key).weight_loader(getattr(layer, key), tensor, *shard)
    mlp.act_fn.forward = mlp.act_fn.forward_native
    return loaded(mlp), weights


def checkpoint_moe(form, quant_config, **keywords):
    prefix = f"layers.{torch.randint(1 << 30, ()).item()}.experts"
    layer = new_moe("bf16", quant_config=quant_config, prefix=prefix, **keywords)
    experts = [checkpoints.new_expert(form) for _ in range(EXPERTS)]
    for index, expert in enumerate(experts):
        for shard, matrix in expert.items():
            for key, tensor in matrix.tensors.items():
                parameter = getattr(layer.routed_experts, name := ("w2_" if shard == "w2" else "w13_") + key)
                parameter.weight_loader(parameter, tensor, name, shard, index)
    loaded(layer.routed_experts)
    return layer, experts


def replayed(function, x):
    """On a GPU, as a graph that was captured for other tokens gives it."""
    if DEVICE == "cpu":
        return function(x)
    function(given := torch.randn_like(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(given)
    given.copy_(x), graph.replay()
    return y


def assert_close_by_rows(function, expected, form):
    """Four tokens one at a time, which has kernels of its own, and then the rest."""
    limit = checkpoints.FORMATS[form][3]
    assert_close(torch.cat([function(slice(row, row + 1)) for row in range(4)]), expected[:4], limit)
    assert_close(function(slice(4, None)), expected[4:], limit)


@pytest.mark.parametrize("form", checkpoints.FORMATS)
def test_linear_layers_of_every_format(form, quantized):
    (mlp, weights), (*_, name, limit) = checkpoint_mlp(form, quantized(form)), checkpoints.FORMATS[form]
    assert _report._of_linear(None, _linear.kernel_of(mlp.down_proj)) == (f"{name} linear", None)
    x = torch.randn(37, WIDTH)
    expected = reference.expert_output(weights, x.float().cpu())
    assert_close(mlp(x), expected, limit)
    assert fused(mlp).ferrogemm_fuses == ["whole MLP"]
    assert_close(replayed(mlp, x[:3]), expected[:3], limit)
    if RANKS == 1:
        torch.compiler.reset()
        compiled = torch.compile(lambda x: (mlp(x), mlp.down_proj(x)[0]), fullgraph=True, backend="aot_eager")
        for found, wanted in zip(compiled(x), (expected, x.float().cpu() @ weights["w2"].exact.T), strict=True):
            assert_close(found, wanted, limit)


EXPERT_FORMATS = "channel tensor 32x32 int4 int4-zero-points int8 nvfp4 modelopt-nvfp4 gptq awq".split()  # noqa: SIM905


@pytest.mark.parametrize("form", EXPERT_FORMATS)
@pytest.mark.parametrize("by_experts", [False, True][:RANKS])
def test_experts_of_every_format(config, form, by_experts, quantized):
    config.parallel_config.enable_expert_parallel = by_experts
    (layer, experts), name = checkpoint_moe(form, quantized(form)), checkpoints.FORMATS[form][2]
    assert _report._of_experts(layer.routed_experts.quant_method) == (f"{name} experts", None)
    x, logits = tokens(70)
    expected = reference.layer_output(experts, x, *reference.route(logits))
    assert_close_by_rows(
        lambda rows: replayed(lambda x: forward(config, layer, x, logits[rows]), x[rows]), expected, form
    )


@pytest.mark.parametrize(
    ("form", "shared_form", "fuses"),
    [("channel", "channel", ["shared expert"]), ("int4", "int4", ["shared expert"]), ("int4", "channel", [])],
)
def test_a_whole_block_in_other_formats(config, form, shared_form, fuses, quantized, monkeypatch):
    monkeypatch.setattr(router_factory, "current_platform", types.SimpleNamespace(is_cpu=lambda: False))
    shared, weights = checkpoint_mlp(shared_form, quantized(shared_form), reduce_results=False)
    layer, experts = checkpoint_moe(form, quantized(form), custom_routing_function=None, shared_experts=shared)
    assert fused(torch.nn.ModuleList([shared, layer]))[1].ferrogemm_fuses == ["router", *fuses]
    x, logits = tokens(304)
    expected = reference.layer_output(experts, x, *routed_by(logits, None, {}))
    expected += reference.expert_output(weights, x.float().cpu())
    assert_close_by_rows(lambda rows: forward(config, layer, x[rows], logits[rows]), expected, shared_form)


@one_rank
def test_an_mlp_whose_layers_transform_their_tokens_is_not_fused(quantized):
    (mlp, weights), x = checkpoint_mlp("int4", quantized("int4")), torch.randn(9, WIDTH)
    method, plain = mlp.gate_up_proj.quant_method, mlp.gate_up_proj.quant_method.apply
    method.apply = lambda layer, x, bias=None: plain(layer, x.flip(-1), bias)
    assert_close(fused(mlp)(x), reference.expert_output(weights, x.flip(-1).float().cpu()), "bf16")


@one_rank
def test_integers_that_are_not_read_are_left(config, quantized):
    kind, layer = _linear.FerrogemmIntegerLinear, checkpoint_mlp("int4", quantized("int4"))[0].down_proj
    for change, words in [({"group_size": 16}, "16"), ({"weight_type": scalar_types.uint3b4}, "uint3b4")]:
        assert words in kind.can_implement(dataclasses.replace(layer.scheme.kernel.config, **change))[1]
    moe = new_moe("bf16").routed_experts.moe_config
    for change, words in [({"actorder": "group"}, "reordered"), ({"strategy": "channel"}, "by channel")]:
        given = moe, kInt4Static, types.SimpleNamespace(group_size=32, **change)
        assert _backends.select_integers(lambda *_, **__: "theirs", *given, may_have_zp=False) == "theirs"
        assert words in moe.ferrogemm_refusal


@one_rank
def test_an_fp4_layer_that_would_be_slow_is_handed_on(quantized, monkeypatch):
    class Theirs(_linear.FerrogemmMxfp4Linear):
        def process_weights_after_loading(self, layer):
            self.factor = -1

        def apply_weights(self, layer, x, bias=None):
            return self.factor * x

    monkeypatch.setitem(Theirs.others, current_platform._enum, [Theirs])
    monkeypatch.setattr(_linear, "_why_not", lambda *_: "it is slow")
    (mlp, _), x = checkpoint_mlp("mxfp4", quantized("mxfp4")), torch.randn(3, WIDTH)
    assert _report._of_linear(None, _linear.kernel_of(mlp.down_proj)) == ("linear", "it is slow")
    assert not hasattr(fused(mlp), "ferrogemm_fuses")
    assert torch.equal(mlp.down_proj(x)[0], -x)
