"""Calls DeepGEMM and ferrogemm with the same arguments, compares the results and times both. It needs a GPU.

usage: against_deep_gemm.py [part of a case's name ...]

A time is the median of five interleaved rounds from a CUDA graph, over inputs that rotate past L2. DeepGEMM gets the
better of dependent launch off and on. The exit status is 1 if any result differs.
"""

import statistics
import sys
from typing import Any

import deep_gemm
import torch
from rival_cases import CASES, Case

from ferrogemm import deep_gemm as ours
from ferrogemm.deep_gemm.testing import calc_diff

ROTATE_BYTES, ROUNDS, ROUND_MS = 200e6, 5, 20
# Two correct 16-bit results differ by about 1e-6 if they round differently.
LARGEST_DIFF = 1e-5


def capture(copies: list[Case], library: Any, calls: int) -> Any:
    graph = torch.cuda.CUDAGraph()
    for case in copies:
        case.call(library)
    graph.capture_begin()
    for index in range(calls):
        copies[index % len(copies)].call(library)
    graph.capture_end()
    return graph


def replay_ms(graph: Any, times: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(times):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / times


def microseconds(copies: list[Case]) -> tuple[float, float]:
    """DeepGEMM's, and ours."""
    calls, graphs = len(copies) * -(-6 // len(copies)), []
    for library, dependent in ((deep_gemm, False), (deep_gemm, True), (ours, True)):
        library.set_pdl(dependent)
        graphs.append(capture(copies, library, calls))
    repeats = [max(1, round(ROUND_MS / replay_ms(graph, 1))) for graph in graphs]
    samples: list[list[float]] = [[] for _ in graphs]
    for turn in range(ROUNDS * len(graphs)):
        index = (turn + turn // len(graphs)) % len(graphs)
        samples[index].append(replay_ms(graphs[index], repeats[index]) * 1e3 / calls)
    plain, dependent_time, our_time = map(statistics.median, samples)
    return min(plain, dependent_time), our_time


def main() -> int:
    differs = False
    print(f"{torch.cuda.get_device_name()}: case, difference, DeepGEMM's us, our us, our speed over theirs")
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, make in CASES.items():
            if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
                continue
            before = torch.cuda.memory_allocated()
            copies = [make()]
            more = min(31, int(ROTATE_BYTES / (torch.cuda.memory_allocated() - before)))
            difference = float(calc_diff(copies[0].result(deep_gemm), copies[0].result(ours)))
            differs |= not difference < LARGEST_DIFF
            theirs, our_time = microseconds(copies + [make() for _ in range(more)])
            print(f"{name:44} {difference:8.1e} {theirs:8.1f} {our_time:8.1f} {theirs / our_time:6.2f}", flush=True)
            del copies
            torch.cuda.empty_cache()
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
