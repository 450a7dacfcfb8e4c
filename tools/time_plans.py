"""Times forced plans on a GPU, for tools/tune.rs to fit the cost model to.

usage: time_plans.py < plans.txt > times.txt

A line of plans.txt is `op groups M N K kernel`, with the benchmark's operations. Each comes back with its microseconds
in a chain of dependent launches, from a CUDA graph over random inputs that rotate past L2. A plan that this card
refuses is left out.
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import ferrogemm
from ferrogemm.bench.cases import Case, make_case
from ferrogemm.bench.clock import replay_milliseconds
from ferrogemm.bench.shapes import Shape

ROTATE_BYTES = 200e6


def rotating_cases(shape: Shape) -> list[Case]:
    with torch.device("cuda"):
        first = make_case(shape)
        return [first, *(make_case(shape) for _ in range(min(63, int(ROTATE_BYTES // first.bytes))))]


def microseconds(cases: list[Any], call: Callable[[Any], object], least_ms: float = 0.6) -> float:
    """The better of two runs, each at least `least_ms` long. The current stream must not be the default one."""
    calls = len(cases) * -(-6 // len(cases))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for case in itertools.islice(itertools.cycle(cases), calls):
            call(case)
    finally:
        graph.capture_end()

    def replay_ms(times: int) -> float:
        graph.replay()
        return replay_milliseconds(graph.replay, times)

    first = replay_ms(1)
    second = replay_ms(int(least_ms / first) + 1)
    if first > least_ms / 2:
        time.sleep(6 * first / 1e3)  # or the power limit sets in, and its swings drown the differences between plans
    return min(first, second) * 1e3 / calls


def time_plan(cases: list[Case], kernel: str) -> float | None:
    options = ferrogemm.Options(dependent_launch=True, kernel=kernel)
    try:
        cases[0].explain(options=options)
    except ferrogemm.UnsupportedError:
        return None
    return microseconds(cases, lambda case: case.ours(options=options))


def main() -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        for (op, *sizes), plans in itertools.groupby(map(str.split, sys.stdin), key=lambda plan: plan[:5]):
            groups, m, n, k = map(int, sizes)
            cases = rotating_cases(Shape(m, n, k, op, groups))
            for plan in plans:
                if found := time_plan(cases, plan[5]):
                    print(*plan[:6], f"{found:.2f}", flush=True)


if __name__ == "__main__":
    main()
