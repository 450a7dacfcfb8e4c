"""A pretrained model's perplexity with its linear layers in each format, on ferrogemm and dequantised to FP32.

usage: format_perplexity.py [MODEL]
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import ferrogemm
from ferrogemm import WHOLE, DType, Operand, Tensor

TOKENS = 1024


def fp8(block: tuple[int, int], weight: Any) -> Operand:
    scales = torch.empty([-(-extent // side) for extent, side in zip(weight.shape, block, strict=True)])
    return ferrogemm.quantize(weight, Operand(torch.empty_like(weight, dtype=torch.float8_e4m3fn), scales, *block))


def fp4(block_k: int, weight: Any) -> Operand:
    (n, k), scale_type = weight.shape, torch.uint8 if block_k == 32 else torch.float32
    room = torch.empty(n, k // 2, dtype=torch.int8), torch.empty(n, k // block_k, dtype=scale_type)
    operand = ferrogemm.quantize(weight, Operand(*room, 1, block_k))
    if block_k == 32:
        return operand
    factor = operand.scales.max()[None] / 448
    return operand._replace(scales=(operand.scales / factor).to(torch.float8_e4m3fn), global_scales=factor)


def int8(weight: Any) -> Operand:
    scales = weight.abs().amax(1, keepdim=True) / 127
    return Operand(Tensor.of((weight / scales).round().to(torch.int8), DType.I8), scales, 1, WHOLE)


def int4(size: int, has_zero_points: bool, weight: Any) -> Operand:
    def in_words(codes: Any) -> Any:
        pairs = codes.to(torch.uint8).contiguous()
        return (pairs[:, ::2] | pairs[:, 1::2] << 4).contiguous().view(torch.int32)

    groups = weight.unflatten(1, (-1, size))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = (high - low) / 15 if has_zero_points else torch.maximum(high, -low) / 7.5
    zeros = (-low / scales).round() if has_zero_points else torch.full_like(scales, 8)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).flatten(1)
    points = Tensor.of(in_words(zeros.T).T, DType.U4X8) if has_zero_points else None
    return Operand(Tensor.of(in_words(codes), DType.U4X8), scales, 1, size, zero_points=points)


#: The quantiser, and whether its weights can meet FP8 tokens.
FORMATS: dict[str, tuple[Callable[[Any], Operand], bool]] = {
    "FP8 128x128": (partial(fp8, (128, 128)), True),
    "FP8 64x64": (partial(fp8, (64, 64)), True),
    "FP8 by channel": (partial(fp8, (1, WHOLE)), True),
    "FP8 by tensor": (partial(fp8, (WHOLE, WHOLE)), True),
    "MXFP4": (partial(fp4, 32), True),
    "NVFP4": (partial(fp4, 16), False),
    "INT8 by channel": (int8, False),
    "INT4 in 32s": (partial(int4, 32, False), False),
    "INT4 in 64s, zero points": (partial(int4, 64, True), False),
}


def on_ferrogemm(layer: Any, weights: Operand, weight_only: bool, x: Any) -> Any:
    output = x.new_empty(*x.shape[:-1], layer.out_features)
    return ferrogemm.linear(x, weights, output, bias=layer.bias, weight_only=weight_only)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    torch.set_grad_enabled(False)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text, tokenizer = (
        " ".join((topics["objects"] + topics["execmodel"]).split()),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    for label, (quantize, meets_fp8) in FORMATS.items():
        model = copy.deepcopy(original)
        layers = {each: quantize(each.weight) for each in model.base_model.modules() if type(each) is torch.nn.Linear}
        for layer, weights in layers.items():
            ferrogemm.dequantize(weights, layer.weight)
        expected = float(model(tokens, labels=tokens).loss.exp())
        print(f"{label:25} dequantised {expected:7.3f}", end="")
        for kind, weight_only in [("BF16", True), ("FP8", False)][: 1 + meets_fp8]:
            for layer, weights in layers.items():
                layer.forward = partial(on_ferrogemm, layer, weights, weight_only)
            print(f"   {kind} tokens {float(model(tokens, labels=tokens).loss.exp()) / expected - 1:+.2%}", end="")
        print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
