"""`ferrogemm.deep_gemm` under DeepGEMM's own name. Both names give the same modules, and so the same settings."""

import sys

import ferrogemm.deep_gemm

sys.modules.update(
    (name.removeprefix("ferrogemm."), module)
    for name, module in list(sys.modules.items())
    if name.startswith(ferrogemm.deep_gemm.__name__)
)
