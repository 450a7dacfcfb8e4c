"""The stages of a mixture-of-experts layer, with the letters of `_moe.py`."""

from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, SILU, Options, Router, Swiglu


def choose_experts(
    tokens: Any,
    router: Router,
    ids: Any,
    weights: Any,
    *,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> tuple[Any, Any]:
    """Writes each token's experts, best first, into `ids` [T, top_k] and their `weights`, and returns those two.

    `tokens` [T, H] may be None if the router has logits.
    """
    run("fg_choose_experts", locals())
    return ids, weights


explain_choose_experts = explaining(choose_experts)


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
    up: Any = None,
    sources: Any = None,
    expected_rows: int = 0,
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
    - `expected_rows`, those of a typical expert, which only guides the choice of kernel;
    - `up`, `gate_up_bias`, `activation` and `power_of_two_scales`, as for `moe`.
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
    """Writes the activation of `gate_up` [R, 2I] into `hidden`, as `moe_gate_up` does, and returns that.

    With `offsets` [E + 1], rows outside the experts' are neither read nor written.
    """
    run("fg_activate", locals())
    return hidden


def activate_backward(
    gate_up: Any,
    hidden_gradient: Any,
    gate_up_gradient: Output,
    *,
    hidden: Any = None,
    offsets: Any = None,
    row_weights: Any = None,
    row_weights_gradient: Any = None,
    activation: Swiglu = SILU,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes the gradient of `activate`'s input into `gate_up_gradient`, and returns that.

    It can also write that of `row_weights`, and the `hidden` values again, unquantised.
    """
    run("fg_activate_backward", locals())
    return gate_up_gradient


def moe_gather(
    tokens: Any,
    sources: Any,
    rows: Output,
    *,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Copies token `sources[r]`, with any scales, into row r of `rows`, and returns that. No token gives zeros."""
    run("fg_moe_gather", locals())
    return rows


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
