"""Every mixture-of-experts architecture of the installed transformers, shrunk to sizes that 128 does not divide."""

import copy
import importlib
import inspect
import json
import math
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, WIDTH, EXPERTS, LAYERS, WORDS, LIMIT = 160, 224, 4, 4, 96, 0.75
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# By a setting's name. The first that fits is taken.
SIZES = {
    r"vocab_size.*": WORDS,
    r"hidden_size|d_model|hidden_dim": HIDDEN,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim|d_ff|expert_dim).*": WIDTH,
    r"num_(hidden_|decoder_|sparse_\w+_)?layers|n_layers|(en|de)coder_layers": LAYERS,
    r"(num_(local_|routed_)?|n_routed_|moe_num_)experts": EXPERTS,
    r"num_experts_per_tok|moe_(top_?)?k|top_k_experts": 2,
    r"(swa_)?(num_(attention_|key_value_|global_key_value_)?|n_|\w+coder_attention_|kv_n_)heads": 2,
    r"(linear|mamba|index|indexer)_(num|n)_(key_|value_)?heads": 2,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 16,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"zero_expert_num": 2,
    r".*_lora_rank": 48,
    r"swiglu_limit": LIMIT,
}


# What the defaults leave unset, or what must agree with the sizes above.
SETTINGS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": WIDTH},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * LAYERS},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [WIDTH, 96],
        "rope_parameters": ROPE | {"mrope_section": [14, 14, 12]},
    },
    "gemma4": {"enable_moe_block": True, "moe_intermediate_size": 704},
    "glm4v_moe": {"rope_parameters": ROPE | {"mrope_section": [4, 8, 8], "partial_rotary_factor": 0.5}},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"n_groups": 1, "mamba_head_dim": 16, "moe_latent_size": 96},
    "qwen4_exp": {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 16, "indexer_compress_ratio": 4},
    "step3p7": {"sliding_window": 8, "swiglu_limits": [0, LIMIT, 2 * LIMIT, LIMIT]},
    "vitpose_backbone": {"part_features": 32, "image_size": (32, 32)},
    "zaya": {"num_experts_per_tok": 1},
}
CLASSES = {"switch_transformers": "SwitchTransformersEncoderModel", "vitpose_backbone": "VitPoseBackbone"}


def folders():
    sources = Path(transformers.__file__).with_name("models").glob("*/modeling_*.py")
    return sorted({path.parent.name for path in sources if re.search(r"self\.experts\b[^=\n]* = ", path.read_text())})


def model_class(folder):
    """The text model, without a head."""
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    names = [
        name for name, each in vars(module).items() if inspect.isclass(each) and each.__module__ == module.__name__
    ]
    plain = [name for name in names if name.endswith("Model") and "PreTrained" not in name]
    return getattr(module, CLASSES.get(folder) or next((name for name in plain if "Text" in name), None) or plain[0])


def shrunk(folder):
    """In FP32, with weights of a size that keeps every layer's share of the output, and passes the clamps."""
    kind = model_class(folder)
    parameters = inspect.signature(kind.config_class.__init__).parameters
    sizes = {
        name: size for name in parameters for pattern, size in reversed(SIZES.items()) if re.fullmatch(pattern, name)
    }
    tokens = {name: 0 for name in parameters if name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | tokens | SETTINGS.get(folder, {}))).eval().requires_grad_(False)
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    for name, weight in model.named_parameters():
        is_expert = ".experts." in name and weight.dim() > 1
        if is_expert or name in linear:
            size = (0.5 if is_expert and "down" not in name else 0.05) * weight.shape[-1] ** -0.5
            # FP8 holds these exactly, so that only the activations are rounded.
            weight.copy_(torch.randint(-7, 8, weight.shape) * 2.0 ** round(math.log2(size)))
        if name.endswith("experts.gate_up_proj"):
            weight[:, weight.shape[1] // 2 :] /= 4  # so that the halves' scales cannot be mixed up unnoticed
        if folder == "gemma4" and name.endswith("q_norm.weight"):
            weight.div_(16)  # its attention is unscaled, and would amplify rounding tenfold
    return model


def outputs(model):
    random = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        picture = torch.randn(2, 3, 32, 32, generator=random).to(model.device)
        return model(picture, dataset_index=torch.arange(2, device=model.device)).feature_maps[-1]
    words = torch.randint(1, WORDS, (2, 12), generator=random).to(model.device)
    more = {"decoder_input_ids": words} if model.config.is_encoder_decoder else {}
    return model(input_ids=words, use_cache=False, **more).last_hidden_state


def save_as_fp8(model, folder):
    """As a model's makers do: each matrix of the original files gets 128x128 scales of its own."""
    marked, left = copy.deepcopy(model), []
    for name, module in marked.named_modules():
        if type(module) is torch.nn.Linear and any(kept in name for kept in model._keep_in_fp32_modules or ()):
            left.append(name)
        elif type(module) is torch.nn.Linear or "GroupedLinear" in type(module).__name__ or name.endswith(".experts"):
            for weight in module.parameters(recurse=False):
                weight.fill_(torch.nan if weight.dim() > 1 else 0)
    marked.save_pretrained(folder / "marked"), model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, mark in load_file(folder / "marked/model.safetensors").items():
        if mark.isnan().any():
            tensors[key], tensors[key + "_scale_inv"] = _in_blocks(tensors[key])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": left,
    }
    (folder / "config.json").write_text(json.dumps(config))


def _in_blocks(weight):
    rows, k = weight.shape[-2:]
    blocks = (
        torch.nn.functional.pad(weight, (0, -k % 128, 0, -rows % 128)).unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    )
    scales = blocks.abs().amax((-3, -1)).clamp(min=1e-12) / 448
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :k]
    return (weight / spread).to(torch.float8_e4m3fn).contiguous(), scales
