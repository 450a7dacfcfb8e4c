"""Moves rows between the ranks of a group in transfers of a fixed size, so that the host never waits for the device."""

from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidArgumentError

if dist.is_available():
    from torch.distributed import _functional_collectives as collectives

#: Of each part of a row, in bytes. TMA can then read the tokens where they arrive.
_ALIGNMENT = 16
_LARGEST_ID = 2**31 - 2


def check_capacity(capacity: int, tokens: int = 0) -> None:
    if not isinstance(capacity, int) or capacity < max(tokens, 1):
        raise InvalidArgumentError(
            f"capacity is {capacity!r}, but must be a positive count, and no less than this rank's {tokens} tokens"
        )


def gather_rows(parts: list[Any], capacity: int, group: Any) -> list[Any]:
    """Every rank's rows of each part, filled up with zeros to `capacity`, in one transfer."""
    widths = [part.shape[1] * part.element_size() for part in parts]
    starts = [sum(width + -width % _ALIGNMENT for width in widths[:index]) for index in range(len(parts) + 1)]
    packed = parts[0].new_zeros((capacity, starts[-1]), dtype=torch.uint8)
    for part, start, width in zip(parts, starts, widths, strict=False):
        # A column or an empty tensor may count as contiguous, and still have strides that `view` refuses.
        packed[: part.shape[0], start : start + width] = part.new_empty(part.shape).copy_(part).view(torch.uint8)
    everyones = collectives.wait_tensor(collectives.all_gather_tensor(packed, 0, group))
    return [
        everyones[:, start : start + width].view(part.dtype)
        for part, start, width in zip(parts, starts, widths, strict=False)
    ]


def gather_choices(ids: Any, others: list[Any], capacity: int, group: Any) -> list[Any]:
    """The same, where the rows that fill up get ids of -1."""
    shifted, *others = gather_rows([ids.clamp(-1, _LARGEST_ID).int() + 1, *others], capacity, group)
    return [shifted - 1, *others]


def sum_rows(rows: Any, count: int, group: Any) -> Any:
    """The reverse of `gather_rows`: over all ranks, the FP32 sum of what they have for this one's first `count`."""
    returned = collectives.wait_tensor(collectives.all_to_all_single(rows.contiguous(), None, None, group))
    return torch.unflatten(returned, 0, (dist.get_world_size(group), -1))[:, :count].sum(0, dtype=torch.float32)


def expert_map_of(experts: int, group: Any, device: Any) -> Any:
    """For a rank that holds so many, after those of the ranks before it."""
    return torch.arange(dist.get_world_size(group) * experts, device=device) - dist.get_rank(group) * experts
