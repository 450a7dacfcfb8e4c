"""A mixture-of-experts layer whose experts are spread over the ranks of a torch.distributed group."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ._autograd import note_writes
from ._context import Context
from ._errors import InvalidArgumentError, UnsupportedError
from ._moe import explain_moe, moe
from ._moe_stages import moe_combine
from ._options import DEFAULT_OPTIONS, Options
from ._tensors import Operand

__all__ = ["expert_parallel_moe"]

_REFUSED = -1


def expert_parallel_moe(
    tokens: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    output: Any,
    *,
    group: Any = None,
    expert_loads: Any = None,
    options: Options = DEFAULT_OPTIONS,
    context: Context | None = None,
    **layer: Any,
) -> Any:
    """As `ferrogemm.moe` on torch tensors, where rank r of `group` holds the E experts from id r * E on.

    Every rank must call it, also one with no tokens, and with the same E, types, H and top_k. A token travels as it is
    given, once to each rank that it chose. Each rank's sum for it comes back in BF16 if that is the output's type,
    or else in FP32, and these are added in rank order. `expert_loads` [E] grows by the rows that each expert here got.
    If one rank's arguments are refused, all ranks raise.

    The call waits for the device to learn the transfers' sizes, and does not overlap them with the math.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    with _refusing_together(group):
        if layer.get("expert_map") is not None:
            raise InvalidArgumentError("expert_map is given, but each rank's experts follow those of the rank before")
        if layer.get("identity_experts") or any(layer.get(name) is not None for name in ("router", "shared_down")):
            raise UnsupportedError(
                "the layer has a router, shared experts or identities; apply those on each token's own rank"
            )
        tokens = Operand(*tokens) if isinstance(tokens, (tuple, list)) else Operand(tokens, None)
        _check_torch(
            tokens=tokens.data, scales=tokens.scales, ids=ids, weights=weights, output=output, expert_loads=expert_loads
        )
        explain_moe(tokens, ids, weights, gate_up, down, output, options=options, context=context, **layer)
        device, experts = output.device, (down[0] if isinstance(down, (tuple, list)) else down).shape[0]
        _check_loads(expert_loads, experts, device)
        # The transfers would hide from autograd where the output comes from.
        note_writes([output], [output, *_tensors_in(tokens, weights, gate_up, down, *layer.values())])

    owners = torch.div(ids, max(experts, 1), rounding_mode="floor")
    goes_to = (owners == torch.arange(ranks, device=device)[:, None, None]).any(2)
    sent_counts = goes_to.sum(1).to(_device_of(group))
    received, sent, travellers = _trade_counts(sent_counts, group), sent_counts.tolist(), goes_to.nonzero()[:, 1]
    if _REFUSED in received:
        raise InvalidArgumentError(f"the arguments of rank {received.index(_REFUSED)} were refused")

    def dispatch(rows: Any) -> Any:
        return None if rows is None else _trade_rows(rows[travellers], sent, received, group)

    tokens = tokens._replace(data=dispatch(tokens.data), scales=dispatch(tokens.scales))
    own_ids, own_weights = dispatch(ids) - rank * experts, dispatch(weights)
    # One rank's sum may pass FP16's range where the total does not.
    sum_type = output.dtype if output.dtype == torch.bfloat16 else torch.float32
    sums = output.new_empty(sum(received), output.shape[1], dtype=sum_type)
    moe(tokens, own_ids, own_weights, gate_up, down, sums, options=options, context=context, **layer)
    if expert_loads is not None:
        expert_loads += torch.bincount(own_ids[(own_ids >= 0) & (own_ids < experts)], minlength=experts)

    places = torch.where(goes_to, goes_to.flatten().cumsum(0).view_as(goes_to) - 1, -1).int().T
    return moe_combine(_trade_rows(sums, received, sent, group), places, output, options=options, context=context)


@contextlib.contextmanager
def _refusing_together(group: Any) -> Iterator[None]:
    """The other ranks would wait for this one's counts, so it sends them a refusal."""
    try:
        yield
    except Exception:
        _trade_counts(torch.full((dist.get_world_size(group),), _REFUSED, device=_device_of(group)), group)
        raise


def _device_of(group: Any) -> str:
    return "cuda" if "nccl" in dist.get_backend(group) else "cpu"


def _tensors_in(*arguments: Any) -> list[Any]:
    parts = (part for each in arguments for part in (each if isinstance(each, (tuple, list)) else [each]))
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _check_torch(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, torch.Tensor):
            raise InvalidArgumentError(f"{name} is a {type(tensor).__name__}, but must be a torch tensor")


def _check_loads(loads: Any, experts: int, device: Any) -> None:
    if loads is not None and (
        (loads.shape, loads.device) != ((experts,), device) or loads.dtype not in (torch.int32, torch.int64)
    ):
        raise InvalidArgumentError(f"expert_loads must be [{experts}] of int32 or int64, on {device}")


def _trade_counts(counts: Any, group: Any) -> list[int]:
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts, group=group)
    return list(received.tolist())


def _trade_rows(rows: Any, sent: list[int], received: list[int], group: Any) -> Any:
    """They travel as bytes, since not every back end knows FP8."""
    if rows.stride() != (rows.shape[1], 1):
        rows = rows.new_empty(rows.shape).copy_(rows)
    arrived = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(arrived.view(torch.uint8), rows.view(torch.uint8), received, sent, group=group)
    return arrived
