"""Measures the time and memory of a compiled training step of a Qwen3-30B-A3B layer's experts. It needs a GPU."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import silu

import ferrogemm.torch

TOKENS, EXPERTS, TOP_K, WIDTH, INNER = 8192, 128, 8, 2048, 768
WARM_UPS, STEPS = 3, 20


def in_bf16(gate_up: Any, down: Any, tokens: Any, ids: Any, weights: Any) -> Any:
    """On torch's grouped product. Rows return to their tokens by a gather, which is quicker than adding them."""
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(1, EXPERTS + 1, device=ids.device), out_int32=True)
    gate, up = torch._grouped_mm(tokens[order // TOP_K], gate_up.mT, ends).chunk(2, 1)
    hidden = (silu(gate) * up * weights.flatten()[order, None]).bfloat16()
    return torch._grouped_mm(hidden, down.mT, ends)[order.argsort()].view(TOKENS, TOP_K, WIDTH).sum(1)


def measure(step: Callable[[], object]) -> str:
    for _ in range(WARM_UPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    held, (start, end) = torch.cuda.memory_allocated(), (torch.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(STEPS):
        step()
    end.record()
    end.synchronize()
    return (
        f"{start.elapsed_time(end) / STEPS:.2f} ms, {(torch.cuda.max_memory_allocated() - held) / 1e6:.0f} MB at most"
    )


def steps() -> dict[str, Callable[[], object]]:
    with torch.device("cuda"):
        experts = ferrogemm.torch.Experts(EXPERTS, WIDTH, INNER, dtype=torch.bfloat16)
        tokens, gradient = torch.randn(2, TOKENS, WIDTH, dtype=torch.bfloat16)
        weights, ids = torch.randn(TOKENS, EXPERTS).softmax(1).topk(TOP_K)
    wanted = [tokens.requires_grad_(), weights.requires_grad_(), *experts.parameters()]

    def step(layer: Any) -> object:
        return torch.autograd.grad(layer(tokens, ids, weights), wanted, gradient)

    unquantized = copy.copy(experts)
    unquantized.fp8 = False
    layers = {
        "torch in BF16": partial(in_bf16, *experts.parameters()),
        "Experts in FP8": experts,
        "Experts in BF16": unquantized,
    }
    return {name: partial(step, torch.compile(layer)) for name, layer in layers.items()}


if __name__ == "__main__":
    for name, step in steps().items():
        print(f"{name}: {measure(step)}")
