"""Times forced plans on a GPU, for tools/tune.rs to fit the cost model to.

usage: time_plans.py < plans.txt > times.txt

A line of plans.txt is `op groups M N K kernel`, with the benchmark's products, or fp4, linear or gate_up. Each comes
back with its microseconds in a chain of dependent launches, from a CUDA graph over random inputs that rotate past L2. A
plan that this card refuses is left out.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bursts import microseconds, rotating

import ferrogemm
from ferrogemm.bench.cases import BF16, product_case, quantized
from ferrogemm.bench.shapes import Shape


def make_call(op: str, groups: int, m: int, n: int, k: int) -> tuple[Callable[..., Any], int]:
    """A call that takes `options`, and the bytes that it reads."""
    if op not in ("fp4", "linear", "gate_up"):
        case = product_case(Shape(m, n, k, op, groups))
        return case.ours, case.bytes
    d = torch.empty(m, n, dtype=BF16)
    if op == "fp4":
        b = torch.empty(n, k // 2, dtype=torch.int8), torch.empty(n, k // 32, dtype=torch.uint8)
        return partial(ferrogemm.gemm, quantized(m, k), ferrogemm.quantize(torch.randn(n, k), b), d), n * k // 2
    if op == "linear":
        return partial(ferrogemm.linear, torch.randn(m, k, dtype=BF16), quantized(n, k, 128), d), n * k
    rows = groups * m
    offsets = torch.searchsorted(torch.randint(groups, (rows,)).sort().values, torch.arange(groups + 1))
    arguments = quantized(rows, k), quantized(n, k, 128, (groups,)), offsets, quantized(rows, n // 2)
    return partial(ferrogemm.moe_gate_up, *arguments, sources=torch.randperm(rows)), groups * n * k


def time_plan(calls: list[Callable[..., Any]], kernel: str) -> float | None:
    options = ferrogemm.Options(dependent_launch=True, kernel=kernel)
    try:
        calls[0](options=options)
    except ferrogemm.UnsupportedError:
        return None
    return microseconds(calls, lambda call: call(options=options))


def main() -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        for (op, *sizes), plans in itertools.groupby(map(str.split, sys.stdin), key=lambda plan: plan[:5]):
            calls = rotating(partial(make_call, op, *map(int, sizes)))
            for plan in plans:
                if found := time_plan(calls, plan[5]):
                    print(*plan[:6], f"{found:.2f}", flush=True)


if __name__ == "__main__":
    main()
