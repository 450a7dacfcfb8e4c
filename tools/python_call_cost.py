"""Measures what one warm `fp8_gemm_nt` costs the host, beside DeepGEMM's if that is installed. It needs a GPU."""

import importlib
import importlib.util
import statistics
import time
from typing import Any

import torch

CALLS, ROUNDS = 200, 51


def microseconds(library: Any) -> float:
    m, n, k = 16, 128, 256
    a = torch.zeros(m, k, device="cuda").to(torch.float8_e4m3fn), torch.ones(k // 128, m, device="cuda").T
    b = torch.zeros(n, k, device="cuda").to(torch.float8_e4m3fn), torch.ones(n // 128, k // 128, device="cuda")
    d = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)

    def one_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            library.fp8_gemm_nt(a, b, d)
        return (time.perf_counter() - start) * 1e6 / CALLS

    return statistics.median(one_round() for _ in range(ROUNDS))


if __name__ == "__main__":
    for name in filter(importlib.util.find_spec, ("ferrogemm.deep_gemm", "deep_gemm")):
        print(f"{name}: {microseconds(importlib.import_module(name)):.2f} us")
