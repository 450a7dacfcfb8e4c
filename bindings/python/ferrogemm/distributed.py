"""A mixture-of-experts layer whose experts are spread over the ranks of a torch.distributed group."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from ._arrays import Tensor
from ._autograd import note_writes
from ._casts import quantize
from ._context import Context
from ._errors import InvalidArgumentError, UnsupportedError
from ._moe import explain_moe, moe
from ._moe_stages import moe_combine
from ._options import DEFAULT_OPTIONS, Options
from ._repack import is_mxfp4
from ._tensors import WHOLE, DType, Operand, as_operand
from .torch import Experts
from .torch._exchange import check_capacity, expert_map_of, gather_choices, sum_rows
from .torch._stages import BLOCK, new_codes

__all__ = ["ExpertParallel", "expert_parallel_moe"]

_REFUSED = -1
# Along K, for each block of E4M3 weights.
_TOKEN_BLOCKS = {(128, 128): 128, (1, 128): 128, (32, 32): 32, (1, 32): 32, (1, WHOLE): 128, (WHOLE, WHOLE): 128}


class ExpertParallel(ParallelStyle):
    """For `parallelize_module`: gives each rank an equal run of the experts of a `ferrogemm.torch.Experts`.

    Each rank then brings its own tokens, up to `capacity`, and every rank takes part in each forward and backward pass.
    An expert's gradient is the sum over all the ranks' tokens.
    """

    def __init__(self, capacity: int) -> None:
        check_capacity(capacity)
        self.capacity = capacity

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        if not isinstance(module, Experts):
            raise InvalidArgumentError(f"ExpertParallel takes a ferrogemm.torch.Experts, not a {type(module).__name__}")
        if (count := module.down_proj.shape[0]) % device_mesh.size():
            raise InvalidArgumentError(f"{device_mesh.size()} ranks have no equal share of {count} experts")
        for name, whole in module.named_parameters():
            shard = distribute_tensor(whole, device_mesh, [Shard(0)], src_data_rank=self.src_data_rank)
            setattr(module, name, torch.nn.Parameter(shard, whole.requires_grad))
        module.capacity = self.capacity
        return module


def expert_parallel_moe(
    tokens: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    output: Any,
    *,
    capacity: int | None = None,
    group: Any = None,
    expert_loads: Any = None,
    options: Options = DEFAULT_OPTIONS,
    context: Context | None = None,
    **layer: Any,
) -> Any:
    """As `ferrogemm.moe` on torch tensors, where rank r of `group` holds the E experts from id r * E on.

    Every rank must call it, also one with no tokens, and with the same E, types, H, top_k and capacity. Tokens travel
    as FP8 if the experts take that. Each rank's sum for a token comes back in BF16 if that is the output's type, or
    else in FP32, and these are added in a fixed order. `expert_loads` [E] grows by the rows that each expert here got.

    With a `capacity`, the most tokens that any rank brings, the transfers have a fixed size, so a CUDA graph can
    capture the call. A rank whose arguments are refused raises before any transfer, and leaves the others waiting.

    Without one, a token goes only to the ranks that it chose, and the call waits for the device to learn how many do.
    If one rank's arguments are refused, all ranks raise.
    """
    common: dict[str, Any] = {"options": options, "context": context}
    with _refusing_together(group) if capacity is None else contextlib.nullcontext():
        tokens = _checked(tokens, ids, weights, output, expert_loads, layer)
        explain_moe(tokens, ids, weights, gate_up, down, output, **common, **layer)
        experts = (down[0] if isinstance(down, (tuple, list)) else down).shape[0]
        _check_loads(expert_loads, experts, output.device)
        if capacity is not None:
            check_capacity(capacity, len(ids))
        # The transfers would hide from autograd where the output comes from.
        note_writes([output], [output, *_tensors_in(tokens, weights, gate_up, down, *layer.values())])

    def run_experts(own_ids: Any, own_weights: Any, data: Any, scales: Any = None) -> Any:
        # One rank's sum may pass FP16's range where the total does not.
        sums = output.new_empty(data.shape, dtype=output.dtype if output.dtype == torch.bfloat16 else torch.float32)
        if expert_loads is not None:
            here = (own_ids - dist.get_rank(group) * experts).clamp(-1, experts).flatten() + 1
            expert_loads.add_(here.new_zeros(experts + 2).index_add_(0, here, torch.ones_like(here))[1:-1])
        arrived = tokens._replace(data=data, scales=scales)
        expert_map = expert_map_of(experts, group, output.device)
        return moe(arrived, own_ids, own_weights, gate_up, down, sums, **common, **layer | {"expert_map": expert_map})

    with torch.no_grad():
        tokens = _as_they_travel(tokens, gate_up, layer, common)
        parts = [weights, *_tensors_in(tokens)]
        if capacity is not None:
            group = group or dist.group.WORLD
            return output.copy_(sum_rows(run_experts(*gather_choices(ids, parts, capacity, group)), len(ids), group))
        owners = torch.div(ids, max(experts, 1), rounding_mode="floor")
        goes_to = (owners == torch.arange(dist.get_world_size(group), device=ids.device)[:, None, None]).any(2)
        sent_counts = goes_to.sum(1).to(_device_of(group))
        received, sent, travellers = _trade_counts(sent_counts, group), sent_counts.tolist(), goes_to.nonzero()[:, 1]
        if _REFUSED in received:
            raise InvalidArgumentError(f"the arguments of rank {received.index(_REFUSED)} were refused")
        sums = run_experts(*(_trade_rows(part[travellers], sent, received, group) for part in (ids, *parts)))
        places = torch.where(goes_to, goes_to.flatten().cumsum(0).view_as(goes_to) - 1, -1).int().T
        return moe_combine(_trade_rows(sums, received, sent, group), places, output, **common)


def _checked(tokens: Any, ids: Any, weights: Any, output: Any, expert_loads: Any, layer: dict[str, Any]) -> Operand:
    if layer.get("expert_map") is not None:
        raise InvalidArgumentError("expert_map is given, but each rank's experts follow those of the rank before")
    if layer.get("identity_experts") or any(layer.get(name) is not None for name in ("router", "shared_down")):
        raise UnsupportedError(
            "the layer has a router, shared experts or identities; apply those on each token's own rank"
        )
    operand = as_operand(tokens)
    _check_torch(
        tokens=operand.data, scales=operand.scales, ids=ids, weights=weights, output=output, expert_loads=expert_loads
    )
    return operand


def _as_they_travel(tokens: Operand, gate_up: Any, layer: dict[str, Any], common: dict[str, Any]) -> Operand:
    """With the codes that `moe` would give them, for the formats that usually meet FP8 tokens."""
    experts = as_operand(gate_up)
    if tokens.scales is not None or experts.scales is None or layer.get("weight_only"):
        return tokens
    if is_mxfp4(experts):
        usual: int | None = BLOCK
    elif Tensor.of(experts.data).dtype is DType.E4M3 and experts.global_scales is None:
        usual = _TOKEN_BLOCKS.get((experts.block_rows or BLOCK, experts.block_k or BLOCK))
    else:
        usual = None
    if usual is None:
        return tokens
    block_k = layer.get("block_k") or usual
    rule = {"power_of_two_scales": layer.get("power_of_two_scales", False)}
    return quantize(tokens.data, new_codes(tokens.data, 1, block_k), **rule, **common)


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
