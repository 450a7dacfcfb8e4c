"""A mixture-of-experts layer and its stages.

T is the tokens, E the experts here, H the model's width, I an expert's, and R the rows sorted by expert.
"""

from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, SILU, Options, Swiglu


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
    run("fg_moe", locals())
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
    run("fg_moe_route", locals())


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
    run("fg_moe_gate_up", locals())
    return hidden


explain_moe_gate_up = explaining(moe_gate_up)


def activate(
    gate_up: Any,
    hidden: Output,
    *,
    offsets: Any = None,
    row_weights: Any = None,
    activation: Swiglu = SILU,
    power_of_two_scales: bool = False,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes the activation of `gate_up` [R, 2I] into `hidden`, as `moe_gate_up` does after its product, and returns it.

    With `offsets` [E + 1], rows outside the experts' are neither read nor written.
    """
    run("fg_activate", locals())
    return hidden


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
    run("fg_moe_combine", locals())
    return output
