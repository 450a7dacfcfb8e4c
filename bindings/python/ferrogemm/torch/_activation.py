"""The activations in torch's own operations: to recognise a model's, and to differentiate them.

The derivatives are written out, because `torch.func` refuses to run under activation checkpointing.
"""

from typing import Any

import torch
from torch.nn.functional import gelu

from .._abi import Activation
from .._options import Swiglu


def applied(activation: Swiglu, gate: Any, up: Any) -> Any:
    return _of_gate(activation, gate)[0] * _of_up(activation, up)[0]


def through_activation(activation: Swiglu, sums: list[Any], of_hidden: Any, shares: Any) -> tuple[Any, list[Any], Any]:
    """For rows that count for `shares` [R, 1], where `of_hidden` is the gradient that a share of 1 would give.

    `sums` are the first product's, as one tensor or as gate and up. It returns the hidden values times their shares,
    and the gradients of `sums` and of the shares, all in FP32.
    """
    width, is_joined = of_hidden.shape[1], len(sums) == 1 and activation.has_gate
    runs = (width // activation.interleave, activation.interleave) if activation.interleave else (1, width)
    if is_joined:
        sums = [each.flatten(1) for each in sums[0].unflatten(1, (runs[0], 2, runs[1])).unbind(2)]
    (gate, gate_slope), (up, up_slope) = _of_gate(activation, sums[0].float()), _of_up(activation, sums[-1].float())
    hidden, weighted = gate * up, of_hidden.float() * shares
    of_sums = [weighted * gate_slope * up, weighted * gate * up_slope][-len(sums) :]
    if is_joined:
        of_sums = [torch.stack([each.unflatten(1, runs) for each in of_sums], 2).flatten(1)]
    return hidden * shares, of_sums, (of_hidden * hidden).sum(1, keepdim=True)


def _of_gate(activation: Swiglu, gate: Any) -> tuple[Any, Any]:
    """The gate's factor, and its slope."""
    limit, alpha, held = activation.limit, activation.alpha, gate.clamp(max=activation.limit)

    def silu(value: Any) -> tuple[Any, Any]:
        share = (alpha * value).sigmoid()
        return value * share, share * (1 + alpha * value * (1 - share))

    match activation.kind:
        case Activation.RELU2:
            return 1, 0
        case Activation.SITU:
            soft, share = (gate / alpha).tanh(), gate.sigmoid()
            return alpha * soft * share, share * (1 - soft * soft + alpha * soft * (1 - share))
        case Activation.SILU:
            value, slope = silu(held)
            return value, slope * (gate <= limit)
        case Activation.SILU_THEN_CLAMP:
            value, slope = silu(gate)
            return value.clamp(max=limit), slope * (value <= limit)
        case Activation.GELU | Activation.GELU_TANH:
            form = "none" if activation.kind is Activation.GELU else "tanh"
            return gelu(held, approximate=form), torch.ops.aten.gelu_backward(
                (gate <= limit).float(), held, approximate=form
            )


def _of_up(activation: Swiglu, up: Any) -> tuple[Any, Any]:
    limit, beta = activation.limit, activation.beta
    if activation.kind is Activation.RELU2:
        return up.relu().square(), 2 * up.relu()
    if activation.kind is not Activation.SITU:
        return up.clamp(-limit, limit) + beta, up.abs() <= limit
    return (beta * (up / beta).tanh(), 1 - (up / beta).tanh().square()) if beta else (up, 1)
