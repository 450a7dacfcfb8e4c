"""The backward pass of `Experts`: only two operators, as each costs the host time. The sums can be freed between them.

The weights' gradients are BF16. Over an expert's few rows FP8 is hardly quicker, and quantising along K takes longer.
"""

from typing import Any

import torch

import ferrogemm

from .._options import Options
from ._operator import operator
from ._pieces import ACTIVATION, activation_from
from ._stages import fill_routing, multiply, new_routing, token_codes, transposed_codes

#: For each expert, on average. With fewer, quantising its weights again takes longer than FP8 saves.
_LEAST_FP8_ROWS = 1536
_TILE_COLUMNS = 256


def gradients(gradient: Any, given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    names = "sums", "first", "down", "ids", "weights", "expert_map", "activation", "numbers"
    settings, wants = (given["fp8"], given["options"], None), ("tokens" in wanted, "down" in wanted)
    *most, of_sums, offsets, sources = through_experts(gradient, *wants, *(given[name] for name in names), *settings)
    found = dict(zip(("tokens", "down", "weights"), most, strict=True))
    if "first" in wanted:
        found["first"] = first_gradient(given["first"].dtype, of_sums, given["tokens"], offsets, sources, *settings)
    return found


def _new_gradients(gradient: Any, wants_tokens: bool, wants_down: bool, sums: Any, *given: Any) -> tuple[Any, ...]:
    _, down, ids = given[:3]
    of_tokens, of_down = (
        each.new_empty(each.shape if wants else 0) for each, wants in ((gradient, wants_tokens), (down, wants_down))
    )
    of_weights, routing = sums.new_empty(ids.shape, dtype=torch.float32), new_routing(down.shape[0], ids)
    return of_tokens, of_down, of_weights, sums.new_empty(sums.shape), *routing[:2]


@operator(
    "Tensor gradient, bool wants_tokens, bool wants_down, Tensor sums, Tensor first, Tensor down, Tensor ids, "
    f"Tensor weights, Tensor? expert_map, {ACTIVATION}, bool fp8",
    _new_gradients,
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def through_experts(results: Any, options: Options, gradient: Any, *given: Any) -> None:
    """The gradients of the tokens, of `down`, of the routing weights and of the sums; and the offsets and sources."""
    of_tokens, of_down, of_weights, of_sums, offsets, sources = results
    wants_tokens, wants_down, sums, first, down, *choices, form, numbers, fp8 = given
    # A choice of no expert has the place -1, which is the spare zero at the end.
    places, (shares, of_shares) = sources.new_empty(of_weights.shape), of_weights.new_zeros(2, len(sums) + 1)
    shares = shares[:-1]
    fill_routing((offsets, sources, places, shares), choices, options)

    experts = len(down if choices[2] is None else choices[2])  # of all the ranks

    def through(rows: Any, weights: Any) -> Any:
        d = rows.new_empty(len(rows), weights.shape[2])
        if fp8 and len(rows) >= _LEAST_FP8_ROWS * experts:
            multiply(*transposed_codes(rows, weights, options), d, offsets, options)
        else:
            multiply(rows, weights.bfloat16().mT, d, offsets, options)
        return d

    of_results = _gathered(gradient.bfloat16(), sources, options)
    # The hidden values take the place of their gradient.
    hidden = through(of_results, down)
    ferrogemm.activate_backward(
        sums,
        hidden,
        of_sums,
        hidden=hidden,
        offsets=offsets,
        row_weights=shares,
        row_weights_gradient=of_shares[:-1],
        activation=activation_from(form, numbers),
        options=options,
    )
    of_weights.copy_(of_shares[places])
    if wants_down:
        ferrogemm.k_grouped_gemm(of_results.T, hidden.T, of_down, offsets=offsets, options=options)
    if wants_tokens:
        ferrogemm.moe_combine(through(of_sums, first), places, of_tokens, options=options)


@operator(
    "ScalarType dtype, Tensor of_sums, Tensor tokens, Tensor offsets, Tensor sources, bool fp8",
    lambda dtype, a, b, offsets, *_: a.new_empty((offsets.shape[0] - 1, a.shape[1], b.shape[1]), dtype=dtype),
)
def first_gradient(d: Any, options: Options, _dtype: Any, of_sums: Any, tokens: Any, *given: Any) -> None:
    """Memory peaks here, so half of the tokens' columns are gathered at a time, in whole tiles."""
    offsets, sources, fp8 = given
    if fp8:
        rounded = tokens.new_empty(tokens.shape, dtype=torch.bfloat16)
        tokens = ferrogemm.dequantize(token_codes(tokens, options), rounded, options=options)
    half = -(-tokens.shape[1] // (2 * _TILE_COLUMNS)) * _TILE_COLUMNS
    for part, of_part in zip(tokens.bfloat16().split(half, 1), d.split(half, 2), strict=True):
        ferrogemm.k_grouped_gemm(
            of_sums.T, _gathered(part, sources, options).T, of_part, offsets=offsets, options=options
        )


def _gathered(tokens: Any, sources: Any, options: Options) -> Any:
    return ferrogemm.moe_gather(tokens, sources, tokens.new_empty(len(sources), tokens.shape[1]), options=options)
