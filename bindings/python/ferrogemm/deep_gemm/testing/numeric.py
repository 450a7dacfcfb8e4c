"""Comparing tensors, and counting their bytes."""

from typing import Any

from ..utils._torch import torch


def calc_diff(x: Any, y: Any) -> Any:
    """|x - y|² / (|x|² + |y|²), which is 1 minus DeepGEMM's similarity. It is 0 for two tensors of zeros."""
    x, y = x.double(), y.double()
    energy = x.square().sum() + y.square().sum()
    return (x - y).square().sum() / energy if energy != 0 else 0.0


def count_bytes(*tensors: Any) -> int:
    """Tuples and lists are searched, and None counts as nothing."""
    given = (item for item in tensors if item is not None)
    return sum(count_bytes(*item) if isinstance(item, (tuple, list)) else item.nbytes for item in given)


def assert_check(condition: Any, message: str = "") -> None:
    if not condition:
        raise AssertionError(message)


def assert_bitwise_equal(x: Any, y: Any, label: str = "") -> None:
    prefix = f"{label}: " if label else ""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{prefix}{list(x.shape)} of {x.dtype} differs from {list(y.shape)} of {y.dtype}")
    bits = getattr(torch, f"int{8 * min(x.element_size(), 8)}")
    differs = x.view(bits) != y.view(bits)
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{prefix}{int(differs.sum())} elements differ in their bits; at {first}, {x[first]} and {y[first]}"
        )
