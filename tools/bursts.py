"""Times calls in bursts that are too short to reach the power limit."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from ferrogemm.bench.cases import Case, product_case
from ferrogemm.bench.clock import replay_milliseconds
from ferrogemm.bench.race import MOST_SETS, ROTATE_BYTES
from ferrogemm.bench.shapes import Shape

LEAST_MS = 0.6


def rotating(make: Callable[[], tuple[Any, int]]) -> list[Any]:
    """Enough of what `make` returns, with the bytes that it reads, to rotate past L2."""
    with torch.device("cuda"):
        first, size = make()
        return [first, *(make()[0] for _ in range(min(MOST_SETS - 1, int(ROTATE_BYTES // size))))]


def rotating_cases(shape: Shape) -> list[Case]:
    return list(rotating(lambda: (case := product_case(shape), case.bytes)))


def microseconds(cases: list[Any], call: Callable[[Any], object]) -> float:
    """The better of two runs, each at least LEAST_MS long. The current stream must not be the default one."""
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
    second = replay_ms(int(LEAST_MS / first) + 1)
    if first > LEAST_MS / 2:
        time.sleep(6 * first / 1e3)  # or the power limit sets in, and its swings drown the differences between plans
    return min(first, second) * 1e3 / calls
