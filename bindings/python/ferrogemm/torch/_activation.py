"""The activations in torch's own operations: to recognise a model's, and to differentiate them."""

import functools
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from .._abi import Activation
from .._options import Swiglu


def applied(activation: Swiglu, gate: Any, up: Any) -> Any:
    limit, alpha, beta = activation.limit, activation.alpha, activation.beta
    match activation.kind:
        case Activation.RELU2:
            return up.relu().square()
        case Activation.SITU:
            return alpha * (gate / alpha).tanh() * gate.sigmoid() * (beta * (up / beta).tanh() if beta else up)
        case Activation.SILU:
            of_gate = _silu(gate.clamp(max=limit), alpha)
        case Activation.SILU_THEN_CLAMP:
            of_gate = _silu(gate, alpha).clamp(max=limit)
        case Activation.GELU | Activation.GELU_TANH:
            of_gate = gelu(gate.clamp(max=limit), approximate="none" if activation.kind is Activation.GELU else "tanh")
    return of_gate * (up.clamp(-limit, limit) + beta)


def through_activation(activation: Swiglu, sums: list[Any], of_hidden: Any, shares: Any) -> tuple[Any, Any, Any]:
    """For rows that count for `shares` [R, 1], where `of_hidden` is the gradient that a share of 1 would give.

    `sums` are the first product's, as one tensor or as gate and up. It returns the hidden values times their shares,
    and the gradients of `sums` and of the shares, all in FP32.
    """
    function = functools.partial(applied if len(sums) == 2 else _of_joined, activation)
    hidden, pull_back = torch.func.vjp(function, *(each.float() for each in sums))[:2]
    return hidden * shares, pull_back(of_hidden.float() * shares), (of_hidden * hidden).sum(1, keepdim=True)


def _silu(gate: Any, alpha: float) -> Any:
    return silu(gate) if alpha == 1 else gate * (alpha * gate).sigmoid()


def _of_joined(activation: Swiglu, sums: Any) -> Any:
    if not activation.has_gate:
        return applied(activation, sums, sums)
    width = sums.shape[1] // 2
    runs = (width // activation.interleave, 2, activation.interleave) if activation.interleave else (1, 2, width)
    return applied(activation, *sums.unflatten(1, runs).unbind(2)).flatten(1)
