"""vLLM's own layers on our back ends. test_engine_layers.py runs this file, in a process for each rank."""

import contextlib
import copy
import dataclasses
import json
import os
import types

import checkpoints
import pytest
import reference
import torch
from reference import EXPERTS, FP8_CONFIG, INNER, TOP_K, WIDTH, assert_close
from vllm import envs, model_inspection
from vllm.config import ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import GeluAndMul
from vllm.model_executor.layers.fused_moe import RoutedExperts, modular_kernel
from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory, RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTokenSym,
    kFp8StaticChannelSym,
    kInt4Static,
    kMxfp4Dynamic,
)
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.scalar_type import scalar_types
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

import ferrogemm
from ferrogemm.torch import quantize

load_general_plugins()
HAS_STARTED_CUDA = torch.cuda.is_initialized()

from ferrogemm.engines.vllm import _backends, _linear, _report  # noqa: E402
from ferrogemm.engines.vllm._experts import FerrogemmBatchedExperts, FerrogemmExperts  # noqa: E402
from ferrogemm.engines.vllm._linear import FerrogemmFp8Linear  # noqa: E402

RANK, RANKS, DEVICE = int(os.environ["RANK"]), int(os.environ["RANKS"]), current_platform.device_type
FP8 = Fp8Config.from_config(FP8_CONFIG)
CONFIGS = {"fp8": FP8, "bf16": None, "mxfp4": Mxfp4Config()}
one_rank = pytest.mark.skipif(RANKS > 1, reason="one rank shows it")


@pytest.fixture(scope="module")
def model_config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    settings = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
        return ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)


@pytest.fixture(autouse=True)
def config(model_config, monkeypatch):
    if DEVICE == "cpu":  # vLLM 0.35 allows experts with no gate on GPUs alone
        a_gpu = types.SimpleNamespace(is_cuda_alike=lambda: True, fp8_dtype=current_platform.fp8_dtype)
        monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", a_gpu)
    parallel = ParallelConfig(tensor_parallel_size=RANKS, distributed_executor_backend="mp")
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":  # it demands kernels that these tests never call
            patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        config = VllmConfig(model_config=model_config, parallel_config=parallel)
    torch.manual_seed(0), torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(config), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_distributed_environment(RANKS, RANK, os.environ["MEETING"], RANK, current_platform.dist_backend)
            ensure_model_parallel_initialized(RANKS, 1)
        init_workspace_manager(torch.device(DEVICE))
        with torch.device(DEVICE):
            yield config


def loaded(layer):
    for module in layer.modules():
        if isinstance(module, (linear.LinearBase, RoutedExperts)):
            module.quant_method.process_weights_after_loading(module)
    return layer


def fused(layer):
    loading.finalize_model_weights(layer)
    return layer


def load_linear(layer, matrix, *shard):
    layer.weight.weight_loader(layer.weight, matrix.stored, *shard)
    layer.weight_scale_inv.weight_loader(layer.weight_scale_inv, matrix.scales, *shard)


def new_mlp(**keywords):
    weights, mlp = reference.new_experts("fp8")[0], Qwen3MoeMLP(WIDTH, INNER, "silu", FP8, **keywords)
    load_linear(mlp.gate_up_proj, weights["w1"], 0), load_linear(mlp.gate_up_proj, weights["w3"], 1)
    load_linear(mlp.down_proj, weights["w2"])
    mlp.act_fn.forward = mlp.act_fn.forward_native
    return mlp, weights


def new_moe(form, top_k=TOP_K, inner=INNER, **keywords):
    keywords = {"quant_config": CONFIGS[form], "prefix": f"layers.{torch.randint(1 << 30, ()).item()}"} | keywords
    if keywords.get("activation", "").endswith("no_mul"):
        keywords["ckpt_names"] = "up_proj", "down_proj", None
    routing = lambda gating_output, **_: reference.route(gating_output, top_k)  # noqa: E731
    return FusedMoEFactory(EXPERTS, top_k, WIDTH, inner, **{"custom_routing_function": routing} | keywords)


def load_experts(layer, form, experts):
    suffix = "_scale_inv" if form == "fp8" else "_scale"
    for index, expert in enumerate(experts):
        for shard, matrix in list(expert.items())[: 2 + layer.activation.is_gated]:
            name = "w2_weight" if shard == "w2" else "w13_weight"
            for key, tensor in [(name, matrix.stored), (name + suffix, matrix.scales)][: 1 + (form != "bf16")]:
                parameter = getattr(layer.routed_experts, key)
                parameter.weight_loader(parameter, tensor, key, shard, index)


def loaded_moe(form, **keywords):
    layer, experts = new_moe(form, **keywords), reference.new_experts(form)
    load_experts(layer, form, experts)
    return loaded(layer), experts


def kernel_of(layer):
    return layer.routed_experts.quant_method.moe_kernel.fused_experts


def forward(config, layer, x, logits):
    with set_forward_context(None, config, num_tokens=len(x)):
        return layer(x.clone(), logits)


def tokens(count):
    return torch.randn(count, WIDTH), torch.randn(count, EXPERTS, dtype=torch.float32)


def test_the_plug_in_starts_no_gpu_and_keys_the_compiled_graphs():
    assert not HAS_STARTED_CUDA
    assert envs.compile_factors()["FERROGEMM_ENGINES"] == ferrogemm.__version__


@pytest.mark.parametrize("shape", [(1,), (37,), (2, 150), (0,)])
def test_linear_layers(shape):
    mlp, weights = new_mlp()
    x = torch.randn(*shape, WIDTH)
    assert_close(loaded(mlp)(x), reference.expert_output(weights, x.float().cpu()), "fp8")
    assert type(mlp.down_proj.quant_method.fp8_linear) is FerrogemmFp8Linear


@one_rank
def test_a_linear_layer_with_a_bias_compiled_and_updated_in_place():
    layer = linear.ReplicatedLinear(WIDTH, 200, quant_config=FP8, return_bias=False)
    load_linear(layer, reference.matrix("fp8", 200, WIDTH)), layer.bias.normal_()
    compiled = torch.compile(loaded(layer), fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (3, 77):
        matrix, x = reference.matrix("fp8", 200, WIDTH), torch.randn(count, WIDTH)
        load_linear(layer, matrix)
        assert_close(compiled(x), x.float().cpu() @ matrix.exact.T + layer.bias.cpu(), "fp8")


@one_rank
def test_deepseek_v4s_scales_as_bytes_and_its_output_projection():
    quant_config = Fp8Config.from_config(FP8_CONFIG)
    quant_config.is_scale_e8m0 = True
    layer = linear.ColumnParallelLinear(WIDTH, 512, bias=False, quant_config=quant_config)
    layer.is_bmm, layer.bmm_batch_size = True, 2
    stored, exponents = reference.matrix("fp8", 512, WIDTH).stored, torch.arange(8, device="cpu").view(4, 2)
    load_linear(layer, reference.Matrix(stored, (2.0**exponents).to(torch.float8_e8m0fnu), None))
    assert loaded(layer).weight.shape == (2, 256, WIDTH)
    assert torch.equal(layer.weight_scale_inv.cpu(), (2.0**exponents).float().view(2, 2, 2))


@pytest.mark.parametrize("form", CONFIGS)
@pytest.mark.parametrize("by_experts", [False, True][:RANKS])
def test_experts_at_any_token_count(config, form, by_experts):
    config.parallel_config.enable_expert_parallel = by_experts
    layer, experts = loaded_moe(form)
    assert type(kernel_of(layer)) is FerrogemmExperts
    assert (layer.routed_experts.expert_map is not None) == by_experts
    for count in (230, 1, 3, 37):
        x, logits = tokens(count)
        assert_close(
            forward(config, layer, x, logits), reference.layer_output(experts, x, *reference.route(logits)), form
        )
        # As after the profile of the largest batch.
        current_workspace_manager().lock()


def test_a_width_that_the_ranks_cut_within_a_block(config):
    layer, experts, (x, logits) = new_moe("fp8", inner=384), reference.new_experts("fp8", inner=384), tokens(9)
    load_experts(layer, "fp8", experts)
    expected = reference.layer_output(experts, x, *reference.route(logits))
    assert_close(forward(config, loaded(layer), x, logits), expected, "fp8")
    assert kernel_of(layer).format.block == (128 // RANKS,) * 2


def test_shared_experts(config):
    shared, weights = new_mlp(reduce_results=False)
    layer, experts = loaded_moe("fp8", shared_experts=shared, n_shared_experts=1)
    x, logits = tokens(9)
    expected = reference.layer_output(experts, x, *reference.route(logits))
    assert_close(forward(config, layer, x, logits), expected + reference.expert_output(weights, x.float().cpu()), "fp8")


@pytest.mark.parametrize("form", ["plain", "gelu", "gated", "scaled"])
def test_an_mlp_is_one_operation_if_its_code_is_plain(form):
    gate = linear.ReplicatedLinear(WIDTH, 1, bias=False) if form == "gated" else None
    (mlp, weights), x = new_mlp(expert_gate=gate), torch.randn(9, WIDTH)
    loaded(mlp.gate_up_proj), loaded(mlp.down_proj)
    expected = reference.expert_output(weights, x.float().cpu(), function=reference.gelu if form == "gelu" else None)
    if form == "gelu":
        mlp.act_fn = GeluAndMul()
    elif form == "gated":
        expected *= (x @ gate.weight.normal_(0, 0.1).T).sigmoid().cpu()
        gate.cpu_linear = torch.nn.functional.linear
    elif form == "scaled":
        mlp.__class__ = type("Scaled", (Qwen3MoeMLP,), {"forward": lambda self, x: 2 * Qwen3MoeMLP.forward(self, x)})
        expected *= 2
    assert hasattr(fused(mlp), "ferrogemm_fuses") == (form != "scaled")
    assert_close(mlp(x), expected, "fp8")
    if RANKS == 1:
        assert_close(torch.compile(torch.nn.Sequential(mlp), fullgraph=True, backend="aot_eager")(x), expected, "fp8")


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}


def routed_by(logits, bias, settings):
    scores = logits.sigmoid() if settings.get("scoring_func") == "sigmoid" else logits.softmax(1)
    merits = scores if bias is None else scores + bias
    if settings.get("use_grouped_topk"):
        worst = merits.view(-1, 4, 2).sum(2).topk(2, largest=False).indices
        merits = merits.view(-1, 4, 2).scatter(1, worst[..., None].expand(-1, -1, 2), -9).flatten(1)
    shares = scores.gather(1, ids := merits.topk(TOP_K).indices)
    total = shares.sum(1, True) if settings.get("renormalize", True) else 1
    return shares / total * settings.get("routed_scaling_factor", 1), ids


@pytest.mark.parametrize(
    ("form", "settings", "shared_kind", "fuses"),
    [
        ("bf16", {"renormalize": False}, None, ["router"]),
        ("fp8", {}, "gated", ["router", "shared expert"]),
        ("fp8", {"scoring_func": "sigmoid", "routed_scaling_factor": 2.0}, "gelu", ["router"]),
        (
            "mxfp4",
            GROUPS | {"routed_scaling_factor": 2.5, "routed_scale_mode": RoutedScaleMode.OUTPUT_FP16_GUARD},
            "plain",
            ["router", "shared expert"],
        ),
    ],
)
def test_a_whole_block_with_padding_and_with_a_record_of_its_choices(
    config, form, settings, shared_kind, fuses, monkeypatch
):
    # On the CPU, vLLM would take a router that no GPU has.
    monkeypatch.setattr(router_factory, "current_platform", types.SimpleNamespace(is_cpu=lambda: False))
    config.parallel_config.enable_expert_parallel = RANKS > 1 and form == "fp8"
    gate, shared_gate = (
        GateLinear(WIDTH, EXPERTS, out_dtype=torch.float32),
        linear.ReplicatedLinear(WIDTH, 1, bias=False),
    )
    matrix, vector = (each.weight.normal_(0, 0.1).float() for each in (gate, shared_gate))
    gate.cpu_linear = shared_gate.cpu_linear = torch.nn.functional.linear
    bias = torch.rand(EXPERTS, dtype=torch.float32) / 4 if "scoring_func" in settings else None
    shared, weights = new_mlp(reduce_results=False, expert_gate=shared_gate if shared_kind == "gated" else None)
    shared.act_fn = GeluAndMul() if shared_kind == "gelu" else shared.act_fn
    parts = {"gate": gate, "shared_experts": shared_kind and shared, "e_score_correction_bias": bias}
    layer, experts = new_moe(form, custom_routing_function=None, **parts, **settings), reference.new_experts(form)
    load_experts(layer, form, experts)
    for part in (layer.routed_experts, shared.gate_up_proj, shared.down_proj):
        loaded(part)
    assert fused(torch.nn.ModuleList([shared, layer]))[1].ferrogemm_fuses == fuses

    def expected(x, live, y):
        shares, ids = routed_by(x.float() @ matrix.T if len(x) == 1 else gate(x)[0].float(), bias, settings)
        routed = reference.layer_output(experts, x, shares * (torch.arange(len(x)) < live)[:, None], ids)
        factor = {None: 0, "gated": (y.float() @ vector.T).sigmoid().cpu()}.get(shared_kind, 1)
        function = reference.gelu if shared_kind == "gelu" else None
        return routed + factor * reference.expert_output(weights, y.float().cpu(), function=function)

    for count, live in [(1, 1), (40, 30), (300, 300)]:
        x = torch.randn(count, WIDTH)
        with set_forward_context(None, config, num_tokens=count):
            get_forward_context().is_padding = torch.arange(count) >= live
            assert_close(layer(x, x), expected(x, live, x), "fp8")
            if shared_kind and count == 1:
                assert_close(layer(x, x, shared_experts_input=-x), expected(x, live, -x), "fp8")
    layer.router.set_capture_fn((recorded := []).append)
    theirs = settings | {"routed_scaling_factor": layer.router.__dict__.get("routed_scaling_factor", 1)}
    if DEVICE == "cpu":
        layer.router._compute_routing = lambda *_, **__: routed_by(gate(x)[0].float(), bias, theirs)
    assert_close(forward(config, layer, x, x), expected(x, 300, x), "fp8")
    assert [each.shape for each in recorded] == [(300, TOP_K)]


@one_rank
@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"swiglu_limit": 1.0}, {"limit": 1.0}),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 1.0, "swiglu_alpha": 3.0, "swiglu_beta": 0.5},
            {"limit": 1.0, "alpha": 3.0, "beta": 0.5},
        ),
        ({"activation": "gelu", "swiglu_limit": 1.0}, {"function": reference.gelu}),
        ({"activation": "swiglustep", "swiglu_limit": 1.0}, {"function": reference.step}),
        (
            {"activation": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0},
            {"function": reference.situ},
        ),
        ({"activation": "relu2_no_mul"}, {"function": reference.squared_relu}),
    ],
)
@pytest.mark.parametrize("form", CONFIGS)
def test_activations(config, form, settings, activation):
    (layer, experts), (x, logits) = loaded_moe(form, **settings), tokens(20)
    expected = reference.layer_output(experts, x, *reference.route(logits), **activation)
    assert_close(forward(config, layer, x, logits), expected, form)


@one_rank
def test_gpt_oss(config):
    layer = new_moe("mxfp4", quant_config=GptOssMxfp4Config(), has_bias=True, activation="swigluoai")
    experts, routed = reference.new_experts("mxfp4"), layer.routed_experts
    biases = [[torch.randn(size, device="cpu") for size in (INNER, INNER, WIDTH)] for _ in experts]
    in_turns = lambda gate, up: torch.stack([gate, up], 1).flatten(0, 1)  # noqa: E731
    for index, (expert, bias) in enumerate(zip(experts, biases, strict=True)):
        for part, suffix in enumerate(("weight", "weight_scale")):
            getattr(routed, f"w13_{suffix}")[index] = in_turns(expert["w1"][part], expert["w3"][part])
            getattr(routed, f"w2_{suffix}")[index] = expert["w2"][part]
        routed.w13_bias[index], routed.w2_bias[index] = in_turns(*bias[:2]), bias[2]
    x, logits = tokens(20)
    expected = reference.layer_output(experts, 3 * x, *reference.route(logits), biases, limit=7, alpha=1.702, beta=1)
    assert_close(forward(config, loaded(layer), 3 * x, logits), expected, "mxfp4")


@one_rank
def test_weights_on_the_input_and_experts_updated_in_place(config):
    layer, _ = loaded_moe("mxfp4", top_k=1, apply_router_weight_on_input=True)
    experts, (x, logits) = reference.new_experts("mxfp4"), tokens(20)
    load_experts(layer, "mxfp4", experts)
    shares, ids = reference.route(logits, 1)
    expected = reference.layer_output(experts, x * shares, torch.ones_like(shares), ids)
    assert_close(forward(config, layer, x, logits), expected, "mxfp4")


@one_rank
@pytest.mark.parametrize("form", CONFIGS)
def test_the_batch_invariant_mode(config, form, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    (layer, _), mlp, (x, logits) = loaded_moe(form), loaded(new_mlp()[0]), tokens(300)
    assert kernel_of(layer).sizes.is_invariant
    for count in (1, 17):
        assert torch.equal(forward(config, layer, x[:count], logits[:count]), forward(config, layer, x, logits)[:count])
        assert torch.equal(mlp(x[:count]), mlp(x)[:count])


def applied(experts, layer, hidden_states, rows, **arguments):
    """As vLLM's modular kernel calls the experts, after an all-to-all back end."""
    w1, w2 = layer.routed_experts.w13_weight, layer.routed_experts.w2_weight
    top_k = arguments["topk_ids"].shape[1]
    shapes = experts.workspace_shapes(rows, 2 * INNER, WIDTH, top_k, 2 * EXPERTS, EXPERTS, None, None)
    first, second, output = map(torch.empty, shapes)
    data, scales = (hidden_states, None) if w1.dtype == torch.bfloat16 else quantize(hidden_states)[:2]
    buffers = {"output": output, "workspace13": first, "workspace2": second, "apply_router_weight_on_input": False}
    experts.apply(hidden_states=data, a1q_scale=scales, w1=w1, w2=w2, **buffers, **arguments)
    return output


def as_if_dispatched(layer, backend):
    config = layer.routed_experts.moe_config
    parallel = {"use_ep": True, "dp_size": 2, "ep_size": 2, "all2all_backend": backend}
    parallel = dataclasses.replace(config.moe_parallel_config, **parallel)
    return dataclasses.replace(config, moe_parallel_config=parallel, num_experts=2 * EXPERTS)


@one_rank
@pytest.mark.parametrize("form", CONFIGS)
def test_dispatched_tokens_with_padding(form):
    (layer, experts), (x, logits) = loaded_moe(form), tokens(40)
    ours = FerrogemmExperts(as_if_dispatched(layer, "deepep_v2"), kernel_of(layer).quant_config)
    assert ours.expects_unquantized_inputs == (form == "bf16")
    shares, ids = reference.route(torch.cat([logits, logits.flip(0)], 1))
    x[30:], ids[30:] = torch.nan, -1
    expert_map = (torch.arange(2 * EXPERTS, dtype=torch.int32) - EXPERTS).clamp(min=-1)
    found = applied(ours, layer, x, 40, topk_weights=shares, topk_ids=ids.long(), expert_map=expert_map)
    assert_close(found[:30], reference.layer_output(experts, x[:30], shares[:30], ids[:30] - EXPERTS), form)


@one_rank
@pytest.mark.parametrize("form", CONFIGS)
def test_tokens_in_a_batch_for_each_expert(form, monkeypatch):
    layer, experts = loaded_moe(form)
    config = as_if_dispatched(layer, "deepep_low_latency")
    arguments = (FP8, types.SimpleNamespace(moe_config=config)) if form == "fp8" else (config,)
    assert type(layer.routed_experts.quant_method)(*arguments).experts_cls is FerrogemmBatchedExperts
    ours = FerrogemmBatchedExperts(config, kernel_of(layer).quant_config, 16, 2)
    if DEVICE == "cpu":  # vLLM has these two for GPUs alone
        activate = lambda sums: reference.swiglu(*sums.chunk(2, -1))  # noqa: E731
        monkeypatch.setattr(ours, "activation", lambda _, output, sums, **__: output.copy_(activate(sums)))
        quantizer = "persistent_masked_m_silu_mul_quant"
        monkeypatch.setattr(batched_deep_gemm_moe, quantizer, lambda sums, *_, **__: quantize(activate(sums))[:2])
    x, counts = torch.randn(EXPERTS, 32, WIDTH), torch.tensor([3, 0, 32, 1, 17, 0, 8, 5], dtype=torch.int32)
    meta = modular_kernel.ExpertTokensMetadata(counts, None)
    found = applied(ours, layer, x, 32, topk_ids=torch.zeros(4, TOP_K), expert_tokens_meta=meta)
    for expert, rows, given, count in zip(experts, found, x, counts.tolist(), strict=True):
        assert_close(rows[:count], reference.expert_output(expert, given[:count].float().cpu()), form)


@one_rank
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"is_lora_enabled": True}, "LoRA"),
        ({"activation": modular_kernel.MoEActivation.GELU_NO_MUL}, "GELU"),
        ({"swiglu_alpha": 1.5}, "SiLU with an alpha"),
    ],
)
def test_what_is_declined(change, words):
    config = dataclasses.replace(new_moe("bf16").routed_experts.moe_config, **change)
    is_supported, reason = FerrogemmExperts.is_supported_config(
        FerrogemmExperts, config, None, None, config.activation_format
    )
    assert not is_supported
    assert words in reason


@one_rank
@pytest.mark.parametrize("form", CONFIGS)
def test_a_back_end_that_is_asked_for_wins(config, form):
    config.kernel_config.moe_backend = "ferrogemm"
    assert new_moe(form).routed_experts.quant_method.experts_cls is FerrogemmExperts
    with pytest.raises(ValueError, match="GELU"):
        new_moe(form, activation="gelu_no_mul")
    config.kernel_config.moe_backend, config.kernel_config.linear_backend = "triton", "triton"
    # Without a GPU, Triton's kernels refuse.
    with contextlib.suppress(ValueError):
        assert new_moe(form).routed_experts.quant_method.experts_cls is not FerrogemmExperts
    if DEVICE != "cpu":
        assert "Triton" in type(new_mlp()[0].down_proj.quant_method.fp8_linear).__name__


@one_rank
def test_mxfp4_is_left_where_its_activations_have_a_format_of_their_own():
    config = new_moe("mxfp4").routed_experts.moe_config
    assert _backends.select_mxfp4(lambda *_, **__: "theirs", config, activation_key=kMxfp4Dynamic) == "theirs"


@one_rank
def test_the_strict_mode_keeps_a_checkpoints_activations(config, monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    (layer, experts), (x, logits) = loaded_moe("mxfp4"), tokens(9)
    assert_close(
        forward(config, layer, x, logits), reference.layer_output(experts, x, *reference.route(logits)), "bf16"
    )
    kind, moe, keys = FerrogemmExperts, layer.routed_experts.moe_config, (kFp8StaticChannelSym, kFp8DynamicTokenSym)
    assert "forbids" in kind.is_supported_config(kind, moe, *keys, moe.activation_format)[1]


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


@one_rank
def test_the_line_in_the_log(monkeypatch):
    monkeypatch.setattr(_report.logger, "info_once", (lines := []).append)
    layers = [fused(loaded(new_mlp()[0])), loaded_moe("fp8")[0], loaded_moe("mxfp4")[0], linear.ReplicatedLinear(8, 8)]
    model_inspection.collect_layer_backends(torch.nn.ModuleList(layers))
    assert lines == [
        "ferrogemm runs 1 x whole MLP, 2 x block-FP8 linear, 1 x block-FP8 experts, 1 x MXFP4 experts; "
        "it leaves 1 x linear (not quantised)"
    ]


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
@pytest.mark.parametrize("form", CONFIGS)
def test_a_cuda_graph_with_offloaded_weights(config, form):
    from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor  # noqa: PLC0415

    (layer, experts), (mlp, weights), (x, logits) = loaded_moe(form), new_mlp(), tokens(5)
    pinned = [(each, each.data.cpu().pin_memory()) for each in (*layer.parameters(), *loaded(mlp).parameters())]
    for parameter, on_host in pinned:
        parameter.data = get_accelerator_view_from_cpu_tensor(on_host)
    forward(config, layer, x, logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        routed, dense = forward(config, layer, x, logits), mlp(x)
    x.normal_(), logits.normal_(), graph.replay()
    assert_close(routed, reference.layer_output(experts, x, *reference.route(logits)), form)
    assert_close(dense, reference.expert_output(weights, x.float().cpu()), "fp8")
