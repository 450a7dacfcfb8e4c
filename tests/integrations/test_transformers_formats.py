"""Checkpoints of compressed-tensors and gpt-oss in transformers. The reference is its own dequantised model."""

import json

import pytest
from support.hugging_face import error, integration, torch, transformers

safetensors = pytest.importorskip("safetensors.torch")
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.08}
load = transformers.AutoModelForCausalLM.from_pretrained


def new_model(name, **settings):
    config = transformers.AutoConfig.for_model(name, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def save(model, tensors, quantization, folder):
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": quantization}))
    safetensors.save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def check(model, reference, operator, count, limit):
    tokens = torch.randint(64, (2, 20))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = model(tokens.to(model.device)).logits
    assert [event.name for event in profile.events()].count(f"ferrogemm::{operator}") == count
    assert error(logits.cpu(), reference(tokens).logits.float()) < limit
    return tokens.to(model.device), logits


def save_compressed(folder, preset, layout, **changes):
    """By the package's own quantiser. It returns the model with the values that the package reads back."""
    quantization, compressors = map(
        pytest.importorskip, ("compressed_tensors.quantization", "compressed_tensors.compressors")
    )
    helpers = pytest.importorskip("compressed_tensors.quantization.utils")
    model, scheme = new_model("qwen2"), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    compressor, tensors = compressors.BaseCompressor.get_value_from_registry(layout), model.state_dict()
    for name, layer in [each for each in model.named_modules() if each[0].endswith("_proj")]:
        weight = tensors.pop(f"{name}.weight").clone()
        groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        state = {"weight": weight}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
        scale, zero = helpers.calculate_qparams(
            groups.amin(2), groups.amax(2), arguments, state.get("weight_global_scale")
        )
        stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        tensors |= {f"{name}.{part}": each for part, each in stored.items()}
        layer.weight.data = compressor.decompress(stored, scheme)["weight"].bfloat16()
        if layer.bias is not None:
            layer.bias.normal_()
    settings = {"format": layout, "ignore": ["lm_head"], "quantization_status": "compressed"}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, **settings)
    save(model, tensors, config.model_dump(mode="json"), folder)
    return model


@pytest.mark.parametrize(
    ("preset", "layout", "limit"),
    [
        ("FP8_DYNAMIC", "float-quantized", 0.08),
        ("W4A16", "pack-quantized", 0.02),
        ("W4A16_ASYM", "pack-quantized", 0.02),
        ("NVFP4A16", "nvfp4-pack-quantized", 0.02),
        ("MXFP4A16", "mxfp4-pack-quantized", 0.02),
    ],
)
def test_compressed_tensors_stay_compressed(enabled_place, tmp_path, preset, layout, limit):
    reference = save_compressed(tmp_path, preset, layout)
    model = load(tmp_path).to(enabled_place)
    tokens, logits = check(model, reference, "linear", 7, limit)
    assert sum(each.nbytes for each in model.model.layers.parameters()) < 0.6 * sum(
        each.nbytes for each in reference.model.layers.parameters()
    )
    if preset == "W4A16_ASYM":
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert error(compiled(tokens, use_cache=False).logits, logits.float()) < 0.01


def test_groups_that_are_not_read_are_left_with_a_warning(enabled_place, tmp_path, monkeypatch):
    monkeypatch.setattr(integration._dispatch.logger, "warning", (said := []).append)
    reference = save_compressed(tmp_path, "W4A16", "pack-quantized", group_size=16)
    check(load(tmp_path).to(enabled_place), reference, "linear", 0, 0.02)
    assert said[-1].endswith("has scales for each 1x16 weights")


def test_gpt_oss_keeps_its_mxfp4(enabled_place, tmp_path):
    plain = new_model("gpt_oss", num_local_experts=4, num_experts_per_tok=4)
    tensors = plain.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(122, 125, (experts, n, k // 32), dtype=torch.uint8)
        tensors[f"{name}_bias"].normal_()
    save(plain, tensors, {"quant_method": "mxfp4"}, tmp_path)
    reference = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    tokens, logits = check(model := load(tmp_path).to(enabled_place), reference, "moe", 1, 0.02)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(load(tmp_path / "again").to(enabled_place)(tokens).logits, logits)
