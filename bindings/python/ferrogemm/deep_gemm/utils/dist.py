"""Helpers for programs that run one process for each GPU."""

import os
from typing import Any

from ._torch import torch

_local_rank = 0


def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, Any]:
    """Joins the job, and returns the rank, the world size and a group of all.

    WORLD_SIZE and RANK count nodes here; MASTER_ADDR and MASTER_PORT say where they meet. Without a GPU it uses gloo.
    """
    global _local_rank
    _local_rank, has_gpu = local_rank, torch.cuda.is_available()
    size = int(os.environ.get("WORLD_SIZE", "1")) * num_local_ranks
    rank = int(os.environ.get("RANK", "0")) * num_local_ranks + local_rank
    address = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', '8361')}"
    if has_gpu:
        torch.cuda.set_device(local_rank)
        torch.set_default_device("cuda")
    torch.distributed.init_process_group("nccl" if has_gpu else "gloo", address, world_size=size, rank=rank)
    return rank, size, torch.distributed.new_group(list(range(size)))


def uneven_all_gather(tensor: Any, dim: int = 0, group: Any = None) -> Any:
    """Joins the ranks' tensors along `dim`, in which their extents may differ."""
    extents: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(extents, tensor.shape[dim], group)
    mine = tensor.movedim(dim, 0)
    padded = mine.new_zeros(max(extents), *mine.shape[1:])
    padded[: len(mine)] = mine
    parts = [torch.empty_like(padded) for _ in extents]
    torch.distributed.all_gather(parts, padded, group)
    return torch.cat([part[:extent].movedim(0, dim) for part, extent in zip(parts, extents, strict=True)], dim)


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    if _local_rank == 0 or not once_in_node:
        print(s, flush=True)
    torch.distributed.barrier()
