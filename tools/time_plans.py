"""Times forced plans on a GPU, for tools/tune.rs to fit the cost model to.

usage: time_plans.py < plans.txt > times.txt

A line of plans.txt is `M N K kernel`. Each comes back with its microseconds in a chain of dependent launches, from a
CUDA graph over random inputs that rotate past L2. A plan that this card refuses is left out.
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import ferrogemm

ROTATE_BYTES = 200e6
POOL_BYTES = 1 << 30


class Pool:
    """Hands out random tensors without the cost of making new ones."""

    def __init__(self) -> None:
        chunk = POOL_BYTES // 8
        self.data = torch.cat(
            [
                (torch.randn(chunk, device="cuda") * 128).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
                for _ in range(8)
            ]
        )
        self.scales = torch.rand(POOL_BYTES // 32, device="cuda") / 128
        self.output = torch.empty(POOL_BYTES // 2, device="cuda", dtype=torch.bfloat16)

    def cases(self, m: int, n: int, k: int) -> list[tuple[Any, Any, Any]]:
        used = dict.fromkeys((self.data, self.scales, self.output), 0)

        def take(source: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
            start = used[source]
            used[source] += -(-rows * columns // 512) * 512
            return source[start : start + rows * columns].view(rows, columns)

        def case() -> tuple[Any, Any, Any]:
            a, b = (take(self.data, rows, k).view(torch.float8_e4m3fn) for rows in (m, n))
            k_blocks = -(-k // 128)
            a_scales, b_scales = take(self.scales, k_blocks, m).T, take(self.scales, -(-n // 128), k_blocks)
            return (a, a_scales), (b, b_scales), take(self.output, m, n)

        return [case() for _ in range(1 + min(63, int(ROTATE_BYTES // (m * k + n * k + 2 * m * n))))]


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
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / times

    first = replay_ms(1)
    second = replay_ms(int(least_ms / first) + 1)
    if first > least_ms / 2:
        time.sleep(6 * first / 1e3)  # or the power limit sets in, and its swings drown the differences between plans
    return min(first, second) * 1e3 / calls


def time_plan(cases: list[Any], options: ferrogemm.Options) -> float | None:
    if not ferrogemm.supports_gemm(*cases[0], options=options):
        return None
    return microseconds(cases, lambda case: ferrogemm.gemm(*case, options=options))


def main() -> None:
    pool = Pool()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for size, plans in itertools.groupby(map(str.split, sys.stdin), key=lambda plan: plan[:3]):
            cases = pool.cases(*map(int, size))
            for plan in plans:
                if found := time_plan(cases, ferrogemm.Options(dependent_launch=True, kernel=plan[3])):
                    print(*plan[:4], f"{found:.2f}", flush=True)


if __name__ == "__main__":
    main()
