"""The format of each part of a model, by its config.json."""

import fnmatch
import re
from typing import Any

from .formats import NAMES
from .shapes import BenchError

#: By the part, a module of it, to match against those that a checkpoint leaves unquantised.
MODULES = {
    "attention": "self_attn.o_proj",
    "delta net": "linear_attn.out_proj",
    "mlp": "mlp.down_proj",
    "shared": "mlp.shared_experts.down_proj",
    "experts": "mlp.experts.1.down_proj",
}
_FP8_BLOCKS = {(): "fp8_channel", (128, 128): "fp8", (32, 32): "fp8_32x32", (1, 32): "mxfp8"}


def format_of(config: dict[str, Any], part: str) -> str:
    if not (settings := config.get("quantization_config")):
        return "bf16"
    try:
        lists = settings.get("ignore"), settings.get("modules_to_not_convert"), settings.get("ignored_layers")
        if any(_matches(pattern, f"model.layers.1.{MODULES[part]}") for each in lists for pattern in each or ()):
            return "bf16"
        name = "mxfp4" if part == "experts" and config.get("expert_dtype") == "fp4" else _named(settings, part)
    except (AttributeError, TypeError, LookupError, StopIteration, re.error) as error:
        raise BenchError(f"its quantization_config cannot be read: {error!r}") from None
    if name not in NAMES:
        raise BenchError(f"its weights are {name}, which the benchmark lacks; --shapes takes {', '.join(NAMES)}")
    return name


def _matches(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), module))
    return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _named(settings: Any, part: str) -> str:
    match settings.get("quant_method"):
        case "fp8":
            return _fp8(settings.get("weight_block_size"))
        case "mxfp4":
            return "mxfp4" if part == "experts" else "bf16"
        case "awq" | "gptq":
            return _integers(settings["bits"], settings.get("group_size"))
        case "modelopt":
            return {"FP8": "fp8_channel"}.get(settings["quant_algo"], str(settings["quant_algo"]).lower())
        case "compressed-tensors":
            return _compressed(next(iter(settings["config_groups"].values())))
    return f"quantised by {settings.get('quant_method')}"


def _compressed(group: Any) -> str:
    weights = group["weights"]
    bits, size = weights["num_bits"], weights.get("group_size")
    if weights["type"] == "int":
        return _integers(bits, size)
    if (bits, size) == (4, 16):
        return "nvfp4"
    name = "mxfp4" if bits == 4 else _fp8((1, size) if size else weights.get("block_structure"))
    return name if group.get("input_activations") else f"{name}_a16"


def _fp8(block: Any) -> str:
    return _FP8_BLOCKS.get(tuple(block or ()), f"FP8 in blocks of {block}")


def _integers(bits: Any, group: Any) -> str:
    return "int8" if bits == 8 else f"int{bits}_{group}"
