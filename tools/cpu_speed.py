"""Times a 4096x4096 `linear` on the CPU context, beside NumPy's FP32 product. usage: cpu_speed.py [ROWS ...]"""

import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import ferrogemm
from ferrogemm import DType, Operand, Tensor
from ferrogemm._abi import BLOCKS

SIDE = 4096
RANDOM = np.random.default_rng(0)


def milliseconds(call: Callable[[], object]) -> float:
    """The median of at least a second's calls, since NumPy's threads spin for a while after their last."""
    times = [timeit.timeit(call, number=1)]
    while sum(times) < 1 or len(times) < 5:
        times.append(timeit.timeit(call, number=1))
    return 1e3 * float(np.median(times))


def weights(values: np.ndarray) -> Iterator[tuple[str, object]]:
    yield "BF16", Tensor.of((values.view(np.uint32) >> 16).astype(np.uint16), DType.BF16)
    yield "F16", values.astype(np.float16)
    for dtype, columns, block in [(DType.E4M3, SIDE, (128, 128)), (DType.E2M1, SIDE // 2, (1, 32))]:
        data: Any = np.empty((SIDE, columns), np.uint8)
        scales: Any = np.empty([SIDE // side for side in block], np.float32)
        yield dtype.name, ferrogemm.quantize(values, Operand(Tensor.of(data, dtype), scales, *block))
    for dtype, (count, size) in BLOCKS.items():
        if dtype != DType.E2M1:
            # Any two of these bytes are a scale of ordinary size.
            yield dtype.name, Tensor.of(RANDOM.integers(32, 64, (SIDE, SIDE // count * size), np.uint8), dtype)


def main(all_rows: list[int]) -> None:
    values = RANDOM.standard_normal((SIDE, SIDE), np.float32)
    calls: list[Any] = [
        (RANDOM.standard_normal((rows, SIDE), np.float32), np.empty((rows, SIDE), np.float32)) for rows in all_rows
    ]
    theirs = [milliseconds(partial(np.matmul, x, values.T, out=y)) for x, y in calls]
    print(f"{'rows':14}", *(f"{rows:17}" for rows in all_rows))
    print(f"{'NumPy':14}", *(f"{time:14.2f} ms" for time in theirs))
    for name, b in weights(values):
        ours = [milliseconds(partial(ferrogemm.linear, x, b, y)) for x, y in calls]
        print(f"{name:14}", *(f"{base / time:6.2f}x {time:6.2f} ms" for time, base in zip(ours, theirs, strict=True)))


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [1, 512])
