"""The helpers that DeepGEMM's tests and engines' benchmarks import."""

from . import numeric, utils
from .bench import bench, bench_kineto, empty_suppress, suppress_stdout_stderr
from .numeric import assert_bitwise_equal, assert_check, calc_diff, count_bytes
from .utils import JIT_DRY_RUN, get_arch_major, ignore_env, test_filter

__all__ = [
    "JIT_DRY_RUN",
    "assert_bitwise_equal",
    "assert_check",
    "bench",
    "bench_kineto",
    "calc_diff",
    "count_bytes",
    "empty_suppress",
    "get_arch_major",
    "ignore_env",
    "numeric",
    "suppress_stdout_stderr",
    "test_filter",
    "utils",
]
