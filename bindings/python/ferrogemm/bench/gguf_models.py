"""The layers of a model, from the list of tensors in its GGUF file."""

import collections
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .formats import NAMES
from .shapes import BenchError, Shape

_OF_A_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_FIRST_OF_EXPERTS = "ffn_up_exps", "ffn_gate_up_exps"
# A router's are no linear layer's, and the others count with their down weights.
_PASSED_OVER = re.compile(r"ffn_gate_inp\w*|ffn_(gate|up|gate_up)_exps|\w*conv\w*")


def read_gguf(path: Path, tokens: list[int], say: Callable[[str], None]) -> list[Shape]:
    try:
        import gguf  # noqa: PLC0415 (only this needs it)
    except ImportError:
        raise BenchError("reading a GGUF file needs the gguf package") from None
    try:
        layers, left = _layers(gguf.GGUFReader(path))
    except (BenchError, ValueError, LookupError) as error:
        raise BenchError(f"{path}: {error}") from None
    if left:
        say(f"{path}: these are left out: {', '.join(sorted(left))}.")
    if not layers:
        raise BenchError(f"{path} has no layers in a format that ferrogemm takes")
    return [replace(layer, m=m, calls=calls) for m in tokens for layer, calls in layers.items()]


def _layers(file: Any) -> tuple[collections.Counter[Shape], set[str]]:
    def setting(name: str) -> Any:
        return field.contents() if (field := file.get_field(name)) else 0

    if (parts := setting("split.count")) > 1:
        raise BenchError(f"it is one of {parts} parts; llama-gguf-split --merge joins them")
    tensors = {found.groups(): each for each in file.tensors if (found := _OF_A_LAYER.fullmatch(each.name))}
    layers, left = collections.Counter[Shape](), set()
    for (block, role), tensor in tensors.items():
        k, *rest = map(int, tensor.shape)
        if not rest or _PASSED_OVER.fullmatch(role):
            continue
        first = next(filter(None, (tensors.get((block, name)) for name in _FIRST_OF_EXPERTS)), tensor)
        names = [_format_of(each) for each in ([first, tensor] if role == "ffn_down_exps" else [tensor])]
        if not set(names) <= set(NAMES) or len(rest) != len(names):
            left.add(f"{role} in {'/'.join(names)}")
        elif role == "ffn_down_exps":
            top_k = setting(f"{setting('general.architecture')}.expert_used_count")
            layers[Shape(1, k, rest[0], "moe", rest[1], "step", "experts", "/".join(dict.fromkeys(names)), top_k)] += 1
        else:
            layers[Shape(1, rest[0], k, "linear", 1, "step", role, names[0])] += 1
    return layers, left


def _format_of(tensor: Any) -> str:
    name: str = tensor.tensor_type.name.lower()
    return name if name in ("bf16", "f16", "f32") else f"gguf_{name}"
