"""Times forced plans on a GPU, for tools/tune.rs to fit the cost model to.

usage: time_plans.py [--sustained] < plans.txt > times.txt

A line of plans.txt is `GPU op groups M N K kernel`. The op is one of the benchmark's products; blocks32, fp4, linear or
gate_up; or the name of a weight-only format. Each line comes back with its microseconds in a chain of dependent
launches, from a CUDA graph over random inputs that rotate past L2. A plan that this card refuses is left out.
The times are of short bursts. With --sustained they are taken as the benchmark does, at the power limit, in 0.4 s each.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bursts import microseconds, rotating

import ferrogemm
from ferrogemm.bench import formats
from ferrogemm.bench.cases import BF16, product_case, quantized
from ferrogemm.bench.clock import Call, Clock
from ferrogemm.bench.layer_cases import linear
from ferrogemm.bench.shapes import Shape


def in_blocks_of_32(rows: int, k: int, block_rows: int) -> ferrogemm.Operand:
    scales = torch.rand(k // 32, -(-rows // block_rows)).T
    return ferrogemm.Operand(quantized(rows, k)[0], scales, block_rows, 32)


def make_call(op: str, groups: int, m: int, n: int, k: int) -> tuple[Callable[..., Any], int]:
    """A call that takes `options`, and the bytes that it reads."""
    if op not in ("blocks32", "fp4", "linear", "gate_up"):
        is_format = op != "bf16" and op in formats.NAMES
        case = linear(Shape(m, n, k, "linear", format=op)) if is_format else product_case(Shape(m, n, k, op, groups))
        return case.ours, case.bytes
    d = torch.empty(m, n, dtype=BF16)
    if op == "blocks32":
        return partial(ferrogemm.gemm, in_blocks_of_32(m, k, 1), in_blocks_of_32(n, k, 32), d), n * k
    if op == "fp4":
        b = torch.empty(n, k // 2, dtype=torch.int8), torch.empty(n, k // 32, dtype=torch.uint8)
        return partial(ferrogemm.gemm, quantized(m, k), ferrogemm.quantize(torch.randn(n, k), b), d), n * k // 2
    if op == "linear":
        return partial(ferrogemm.linear, torch.randn(m, k, dtype=BF16), quantized(n, k, 128), d), n * k
    rows = groups * m
    offsets = torch.searchsorted(torch.randint(groups, (rows,)).sort().values, torch.arange(groups + 1))
    arguments = quantized(rows, k), quantized(n, k, 128, (groups,)), offsets, quantized(rows, n // 2)
    return partial(ferrogemm.moe_gate_up, *arguments, sources=torch.randperm(rows)), groups * n * k


def is_taken(call: Callable[..., Any], options: ferrogemm.Options) -> bool:
    try:
        call(options=options)
    except ferrogemm.UnsupportedError:
        return False
    return True


def in_bursts(plans: dict[str, list[Call]]) -> dict[str, float]:
    return {kernel: microseconds(calls, lambda call: call()) for kernel, calls in plans.items()}


def sustained(plans: dict[str, list[Call]]) -> dict[str, float]:
    clock, repeats = Clock(on_gpu=True, isolated=False), 4 * max(map(len, plans.values()), default=0)
    return clock.microseconds({kernel: clock.record(calls, repeats) for kernel, calls in plans.items()}, repeats)


def main() -> None:
    times_of = sustained if sys.argv[1:] == ["--sustained"] else in_bursts
    with torch.cuda.stream(torch.cuda.Stream()):
        for (gpu, op, *sizes), lines in itertools.groupby(map(str.split, sys.stdin), key=lambda line: line[:6]):
            calls = rotating(partial(make_call, op, *map(int, sizes)))
            forced = (ferrogemm.Options(dependent_launch=True, kernel=line[6]) for line in lines)
            plans: dict[str, list[Call]] = {
                str(options.kernel): [partial(call, options=options) for call in calls]
                for options in forced
                if is_taken(calls[0], options)
            }
            for kernel, time in times_of(plans).items():
                print(gpu, op, *sizes, kernel, f"{time:.2f}", flush=True)


if __name__ == "__main__":
    main()
