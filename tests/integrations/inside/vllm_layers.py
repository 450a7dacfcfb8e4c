"""vLLM's own layers on our back ends. test_engine_layers.py runs this file, in a process for each rank."""

import contextlib
import dataclasses
import types

import pytest
import reference
import torch
from reference import EXPERTS, FP8_CONFIG, INNER, TOP_K, WIDTH, assert_close
from vllm import envs, model_inspection
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import GeluAndMul
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe
from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTokenSym,
    kFp8StaticChannelSym,
    kMxfp4Dynamic,
)
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.v1.worker.workspace import current_workspace_manager
from vllm_setup import (
    CONFIGS,
    DEVICE,
    FP8,
    HAS_STARTED_CUDA,
    RANKS,
    forward,
    fused,
    kernel_of,
    load_experts,
    load_linear,
    loaded,
    loaded_moe,
    new_mlp,
    new_moe,
    one_rank,
    routed_by,
    tokens,
)

import ferrogemm
from ferrogemm.engines.vllm import _backends, _report
from ferrogemm.engines.vllm._experts import FerrogemmBatchedExperts, FerrogemmExperts
from ferrogemm.engines.vllm._linear import FerrogemmFp8Linear
from ferrogemm.torch import quantize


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
