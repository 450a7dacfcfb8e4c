"""transformers' FP8 models on ferrogemm. The reference is the same model in FP32, with the weights dequantised."""

import collections
import copy
import inspect
import os
import re
import sys

import pytest
from support.hugging_face import error, integration, torch, transformers
from support.processes import ROOT, run

from ferrogemm import InvalidArgumentError, UnsupportedError

architectures = pytest.importorskip("support.architectures")
fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")

SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 256, "num_experts_per_tok": 4}
MLA = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
MODELS = {
    "deepseek_v3": MLA | {"n_routed_experts": 8, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 1},
    "qwen3_moe": {"num_experts": 8, "head_dim": 128, "attention_bias": True},
}


@pytest.fixture
def place(enabled_place):
    return enabled_place


def new_model(name, **changes):
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def dequantised(weight, scales):
    spread = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return weight.float() * spread[..., : weight.shape[-2], : weight.shape[-1]]


def reference_for(model, plain):
    state = model.state_dict()
    for name in [name for name in state if name.endswith("_scale_inv")]:
        of_weight = name.removesuffix("_scale_inv")
        state[of_weight] = dequantised(state[of_weight], state.pop(name))
    plain.float().load_state_dict(state)
    return plain.to(model.device)


def check(model, plain, fuses_experts=True):
    reference, tokens, seen = reference_for(model, plain), torch.randint(256, (2, 70), device=model.device), {}
    layers = {name: each for name, each in model.named_modules() if isinstance(each, (fp8.FP8Linear, fp8.FP8Experts))}
    hooks = [
        layer.register_forward_hook(lambda _, given, output, name=name: seen.update({name: (given, output)}))
        for name, layer in layers.items()
    ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = model(tokens).logits
    for hook in hooks:
        hook.remove()
    calls = collections.Counter(event.name for event in profile.events())
    experts = sum(name.endswith(".experts") for name in layers)
    assert experts > 0
    if fuses_experts:
        assert (calls["ferrogemm::linear"], calls["ferrogemm::moe"]) == (len(layers) - experts, experts)
    for name in layers:
        given, output = seen[name]
        expected = reference.get_submodule(name)(
            *(each.float() if each.is_floating_point() else each for each in given)
        )
        assert error(output, expected) < 0.06, name
    found = error(logits, reference(tokens).logits)
    print(f"error of the logits: {found:.3f}")
    assert found < 0.08


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_transformers_quantised_and_its_checkpoint(place, name, tmp_path):
    pytest.importorskip("accelerate")
    plain, load = new_model(name), transformers.AutoModelForCausalLM.from_pretrained
    plain.save_pretrained(tmp_path / "plain")
    model = load(tmp_path / "plain", quantization_config=transformers.FineGrainedFP8Config(), device_map=place)
    check(model, plain)
    model.save_pretrained(tmp_path / "fp8")
    prompt, loaded = torch.tensor([[1, 2, 3]], device=place), load(tmp_path / "fp8", device_map=place)
    first, second = (
        each.generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False) for each in (model, loaded)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("width", [256, 96, 192])
def test_a_model_that_we_quantised(place, name, width):
    plain = new_model(name, moe_intermediate_size=width, hidden_size=192)
    for parameter_name, parameter in plain.named_parameters():
        if "gate_up" in parameter_name:
            parameter[:, width:] *= 4  # so that the halves' scales cannot be mixed up unnoticed
    check(integration.quantize(copy.deepcopy(plain).to(place)), plain)


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_a_whole_model_compiles(place, activation):
    model = integration.quantize(new_model("qwen3_moe", mlp_only_layers=[0], hidden_act=activation).to(place))
    tokens = torch.randint(256, (1, 9), device=place)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "relu"])
def test_an_mlp_is_one_operation_until_its_layers_are_watched(place, activation):
    plain = new_model("deepseek_v3", hidden_act=activation)
    model = copy.deepcopy(integration.quantize(copy.deepcopy(plain).to(place)))
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 9, 256, device=place, dtype=torch.bfloat16)
    expected = reference_for(model, plain).model.layers[0].mlp(x.float())
    for is_fused in (activation != "relu", False):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert error(mlp(x), expected) < 0.06
        calls = [event.name for event in profile.events() if event.name.startswith("ferrogemm::")]
        assert calls == (["ferrogemm::mlp"] if is_fused else ["ferrogemm::linear"] * 3)
        (mlp.up_proj if activation == "silu" else mlp.act_fn).register_forward_hook(lambda *_: None)


def test_an_mlp_that_changes_the_width_keeps_its_layers(place):
    model, x = new_model("deepseek_v3"), torch.randn(9, 256, dtype=torch.bfloat16)
    mlp = model.model.layers[0].mlp
    mlp.down_proj = torch.nn.Linear(384, 128, bias=False, dtype=torch.bfloat16)
    expected = mlp(x).float()
    integration.quantize(model.to(place))
    assert error(mlp(x.to(place)).cpu(), expected) < 0.1


def test_other_activations_run_unfused_and_say_so(place, monkeypatch):
    warnings, plain = [], new_model("qwen3_moe", hidden_act="relu")
    monkeypatch.setattr(integration._dispatch.logger, "warning_once", warnings.append)
    check(integration.quantize(copy.deepcopy(plain).to(place)), plain, fuses_experts=False)
    assert "two grouped products" in warnings[0]


@pytest.mark.parametrize(
    "settings", [{"swiglu_limit": 0.2}, {"swiglu_limit": 0.2, "swiglu_alpha": 1.702}, {"expert_dtype": "fp4"}]
)
def test_clamped_and_fp4_experts_agree_with_the_loop_of_transformers(place, settings):
    config = transformers.AutoConfig.for_model("qwen3_moe", **SIZES | MODELS["qwen3_moe"] | settings)
    config._experts_implementation = "eager"
    kind = fp8.use_experts_implementation(fp8.FP8Experts, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    layer, x = kind(config, block_size=(128, 128), scale_fmt="ue8m0").to(place), torch.randn(9, 256, device=place)
    for name, parameter in layer.named_parameters():
        bits = (
            torch.randint(118, 121, parameter.shape) if "scale" in name else torch.randint(256, parameter.shape) & 0xC7
        )
        parameter.view(torch.uint8).copy_(bits)
    routing = torch.rand(9, 8, device=place).topk(4)
    fused = layer(x, routing.indices, routing.values)
    assert error(fused, inspect.unwrap(kind.forward)(layer, x, routing.indices, routing.values)) < 0.01


@pytest.mark.parametrize("rows", [128, 96, 200])
def test_a_grouped_linear_layer(place, rows):
    layer = fp8.FP8GroupedLinear(256, 3 * rows, 3, (128, 128), has_bias=True).to(place)
    layer.weight.copy_(torch.randn(3 * rows, 256)), layer.weight_scale_inv.uniform_(), layer.bias.normal_(std=9)
    weight, x = (
        dequantised(layer.weight, layer.weight_scale_inv).view(3, rows, 256),
        torch.randn(2, 5, 3, 256, device=place),
    )
    expected = torch.einsum("btgk,gnk->btgn", x, weight) + layer.bias.view(3, rows)
    assert error(layer(x).flatten(2), expected.flatten(2)) < 0.04


@pytest.mark.parametrize(("block", "limit"), [(None, 0.04), ((128, 128), 0.04), ((64, 64), 0.01)])
def test_linear_layers_by_tensor_with_static_scales_and_in_other_blocks(place, block, limit):
    layer, x = fp8.FP8Linear(256, 128, block, "static"), torch.randn(9, 256, dtype=torch.bfloat16)
    layer.weight.copy_(torch.randn(128, 256)), layer.weight_scale_inv.uniform_(1, 2)
    spread = torch.kron(torch.atleast_2d(layer.weight_scale_inv), torch.ones(block or (128, 256)))
    expected = x.float() @ (layer.weight.float() * spread).T
    assert error(layer.to(place)(x.to(place)).cpu(), expected) < limit


def test_other_layers_stay_with_transformers_as_all_do_once_disabled(place, monkeypatch):
    monkeypatch.setattr(fp8, "finegrained_fp8_linear", lambda *_: "theirs")
    monkeypatch.setenv("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1")
    x = torch.zeros(1, 128)
    assert fp8.FP8Linear(128, 128, (16, 16))(x) == "theirs"
    integration.disable()
    assert fp8.FP8Linear(128, 128, (128, 128))(x) == "theirs"


def test_a_refused_model_is_left_as_it_was():
    model = new_model("qwen3_moe")
    model.model.layers[1].mlp.experts.down_proj_bias = torch.nn.Parameter(torch.zeros(8, 256).bfloat16())
    with pytest.raises(UnsupportedError, match=r"layers\.1\.mlp\.experts, .* name it in skip"):
        integration.quantize(model)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    integration.quantize(model, skip=["experts"])
    assert type(model.lm_head) is torch.nn.Linear
    with pytest.raises(InvalidArgumentError, match="FP8 already"):
        integration.quantize(model)


def test_a_model_that_transformers_fails_on_half_way_is_restored(monkeypatch):
    def fail_half_way(model, *_, **__):
        model.set_submodule("model.layers.0.self_attn.q_proj", torch.nn.Identity())
        raise AttributeError("num_experts")

    model = new_model("qwen3_moe")
    before = dict(model.named_modules())
    monkeypatch.setattr(integration._adopt, "replace_with_fp8_linear", fail_half_way)
    with pytest.raises(UnsupportedError, match="transformers has no FP8 layers"):
        integration.quantize(model)
    assert dict(model.named_modules()) == before
    with pytest.raises(InvalidArgumentError, match="offloaded or not loaded"):
        integration.quantize(model.to("meta"))


def test_a_quantised_model_is_saved_only_if_it_would_load_again(place, tmp_path):
    pytest.importorskip("accelerate")
    model, tokens = integration.quantize(new_model("qwen3_moe").to(place)), torch.tensor([[1, 2, 3]], device=place)
    model.save_pretrained(tmp_path / "whole")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", device_map=place)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    for sizes in ({"hidden_size": 192}, {"moe_intermediate_size": 128}):
        with pytest.raises(ValueError, match="not serializable"):
            integration.quantize(new_model("qwen3_moe", **sizes)).save_pretrained(tmp_path / "cut")
    with pytest.raises(ValueError, match="cast"):
        model.to(torch.bfloat16)(tokens)


def test_a_loaded_checkpoint_can_be_saved_again_but_not_cast(place, tmp_path):
    plain = architectures.shrunk("qwen3_moe")
    architectures.save_as_fp8(plain, tmp_path)
    model = type(plain).from_pretrained(tmp_path, device_map=place)
    model.save_pretrained(tmp_path / "joined", save_original_format=False)
    again = type(plain).from_pretrained(tmp_path / "joined", device_map=place)
    assert torch.equal(architectures.outputs(again), architectures.outputs(model))
    with pytest.raises(InvalidArgumentError, match="cast"):
        architectures.outputs(model.to(torch.bfloat16))


def test_sizes_that_transformers_cannot_quantise_as_it_loads(place, tmp_path):
    plain = architectures.shrunk("qwen3_moe")
    plain.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=r"cannot quantise layers\.0.*ferrogemm\.transformers\.quantize"):
        type(plain).from_pretrained(tmp_path, quantization_config=transformers.FineGrainedFP8Config(), device_map=place)


@pytest.mark.parametrize("folder", ["step3p7", "longcat_flash"])
def test_a_model_that_was_loaded_before_enable(place, folder, tmp_path):
    plain = architectures.shrunk(folder)
    architectures.save_as_fp8(plain, tmp_path)
    integration.disable()
    model = type(plain).from_pretrained(tmp_path, device_map=place)
    integration.enable()
    if folder == "longcat_flash":
        with pytest.raises(UnsupportedError, match="a LongcatFlashExperts, in FP8"):
            architectures.outputs(model)
        return
    name, routing = "layers.3.mlp.experts", torch.rand(9, 4, device=place).topk(2)
    given = 30 * torch.randn(9, architectures.HIDDEN, device=place), routing.indices, routing.values
    assert error(copy.deepcopy(model).get_submodule(name)(*given), plain.to(place).get_submodule(name)(*given)) < 0.2


def test_a_weight_that_the_model_reads_directly_stays_plain(place, tmp_path):
    plain = architectures.shrunk("jamba")
    architectures.save_as_fp8(plain, tmp_path)
    name = "layers.0.mamba.dt_proj"
    for model in (integration.quantize(copy.deepcopy(plain)), type(plain).from_pretrained(tmp_path, device_map=place)):
        torch.testing.assert_close(model.get_submodule(name).weight.cpu(), plain.get_submodule(name).weight)
    router = integration.quantize(architectures.shrunk("longcat_flash"), skip=["experts"]).layers[0].mlp.router
    assert type(router.classifier) is torch.nn.Linear


def test_it_says_when_it_leaves_a_whole_model(place, tmp_path, monkeypatch):
    said, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(integration._dispatch.logger, "warning", said.append)
    new_model("qwen3_moe").save_pretrained(tmp_path / "plain")
    integration.quantize(load(tmp_path / "plain")).save_pretrained(tmp_path / "fp8")
    load(tmp_path / "fp8", device_map=place)
    load(tmp_path / "fp8", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    other = architectures.shrunk("gpt_oss")
    other.is_quantized, other.quantization_method = True, "mxfp4"
    integration.disable(), integration.enable()
    assert "all of Qwen3MoeForCausalLM to other kernels: it has no block-FP8 layers" in said[0]
    assert said[1].endswith("transformers has dequantised it")
    assert (
        "ferrogemm leaves all of GptOssModel to other kernels: it is quantised by mxfp4, and not as block FP8" in said
    )


def test_the_perplexity_of_a_pretrained_model(place):
    model = os.environ.get("FERROGEMM_TEST_LANGUAGE_MODEL") or pytest.skip(
        "FERROGEMM_TEST_LANGUAGE_MODEL names no model"
    )
    output = run(sys.executable, ROOT / "examples/python/perplexity.py", model, "--device", place, "--tokens", 256)
    before, after = (float(re.search(rf"{name}: +(\S+)", output)[1]) for name in ("FP32", "FP8"))
    assert before != after
    assert after == pytest.approx(before, rel=0.05)
