"""DeepGEMM's placement of weights in the halves of a GPU. Here the halves are ordinary memory."""

from collections.abc import Sequence
from typing import Any

from .._errors import InvalidArgumentError
from ._not_offered import refuse as __getattr__  # noqa: F401
from .utils._torch import torch


def get_num_locality_domains() -> int:
    return 2


def is_localization_available() -> bool:
    return False


def is_localized(t: Any) -> bool:
    return False


def empty(sizes: Sequence[int], dtype: Any, domain_idx: int) -> Any:
    return torch.empty(tuple(sizes), dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")


def empty_per_domain(sizes: Sequence[int], dtype: Any) -> Any:
    return empty((get_num_locality_domains(), *sizes), dtype, 0)


def destroy_localizer() -> None:
    """There is no allocator to stop."""


release_mlopart = destroy_localizer


def localize(t: Any, dim: int = -2) -> Any:
    """Copies the two halves of `dim` to a new first axis: (..., N, K) becomes (2, ..., N / 2, K)."""
    if not -t.dim() <= dim < t.dim():
        raise InvalidArgumentError(f"t has {t.dim()} axes, so it has no axis {dim} to split")
    dim, domains = dim % t.dim(), get_num_locality_domains()
    if t.shape[dim] % domains:
        raise InvalidArgumentError(f"t has shape {list(t.shape)}, but axis {dim} must have an even extent")
    halves = t.unflatten(dim, (domains, t.shape[dim] // domains)).movedim(dim, 0)
    return t.new_empty(halves.shape).copy_(halves)
