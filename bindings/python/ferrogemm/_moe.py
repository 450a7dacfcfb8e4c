"""A mixture-of-experts layer and its stages.

T is the tokens, E the experts here, H the model's width, I an expert's, and R the rows sorted by expert.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._errors import InvalidArgumentError
from ._options import DEFAULT_OPTIONS, Options
from ._packing import (
    Call,
    operand_names,
    pack_counts,
    pack_indices,
    pack_integers,
    pack_operand,
    pack_tensor,
    pack_tensors,
)

_SWIGLU = struct.Struct("Ifff16x")
_TOKENS, _GATE_UP, _DOWN, _HIDDEN = map(operand_names, ("tokens", "gate_up", "down", "hidden"))


@dataclass(frozen=True, kw_only=True)
class Swiglu:
    """g · sigmoid(alpha · g) · (u + beta), where g = min(gate, limit) and u is up clamped to ±limit.

    Gate and up rows take turns in runs of `interleave`, gate first; with 0, all gate rows come first. gpt-oss has
    `Swiglu(interleave=1, limit=7, alpha=1.702, beta=1)`.
    """

    interleave: int = 0
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0

    def _pack(self) -> bytes:
        try:
            packed = _SWIGLU.pack(self.interleave, self.limit, self.alpha, self.beta)
        except (struct.error, OverflowError):
            raise InvalidArgumentError(f"activation is {self}, but needs a count and three FP32 numbers") from None
        # To the C library, 0 means the default.
        if 0 in _SWIGLU.unpack(packed)[1:3]:
            raise InvalidArgumentError(f"activation is {self}, but its limit and alpha cannot be 0")
        return packed


SILU = Swiglu()


def moe(
    tokens: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    output: Output,
    *,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    expert_map: Any = None,
    activation: Swiglu = SILU,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weights_before_down: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))), and returns `output` [T, H].

    `tokens` [T, H] is an array, or quantised already. `ids` and `weights` are [T, top_k]; an id that is no expert here
    is skipped. `gate_up` [E, 2I, H] and `down` [E, H, I] are as `b` of `gemm`. The layer also takes:

    - `gate_up_bias` [E, 2I], `down_bias` [E, H], and `activation`, a `Swiglu`;
    - `expert_map`: for each id, the expert here or -1;
    - `block_k` and `power_of_two_scales`, as for `linear`, for what the layer itself quantises;
    - `weights_before_down`: the weights multiply the activation before it is quantised.
    """
    call = Call(stream, {"output": output})
    fields = (
        pack_operand(_TOKENS, tokens, call),
        pack_integers("ids", ids, call),
        pack_tensor("weights", weights, call),
        pack_operand(_GATE_UP, gate_up, call),
        pack_operand(_DOWN, down, call),
        pack_tensors(call, output=output, gate_up_bias=gate_up_bias, down_bias=down_bias),
        pack_integers("expert_map", expert_map, call),
        _pack_activation(activation),
        pack_counts(
            block_k=block_k,
            power_of_two_scales=bool(power_of_two_scales),
            weights_before_down=bool(weights_before_down),
            reserved=0,
        ),
    )
    run("fg_moe", call, context, options, *fields, workspace=workspace)
    return output


explain_moe = explaining(moe)


def moe_route(
    ids: Any,
    offsets: Any,
    sources: Any,
    places: Any,
    *,
    expert_map: Any = None,
    weights: Any = None,
    row_weights: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> None:
    """Sorts the choices in `ids` [T, top_k] into rows by expert, with no padding.

    It writes the integers `offsets` [E + 1]; `sources` [T * top_k], each row's token; and `places` [T, top_k], each
    choice's row. Spare rows and skipped choices get -1. It sorts any `weights` into `row_weights` [T * top_k].
    """
    call = Call(stream, {"offsets": offsets, "sources": sources, "places": places, "row_weights": row_weights})
    run(
        "fg_moe_route",
        call,
        context,
        options,
        pack_indices(call, ids=ids, expert_map=expert_map),
        pack_tensor("weights", weights, call),
        pack_indices(call, offsets=offsets, sources=sources, places=places),
        pack_tensor("row_weights", row_weights, call),
    )


def moe_gate_up(
    tokens: Any,
    gate_up: Any,
    offsets: Any,
    hidden: Output,
    *,
    sources: Any = None,
    gate_up_bias: Any = None,
    row_weights: Any = None,
    activation: Swiglu = SILU,
    power_of_two_scales: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes the activation of each expert's rows into `hidden` [R, I], a 16-bit array or an E4M3 pair, and returns it.

    `tokens` is as `a` of `gemm`. The stage also takes:

    - `sources` [R]: row i takes token `sources[i]`, or without them token i;
    - `row_weights` [R], which multiply the activation;
    - `gate_up_bias`, `activation` and `power_of_two_scales`, as for `moe`.
    """
    data, scales, *_ = [*hidden, None, None] if isinstance(hidden, (tuple, list)) else [hidden, None]
    call = Call(stream, {"hidden.data": data, "hidden.scales": scales})
    fields = (
        pack_operand(_TOKENS, tokens, call),
        pack_operand(_GATE_UP, gate_up, call),
        pack_integers("offsets", offsets, call),
        pack_operand(_HIDDEN, hidden, call),
        pack_integers("sources", sources, call),
        pack_tensors(call, gate_up_bias=gate_up_bias, row_weights=row_weights),
        _pack_activation(activation),
        pack_counts(power_of_two_scales=bool(power_of_two_scales), reserved=0),
    )
    run("fg_moe_gate_up", call, context, options, *fields, workspace=workspace)
    return hidden


explain_moe_gate_up = explaining(moe_gate_up)


def moe_combine(
    rows: Any,
    places: Any,
    output: Output,
    *,
    weights: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes each token's weighted sum of its `places` [T, top_k] in `rows` [R, H], and returns `output` [T, H]."""
    call = Call(stream, {"output": output})
    run(
        "fg_moe_combine",
        call,
        context,
        options,
        pack_tensor("rows", rows, call),
        pack_integers("places", places, call),
        pack_tensors(call, weights=weights, output=output),
    )
    return output


def _pack_activation(activation: Swiglu) -> bytes:
    if not isinstance(activation, Swiglu):
        raise InvalidArgumentError(f"activation is {activation!r}, but must be a ferrogemm.Swiglu")
    return activation._pack()
