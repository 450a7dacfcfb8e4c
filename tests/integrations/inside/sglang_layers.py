"""SGLang's own layers on our back ends. test_engine_layers.py runs this file, in a process for each rank."""

import copy
import functools
import os
import sys
import types

import checkpoints
import pytest
import reference
import torch
from reference import EXPERTS, FP8_CONFIG, INNER, TOP_K, WIDTH, assert_close
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import linear
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8Config
from sglang.srt.models.qwen2 import Qwen2MLP
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from ferrogemm.deep_gemm import _settings
from ferrogemm.engines.sglang import adopt
from ferrogemm.torch import quantize

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["RANKS"])
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
FP8, FP4 = (Fp8Config.from_config(FP8_CONFIG) for _ in range(2))
FP4.is_fp4_experts = True
CONFIGS = {"fp8": FP8, "bf16": None, "mxfp4": FP4}
NAMES = {"fp8": "block-FP8", "bf16": "16-bit", "mxfp4": "MXFP4"}
one_rank = pytest.mark.skipif(RANKS > 1, reason="one rank shows it")


@pytest.fixture(autouse=True)
def _on_the_device(monkeypatch):
    """With two ranks, each has half of every linear layer, and half of the experts."""
    if not torch.distributed.is_initialized():
        arguments = ServerArgs(model_path="dummy", tp_size=RANKS, ep_size=RANKS, device=DEVICE)
        publish(arguments, role="test", ranks=SpawnRanks(world_rank=RANK))
        parallel_state.init_distributed_environment(RANKS, RANK, os.environ["MEETING"], RANK, "gloo")
        with pytest.MonkeyPatch.context() as patch:
            in_torch = functools.partial(parallel_state.init_model_parallel_group, use_custom_allreduce=False)
            patch.setattr(
                parallel_state,
                "init_model_parallel_group",
                lambda *given, **named: in_torch(*given, **named | {"use_pynccl": False}),
            )
            parallel_state.initialize_model_parallel(backend="gloo")
    monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: DEVICE)
    torch.manual_seed(0), torch.set_default_dtype(torch.bfloat16)
    with torch.device(DEVICE), torch.no_grad():
        yield


def adopted(*layers):
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    return adopt(torch.nn.ModuleList(layers), DEVICE)


def new_linear(kind=linear.RowParallelLinear, **keywords):
    layer, matrix = kind(WIDTH, 384, quant_config=FP8, **keywords), reference.matrix("fp8", 384, WIDTH)
    layer.weight_loader_v2(layer.weight, matrix.stored), layer.weight_loader_v2(layer.weight_scale_inv, matrix.scales)
    layer.bias.normal_()
    return layer, lambda x: x.float().cpu() @ matrix.exact.T + layer.bias.cpu()


def new_moe(form, **keywords):
    layer = FusedMoE(EXPERTS, WIDTH, INNER, 0, TOP_K, quant_config=CONFIGS[form], reduce_results=True, **keywords)
    if form == "bf16":  # without a GPU it would pass the runner by
        layer.quant_method.forward = layer.quant_method.forward_cuda
    experts = reference.new_experts(form)
    for index, expert in enumerate(experts):
        for shard, (stored, scales, _) in list(expert.items())[: 2 + keywords.get("is_gated", True)]:
            if form == "mxfp4":
                stored, scales = stored.view(torch.int8), scales.view(torch.float8_e8m0fnu)  # noqa: PLW2901
            name = "w2_weight" if shard == "w2" else "w13_weight"
            for key, tensor in [(name, stored), (f"{name}_scale_inv", scales)][: 1 + (form != "bf16")]:
                layer.weight_loader(getattr(layer, key), tensor, key, shard, index)
    return layer, experts


def routed(count):
    logits = torch.randn(count, EXPERTS, dtype=torch.float32)
    return torch.randn(count, WIDTH), StandardTopKOutput(*reference.route(logits), logits)


@one_rank
def test_the_plug_in_hooks_the_loading_of_a_model(caplog):
    load_plugins()
    ((target, [(_, hook, _)]),) = HookRegistry._hooks.items()
    assert target in HookRegistry._patched
    layers = new_linear()[0], new_moe("fp8")[0], new_moe("bf16", activation="gelu", is_gated=False)[0]
    with caplog.at_level("INFO", "sglang.ferrogemm"):
        hook(None, types.SimpleNamespace(model=torch.nn.ModuleList(layers), device=DEVICE))
    taken = "1 x block-FP8 linear, 1 x block-FP8 experts"
    assert caplog.messages[-1] == f"ferrogemm runs {taken}; it leaves 1 x 16-bit experts (their activation)"
    assert not _settings.options.unsplit_k


@pytest.mark.parametrize("shape", [(1,), (37,), (2, 150)])
def test_linear_layers(shape):
    (layer, exact), x = new_linear(), torch.randn(*shape, WIDTH)
    assert adopted(layer).startswith("ferrogemm runs 1 x block-FP8 linear;")
    assert_close(layer(x.chunk(RANKS, -1)[RANK].contiguous())[0], exact(x), "fp8")


def test_an_mlp_is_one_operation():
    mlp, weights, x = Qwen2MLP(WIDTH, INNER, "silu", FP8), reference.new_experts("fp8")[0], torch.randn(9, WIDTH)
    for layer, name, *shard in [(mlp.gate_up_proj, "w1", 0), (mlp.gate_up_proj, "w3", 1), (mlp.down_proj, "w2")]:
        layer.weight_loader_v2(layer.weight, weights[name].stored, *shard)
        layer.weight_loader_v2(layer.weight_scale_inv, weights[name].scales, *shard)
    assert adopt(mlp, DEVICE).startswith("ferrogemm runs 2 x block-FP8 linear, 1 x whole MLP;")
    mlp.act_fn = None
    assert_close(mlp(x), reference.expert_output(weights, x.float().cpu()), "fp8")


@one_rank
def test_a_linear_layer_on_tokens_that_a_norm_has_quantised():
    (layer, exact), x = new_linear(linear.ColumnParallelLinear), torch.randn(5, WIDTH)
    adopted(layer)
    assert_close(layer.quant_method.apply(layer, tuple(quantize(x)[:2]), layer.bias), exact(x), "fp8")


@pytest.mark.parametrize("form", CONFIGS)
def test_experts_at_any_token_count(form):
    layer, experts = new_moe(form, routed_scaling_factor=2.5)
    assert adopted(layer).startswith(f"ferrogemm runs 1 x {NAMES[form]} experts;")
    for x, routing in map(routed, (1, 37, 230)):
        assert_close(layer(x.clone(), routing), 2.5 * reference.layer_output(experts, x, *routing[:2]), form)


@one_rank
@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"swiglu_limit": 1.0}, {"limit": 1.0}),
        (
            {"gemm1_alpha": 3.0, "gemm1_clamp_limit": 1.0, "gate_up_interleaved": False},
            {"limit": 1, "alpha": 3, "beta": 1},
        ),
        ({"gemm1_clamp_limit": 1.0}, {"function": reference.step}),
        ({"activation": "gelu"}, {"function": reference.gelu}),
        ({"activation": "situ", "gemm1_alpha": 1.5, "gemm1_clamp_limit": 2.0}, {"function": reference.situ}),
        ({"activation": "relu2", "is_gated": False}, {"function": reference.squared_relu}),
    ],
)
def test_activations_also_when_compiled(settings, activation):
    torch.compiler.reset()
    (layer, experts), (x, routing) = new_moe("fp8", **settings), routed(20)
    adopted(layer)
    dispatched, expected = (
        layer.dispatcher.dispatch(x, routing),
        reference.layer_output(experts, x, *routing[:2], **activation),
    )
    for apply in (
        layer.quant_method.apply,
        torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True),
    ):
        assert_close(apply(layer, dispatched).hidden_states, expected, "fp8")
    quantized = dispatched._replace(hidden_states=x * torch.nan, hidden_states_pre_quant=tuple(quantize(x)[:2]))
    assert_close(layer.quant_method.apply(layer, quantized).hidden_states, expected, "fp8")


@one_rank
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 7.0}, "their activation"),
        ({"no_combine": True, "inplace": False}, "no plain weighted sum"),
    ],
)
def test_what_is_left(settings, words):
    layer, _ = new_moe("bf16", **settings)
    theirs = layer.quant_method.runner.fused_func
    assert words in adopted(layer)
    assert layer.quant_method.runner.fused_func is theirs


@pytest.fixture
def quantized(monkeypatch):
    """A format's config, under which SGLang takes the turns that it takes on an H100."""
    if DEVICE == "cpu":
        monkeypatch.setattr(CompressedTensorsConfig, "_check_scheme_supported", lambda *_, **__: True)

    def new_config(form):
        settings = copy.deepcopy(checkpoints.FORMATS[form][0]) | {"packed_modules_mapping": {}}
        return (Fp8Config if settings["quant_method"] == "fp8" else CompressedTensorsConfig).from_config(settings)

    return new_config


@pytest.mark.parametrize("form", ["channel", "tensor", "32x32"])
def test_linear_layers_of_other_formats(form, quantized):
    layer = linear.RowParallelLinear(INNER, WIDTH, bias=False, quant_config=quantized(form), prefix="down_proj")
    matrix, x, (*_, name, limit) = checkpoints.new_expert(form)["w2"], torch.randn(37, INNER), checkpoints.FORMATS[form]
    for key, tensor in matrix.tensors.items():
        layer.weight_loader_v2(getattr(layer, key), tensor)
    assert adopted(layer).startswith(f"ferrogemm runs 1 x {name} linear;")
    assert_close(layer(x.chunk(RANKS, -1)[RANK].contiguous())[0], x.float().cpu() @ matrix.exact.T, limit)


@pytest.mark.parametrize("form", ["channel", "tensor", "32x32", "int4"])
def test_experts_of_other_formats(form, quantized, monkeypatch):
    if form == "int4":
        for module in (utils, sys.modules[CompressedTensorsConfig.__module__]):
            monkeypatch.setattr(module, "get_moe_runner_backend", lambda: utils.MoeRunnerBackend.TRITON)
    layer = FusedMoE(
        EXPERTS, WIDTH, INNER, 0, TOP_K, quant_config=quantized(form), reduce_results=True, prefix="experts"
    )
    experts, (*_, name, limit) = [checkpoints.new_expert(form) for _ in range(EXPERTS)], checkpoints.FORMATS[form]
    for index, expert in enumerate(experts):
        for shard, matrix in expert.items():
            for part, tensor in matrix.tensors.items():
                key = ("w2_" if shard == "w2" else "w13_") + part
                layer.weight_loader(getattr(layer, key), tensor, key, shard, index)
    assert adopted(layer).startswith(f"ferrogemm runs 1 x {name} experts;")
    x, choices = routed(37)
    assert_close(layer(x.clone(), choices), reference.layer_output(experts, x, *choices[:2]), limit)


@one_rank
def test_experts_that_do_not_describe_their_weights_are_left():
    quant_config = ModelOptFp8Config(is_checkpoint_fp8_serialized=True, packed_modules_mapping={})
    layers = FusedMoE(EXPERTS, WIDTH, INNER, 0, TOP_K, quant_config=quant_config, prefix="experts"), new_linear()[0]
    line = adopt(torch.nn.ModuleList(layers), DEVICE)
    assert line.startswith("ferrogemm runs 1 x block-FP8 linear; it leaves 1 x experts (ModelOptFp8MoEMethod")


@one_rank
def test_a_back_end_that_is_asked_for_wins_and_so_does_the_switch(monkeypatch):
    layers = new_linear()[0], new_moe("fp8")[0]
    monkeypatch.setattr(utils, "get_moe_runner_backend", lambda: utils.MoeRunnerBackend.TRITON)
    monkeypatch.setattr(fp8_utils, "get_fp8_gemm_runner_backend", lambda: fp8_utils.Fp8GemmRunnerBackend.TRITON)
    assert adopted(*layers) == (
        "ferrogemm runs no layer; it leaves 1 x block-FP8 linear (--fp8-gemm-backend is triton), "
        "1 x experts (--moe-runner-backend is triton)"
    )
    monkeypatch.setenv("FERROGEMM_ENGINES", "off")
    assert adopted(*layers) == "ferrogemm stands aside: FERROGEMM_ENGINES is off"
