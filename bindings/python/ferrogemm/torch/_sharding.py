"""Tells DTensor how each operator may be sharded. It moves tensors that lie any other way."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .._tensors import Packing
from . import _ops, _training  # noqa: F401 (they define the operators)
from ._operator import argument_names
from ._pieces import pieces_named, stored_block

#: The placement of every result, and those of arguments by name. The other arguments are replicated.
Way = tuple[Any, dict[str, Any]]
Given = dict[str, Any]
Ways = Callable[[Given], Iterator[Way | None]]


def _rule(*names: str) -> Callable[[Ways], Any]:
    def register(operator: Any, ways: Ways) -> Any:
        def strategies(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
            given, results = dict(zip(argument_names(operator), arguments, strict=True)), len(operator._schema.returns)
            tensors = [name for name, each in given.items() if hasattr(each, "placements")]
            every_way: list[Way] = [(Replicate(), {}), *filter(None, ways(given))]
            return [([result] * results, [of.get(name, Replicate()) for name in tensors]) for result, of in every_way]

        return register_sharding(operator)(strategies)

    return lambda ways: [register(getattr(torch.ops.ferrogemm, name).default, ways) for name in names]


def _keeps_blocks(tensor: Any, axis: int, block: int | None) -> bool:
    """Whether each rank would get whole blocks. A block of None is one that is not whole even now."""
    axis %= tensor.ndim
    if block is not None and (block == 1 or tensor.shape[axis] % (block * tensor.mesh.size()) == 0):
        return True
    if Shard(axis) in tensor.placements:
        warnings.warn(
            f"ferrogemm gathers a tensor of shape {list(tensor.shape)} from its {tensor.mesh.size()} ranks, because "
            f"shards of axis {axis} would cut its scale blocks",
            stacklevel=2,
        )
    return False


def _way(given: Given, result: Any, cut: dict[str, int], partial: tuple[str, ...] = ()) -> Way | None:
    """`cut` has an axis, counted from the last, for each tensor or operand. None if one of them cannot be cut there."""
    placements: dict[str, Any] = dict.fromkeys(partial, Partial())
    for name, axis in ((name, axis) for name, axis in cut.items() if given.get(name) is not None):
        placements[name] = placements[f"{name}_scales"] = Shard(given[name].ndim + axis)
        if f"{name}_form" in given and not _keeps_blocks(given[name], axis, _block(pieces_named(given, name), axis)):
            return None
    return result, placements


def _block(pieces: tuple[Any, ...], axis: int) -> int | None:
    """In elements of the data. If a block's sides are powers of two, the count of scales tells them."""
    data, scales, zero_points, global_scales, form = pieces
    if zero_points is not None or global_scales is not None or form[2] == Packing.AWQ:
        return None
    if scales is None:
        return stored_block(data.tensor_meta.dtype, form)[1] if axis == -1 else 1
    side, rest = divmod(data.shape[axis], max(scales.shape[axis], 1))
    return side if rest == 0 and side > 0 and all(each.bit_count() <= 1 for each in (side, form[axis == -1])) else None


@_rule("quantize")
def _of_quantize(given: Given) -> Iterator[Way]:
    values = given["values"]
    for axis, block in enumerate([*[1] * (values.ndim - 2), given["block_rows"], given["block_k"]]):
        if _keeps_blocks(values, axis, block):
            yield Shard(axis), {"values": Shard(axis)}


@_rule("gemm", "linear")
def _of_product(given: Given) -> Iterator[Way | None]:
    axes = max(given["a"].ndim, given["b"].ndim)
    yield _way(given, Shard(axes - 2), {"a": -2, "c": -2})
    yield _way(given, Shard(axes - 1), {"b": -2, "c": -1, "bias": -1})
    yield _way(given, Partial(), {"a": -1, "b": -1}, partial=("c", "bias"))


@_rule("grouped_gemm", "masked_gemm")
def _of_grouped_product(given: Given) -> Iterator[Way | None]:
    yield _way(given, Shard(given["a"].ndim - 1), {"b": -2, "bias": -1})
    yield _way(given, Partial(), {"a": -1, "b": -1}, partial=("bias",))
    if "counts" in given:
        yield _way(given, Shard(0), {"a": -3, "b": -3, "counts": -1})


@_rule("mlp", "moe")
def _of_block(given: Given) -> Iterator[Way | None]:
    yield _way(given, Shard(0), {"tokens": -2, "ids": -2, "weights": -2})
    has_other_terms = given.get("identity_experts") or given.get("shared_down") is not None
    # Gate and up rows must stay together.
    if given["up"] is not None and given["gate_up_bias"] is None and not has_other_terms:
        yield _way(given, Partial(), {"gate_up": -2, "up": -2, "down": -1}, partial=("down_bias",))


@_rule("choose_experts")
def _of_router(given: Given) -> Iterator[Way | None]:
    by_token = given["correction_bias"] is not None and given["correction_bias"].ndim == 2
    yield _way(
        given, Shard(0), {"tokens": -2, "logits": -2, "is_padding": -1} | ({"correction_bias": -2} if by_token else {})
    )


@_rule("trained_linear")
def _of_trained_linear(given: Given) -> Iterator[Way | None]:
    """Each rank quantises its own shard, so any is right."""
    yield _way(given, Shard(0), {"rows": -2, "kept": -2})
    yield _way(given, Shard(1), {"weights": -2, "bias": -1})
    yield _way(given, Partial(), {"rows": -1, "kept": -1, "weights": -1}, partial=("bias",))


@_rule("data_gradient")
def _of_data_gradient(given: Given) -> Iterator[Way | None]:
    yield _way(given, Shard(0), {"rows": -2})
    yield _way(given, Shard(1), {"weights": -1})
    yield _way(given, Partial(), {"rows": -1, "weights": -2})


@_rule("frozen_product")
def _of_frozen_product(given: Given) -> Iterator[Way | None]:
    axes = 2 if given["offsets"] is not None else max(given["rows"].ndim, given["weights"].ndim)
    summed, kept = (-2, -1) if given["is_backward"] else (-1, -2)
    yield _way(given, Shard(axes - 1), {"weights": kept})
    yield _way(given, Partial(), {"rows": -1, "weights": summed})
    if given["offsets"] is None:
        yield _way(given, Shard(axes - 2), {"rows": -2})


@_rule("route", "combine", "no_gradient")
def _only_replicated(_: Given) -> Iterator[Way]:
    yield from ()
