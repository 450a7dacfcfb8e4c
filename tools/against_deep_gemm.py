"""Calls DeepGEMM and ferrogemm with the same arguments, compares the results and times both. It needs a GPU.

usage: against_deep_gemm.py [part of a case's name ...]

A time is the median of five interleaved rounds from a CUDA graph, over inputs that rotate past L2. DeepGEMM gets the
better of dependent launch off and on. Ours may split K. The exit status is 1 if any result differs.
"""

import sys
from functools import partial

import deep_gemm
import torch
from rival_cases import CASES, Case

from ferrogemm import deep_gemm as ours
from ferrogemm.bench.clock import Clock
from ferrogemm.bench.race import ROTATE_BYTES
from ferrogemm.deep_gemm.testing import calc_diff

# Two correct 16-bit results differ by about 1e-6 if they round differently.
LARGEST_DIFF = 1e-5


def microseconds(copies: list[Case]) -> tuple[float, float]:
    """DeepGEMM's, and ours."""
    clock, calls, recordings = Clock(on_gpu=True, isolated=False), len(copies) * -(-6 // len(copies)), {}
    for name, library, dependent in (("plain", deep_gemm, False), ("dependent", deep_gemm, True), ("ours", ours, True)):
        library.set_pdl(dependent)
        recordings[name] = clock.record([partial(case.call, library) for case in copies], calls)
    times = clock.microseconds(recordings, calls)
    return min(times["plain"], times["dependent"]), times["ours"]


def main() -> int:
    differs = False
    ours.use_deterministic_algorithms(False)
    print(f"{torch.cuda.get_device_name()}: case, difference, DeepGEMM's us, our us, our speed over theirs")
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, make in CASES.items():
            if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
                continue
            if name.startswith("skip_head_mid") and not hasattr(deep_gemm, "fp8_gemm_nt_skip_head_mid"):
                print(f"{name:44} this DeepGEMM lacks it")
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
