"""The products and the layers of a model, from its Hugging Face config.json."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .quantization import format_of
from .shapes import BenchError, Shape
from .tables import read_text

# Up to this many rows an expert, engines use the masked layout.
_MOST_MASKED_ROWS = 64
_MOST_DEPTH = 100
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"?|[][{}]')
KNOWN_TYPES = {"deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "gemma3_text", "glm4_moe", "gpt_oss"}
KNOWN_TYPES |= {"llama", "minimax_m2", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
KNOWN_TYPES |= {"glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "phi3"}
# Their queries come with as many values that gate the result.
_GATED_ATTENTION = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
KNOWN_TYPES |= _GATED_ATTENTION


class _Config:
    def __init__(self, values: dict[str, Any], ranks: int) -> None:
        self.values, self.ranks = values, ranks

    def get(self, *names: str) -> int:
        """The first of these that it has, or 0."""
        for name in names:
            if (value := self.values.get(name)) is None:
                continue
            if type(value) is not int or value < 0:
                raise BenchError(f"{name} is {value!r}, but must be a whole number")
            return value
        return 0

    def need(self, *names: str) -> int:
        if value := self.get(*names):
            return value
        raise BenchError(f"it has no {names[0]}")

    def share(self, *names: str) -> int:
        """What one rank has of it."""
        if (whole := self.need(*names)) % self.ranks:
            raise BenchError(f"{names[0]} is {whole}, which {self.ranks} ranks cannot share")
        return whole // self.ranks


def read_model(path: Path, ranks: int, tokens: list[int], say: Callable[[str], None]) -> list[Shape]:
    """One rank's share under tensor parallelism, for each count of tokens: its products in FP8, and its step."""
    text = read_text(path)
    try:
        _check_depth(text)
        whole = json.loads(text)
        if not isinstance(whole, dict) or not isinstance(values := whole.get("text_config", whole), dict):
            raise BenchError("it is not a JSON object")
        config = _Config({"quantization_config": whole.get("quantization_config")} | values, ranks)
        makers = {"attention": _attention, "delta net": _linear_attention, "mlp": _dense_mlp, "shared": _shared_expert}
        layers = [(part, *layer) for part, make in makers.items() for layer in make(config)]
        if (kind := str(values.get("model_type"))) not in KNOWN_TYPES:
            say(f"The model_type {kind} is not known, so its layers are a guess. If they are wrong, use --shapes.")
        dense = [Shape(m, n, k, suite="layers", name=name) for _, name, n, k in layers for m in tokens]
        products = dense + [shape for m in tokens for shape in _experts(config, m)]
        try:
            return products + [shape for m in tokens for shape in _step(config, layers, m)]
        except BenchError as error:
            say(f"{path}: its step is left out, because {error}.")
            return products
    except (BenchError, ValueError) as error:
        raise BenchError(f"{path}: {error}") from None


def _check_depth(text: str) -> None:
    depth = 0
    for found in _STRING_OR_BRACKET.finditer(text):
        depth += (found[0] in ("[", "{")) - (found[0] in ("]", "}"))
        if depth > _MOST_DEPTH:
            line = text.count("\n", 0, found.start()) + 1
            raise BenchError(f"line {line} is nested over {_MOST_DEPTH} deep, which is the limit")


def _attention(config: _Config) -> Iterator[tuple[str, int, int]]:
    width, heads = config.need("hidden_size"), config.share("num_attention_heads")
    if kv_rank := config.get("kv_lora_rank"):
        plain, rotary, value = map(config.need, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        q_rank = config.get("q_lora_rank")
        yield "q_a and kv_a" if q_rank else "kv_a", q_rank + kv_rank + rotary, width
        yield "q_b" if q_rank else "q", heads * (plain + rotary), q_rank or width
        yield "kv_b", heads * (plain + value), kv_rank
        yield "o", width, heads * value
        return
    if o_rank := config.get("o_lora_rank"):
        q_rank, size, groups = config.need("q_lora_rank"), config.need("head_dim"), config.share("o_groups")
        yield "q_a and kv", q_rank + size, width
        yield "q_b", heads * size, q_rank
        yield "o_a, as one product", groups * o_rank, heads * size // groups
        yield "o_b", width, groups * o_rank
        return
    size = config.get("head_dim") or width // (heads * config.ranks)
    # With more ranks than such heads, each rank has a copy of one.
    kv_names = "num_key_value_heads", "num_attention_heads"
    kv_heads = config.share(*kv_names) if config.need(*kv_names) > config.ranks else 1
    gates = heads if str(config.values.get("model_type")) in _GATED_ATTENTION else 0
    yield "qkv", (heads + gates + 2 * kv_heads) * size, width
    yield "o", width, heads * size


def _linear_attention(config: _Config) -> Iterator[tuple[str, int, int]]:
    """A gated delta net, which takes the place of attention in most layers of such a model."""
    if config.get("linear_num_value_heads"):
        width, heads = config.need("hidden_size"), config.share("linear_num_value_heads")
        keys = config.share("linear_num_key_heads") * config.need("linear_key_head_dim")
        values = heads * config.need("linear_value_head_dim")
        yield "delta net qkvz", 2 * (keys + values), width
        yield "delta net ba", 2 * heads, width
        yield "delta net out", width, values


def _expert_count(config: _Config) -> int:
    return config.get("n_routed_experts", "num_local_experts", "num_experts")


def _dense_mlp(config: _Config) -> Iterator[tuple[str, int, int]]:
    if (
        not _expert_count(config)
        or config.get("first_k_dense_replace")
        or "dense" in str(config.values.get("mlp_layer_types"))
    ):
        yield "gate_up", 2 * config.share("intermediate_size"), config.need("hidden_size")
        yield "down", config.need("hidden_size"), config.share("intermediate_size")


def _shared_expert(config: _Config) -> Iterator[tuple[str, int, int]]:
    if count := config.get("n_shared_experts"):
        inner = count * config.share("moe_intermediate_size")
    elif config.get("shared_expert_intermediate_size"):
        inner = config.share("shared_expert_intermediate_size")
    else:
        return
    yield "shared gate_up", 2 * inner, config.need("hidden_size")
    yield "shared down", config.need("hidden_size"), inner


def _experts(config: _Config, tokens: int) -> Iterator[Shape]:
    if not (experts := _expert_count(config)):
        return
    width, inner = config.need("hidden_size"), config.share("moe_intermediate_size", "intermediate_size")
    choices = tokens * config.need("num_experts_per_tok", "experts_per_token")
    groups = min(experts, choices)
    rows = round(choices / groups)
    op = "masked" if rows <= _MOST_MASKED_ROWS else "contiguous"
    for name, n, k in ("gate_up", 2 * inner, width), ("down", width, inner):
        yield Shape(rows, n, k, op, groups, "experts", f"{name}, {tokens} tokens")


def _counts(config: _Config) -> dict[str, int]:
    """How many layers have each part."""
    layers, kinds = config.need("num_hidden_layers"), str(config.values.get("layer_types"))
    linear = kinds.count("linear_attention")
    if config.get("linear_num_value_heads") and not linear:
        linear = layers - layers // config.need("full_attention_interval")
    dense = str(config.values.get("mlp_layer_types")).count("dense") or min(config.get("first_k_dense_replace"), layers)
    sparse = layers - dense if _expert_count(config) else 0
    return {
        "attention": layers - linear,
        "delta net": linear,
        "mlp": layers - sparse,
        "shared": sparse,
        "experts": sparse,
    }


def _step(config: _Config, layers: list[tuple[str, str, int, int]], tokens: int) -> Iterator[Shape]:
    """Its layers in the checkpoint's formats."""
    counts = _counts(config)
    for part, name, n, k in layers:
        yield Shape(tokens, n, k, "linear", 1, "step", name, format_of(config.values, part), 0, counts[part])
    if counts["experts"]:
        sizes = tokens, config.share("moe_intermediate_size", "intermediate_size"), config.need("hidden_size")
        top_k, name = config.need("num_experts_per_tok", "experts_per_token"), format_of(config.values, "experts")
        yield Shape(*sizes, "moe", _expert_count(config), "step", "experts", name, top_k, counts["experts"])
