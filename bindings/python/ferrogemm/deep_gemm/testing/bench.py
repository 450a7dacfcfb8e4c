"""Timing calls on a GPU. Times are in seconds."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..utils._torch import torch

_OUR_KERNELS = "fg_"
_LARGER_THAN_L2 = 256 << 20
_HEAD_START_CYCLES = 20_000_000

empty_suppress = contextlib.nullcontext


@contextlib.contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Silences native code too."""
    with contextlib.ExitStack() as undo:
        nowhere = undo.enter_context(open(os.devnull, "w"))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """The mean time of a call. With `high_precision`, the host gets a head start, so that its cost is hidden."""
    _cache_filler().zero_()
    for _ in range(num_warmups):
        fn()
    if high_precision:
        torch.cuda._sleep(_HEAD_START_CYCLES)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> Any:
    """The mean time of the kernels whose names contain the given text, or a tuple of them for a tuple.

    DeepGEMM's kernel names match none of ours. So a text that matches nothing gets the time of all ferrogemm's kernels
    in one call, which is 0 if there are none.
    """
    names = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    if os.environ.get("DG_USE_NVIDIA_TOOLS", "0") not in ("", "0"):  # those cannot run beside the profiler
        times = (1.0,) * len(names)
    else:
        fn()
        with suppress_stdout_stderr() if suppress_kineto_output else empty_suppress():
            launches = _profile(fn, num_tests, flush_l2, barrier, trace_path)
        times = tuple(time_of(name, launches, num_tests) for name in names)
    return times[0] if isinstance(kernel_names, str) else times


def time_of(text: str, launches: list[tuple[str, float]], calls: int) -> float:
    matches = [seconds for name, seconds in launches if text in name]
    if matches:
        return sum(matches) / len(matches)
    return sum(seconds for name, seconds in launches if name.startswith(_OUR_KERNELS)) / calls


def _cache_filler() -> Any:
    return torch.empty(_LARGER_THAN_L2 // 4, dtype=torch.int32, device="cuda")


def _profile(
    fn: Callable[[], object], calls: int, flush_l2: bool, barrier: Callable[[], object] | None, trace_path: str | None
) -> list[tuple[str, float]]:
    filler = _cache_filler() if flush_l2 else None
    # The profiler can miss launches just after it starts, so the first round is not kept.
    rounds = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], schedule=rounds, acc_events=True
    ) as profiler:
        for count in (min(calls, 3), calls):
            for _ in range(count):
                if filler is not None:
                    filler.zero_()
                if barrier is not None:
                    torch.cuda._sleep(_HEAD_START_CYCLES)
                    barrier()
                fn()
            torch.cuda.synchronize()
            profiler.step()
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return [(event.name, event.time_range.elapsed_us() / 1e6) for event in on_gpu]
