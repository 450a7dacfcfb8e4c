"""vLLM's own Mega MoE layer and its loader, as on Hopper, with our `deep_gemm`."""

import runpy
import types
from pathlib import Path

import pytest
import reference
import torch
import vllm
from reference import EXPERTS, INNER, TOP_K, WIDTH, assert_close
from vllm_setup import DEVICE, RANK, RANKS, tokens

from ferrogemm import deep_gemm

mega = pytest.importorskip("vllm.model_executor.layers.fused_moe.deep_gemm_mega_moe")


def stage_on_the_cpu(hidden_states, shares, ids, x, x_sf, *choices, **_):
    x[:], x_sf[:] = deep_gemm.per_token_cast_to_fp8(hidden_states, False)
    choices[0][:], choices[1][:] = ids, shares


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch):
    if DEVICE == "cpu":
        hopper = types.SimpleNamespace(device_type="cpu", is_device_capability=lambda capability, **_: capability == 90)
        hopper.is_device_capability_family = hopper.is_device_capability
        (
            monkeypatch.setattr(mega, "current_platform", hopper),
            monkeypatch.setattr(mega, "prepare_megamoe_inputs", stage_on_the_cpu),
        )
        for name in ("current_device_index", "synchronize"):
            monkeypatch.setattr(torch.accelerator, name, lambda: 0)


def mxfp8(n, k):
    stored, scales = (
        (torch.randn(n, k, device="cpu") * 64).to(torch.float8_e4m3fn),
        torch.randint(117, 120, (n, k // 32), device="cpu"),
    )
    return reference.Matrix(
        stored, scales.byte(), stored.float() * (scales.float() - 127).exp2().repeat_interleave(32, 1)
    )


def checkpoint_of(prefix, expert, scales="weight_scale", shards=()):
    for shard, matrix in expert.items():
        name = f"{prefix}.{dict(shards).get(shard, shard)}"
        yield from [(f"{name}.weight", matrix.stored), (f"{name}.{scales}", matrix.scales)]


def settings():
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": WIDTH, "intermediate_size": INNER}
    share = {"num_local_experts": EXPERTS // RANKS, "experts_start_idx": RANK * EXPERTS // RANKS}
    return sizes | share | {"activation": mega.MegaMoEActivation(clamp=2.0), "max_num_tokens": 200}


def check_layer(layer, experts, shared):
    def check(found, x, logits):
        expected = reference.layer_output(experts, x, *reference.route(logits), limit=2)
        assert_close(
            found, expected + (reference.expert_output(shared, x.float().cpu(), limit=2) if shared else 0), "fp8"
        )

    for x, logits in map(tokens, (200, 0, 1, 37)):
        check(layer(x, *reference.route(logits)), x, logits)
    if DEVICE != "cpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x, *reference.route(logits))
        x.normal_(), logits.normal_(), graph.replay()
        check(y, x, logits)


@pytest.mark.parametrize("has_shared", [False, True])
def test_mxfp4_experts_and_an_mxfp8_shared_one(config, has_shared):
    experts = reference.new_experts("mxfp4")
    shared = {"w1": mxfp8(2 * INNER, WIDTH), "w2": mxfp8(WIDTH, 2 * INNER), "w3": mxfp8(2 * INNER, WIDTH)}
    gate_up, down = (
        types.SimpleNamespace(weight=each.stored, weight_scale=each.scales)
        for each in (mxfp8(4 * INNER, WIDTH), shared["w2"])
    )
    mlp = types.SimpleNamespace(gate_up_proj=gate_up, down_proj=down) if has_shared else None
    layer = mega.DeepGemmMegaMoEExperts(config, weight_format=mega.MEGA_MOE_MXFP4, shared_experts=mlp, **settings())
    assert (layer.weight_format, layer.num_shared_experts) == (mega.MEGA_MOE_MXFP4_SM90, 2 * has_shared)
    for prefix, expert in [*enumerate(experts), *[("shared_experts", shared)] * has_shared]:
        assert len(list(layer.load_weights(checkpoint_of(prefix, expert)))) == 6
    layer.process_weights_after_loading()
    check_layer(layer, experts, has_shared and shared)


def test_glms_block_fp8_experts_and_its_shared_one(config, monkeypatch):
    # Its package would import the whole model, with kernels for the GPU.
    source = Path(vllm.__file__).parent / "models/glm5next/nvidia/mega_moe.py"
    kind = runpy.run_path(source if source.exists() else pytest.skip("no GLM"))["Glm5NextMegaMoEExperts"]
    monkeypatch.setitem(kind.__init__.__globals__, "current_platform", mega.current_platform)
    layer = kind(config, weight_block_size=(128, 128), num_shared_experts=1, **settings())
    experts, shared = reference.new_experts("fp8"), reference.new_experts("fp8")[0]
    shards = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    for prefix, expert, names in [
        *((index, each, ()) for index, each in enumerate(experts)),
        ("shared_experts", shared, shards),
    ]:
        assert len(list(layer.load_weights(checkpoint_of(prefix, expert, "weight_scale_inv", names)))) == 6
    layer.finalize_block_fp8_weights()
    check_layer(layer, experts, shared)
