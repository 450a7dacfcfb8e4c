"""A pytest plug-in that starts vLLM in each rank, and layers for its tests."""

import json
import os
import types

import pytest
import reference
import torch
from reference import EXPERTS, FP8_CONFIG, INNER, TOP_K, WIDTH
from vllm.config import ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

load_general_plugins()
HAS_STARTED_CUDA = torch.cuda.is_initialized()

RANK, RANKS, DEVICE = int(os.environ["RANK"]), int(os.environ["RANKS"]), current_platform.device_type
FP8 = Fp8Config.from_config(FP8_CONFIG)
CONFIGS = {"fp8": FP8, "bf16": None, "mxfp4": Mxfp4Config()}
one_rank = pytest.mark.skipif(RANKS > 1, reason="one rank shows it")


@pytest.fixture(scope="session")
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


def routed_by(logits, bias, settings):
    scores = logits.sigmoid() if settings.get("scoring_func") == "sigmoid" else logits.softmax(1)
    merits = scores if bias is None else scores + bias
    if settings.get("use_grouped_topk"):
        worst = merits.view(-1, 4, 2).sum(2).topk(2, largest=False).indices
        merits = merits.view(-1, 4, 2).scatter(1, worst[..., None].expand(-1, -1, 2), -9).flatten(1)
    shares = scores.gather(1, ids := merits.topk(TOP_K).indices)
    total = shares.sum(1, True) if settings.get("renormalize", True) else 1
    return shares / total * settings.get("routed_scaling_factor", 1), ids
