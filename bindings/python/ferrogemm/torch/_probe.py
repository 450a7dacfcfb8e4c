"""Finds out what a framework's own module computes, by running its code on a few values."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._abi import Activation
from .._options import Swiglu
from ._activation import applied

# Far past any clamp, and close enough to tell one limit from another.
_VALUES = [sign * 1.5**power for sign in (1, -1) for power in range(-6, 24)]
_DOWN = -3.0


def activation_of(activate: Callable[[Any], Any], *owners: Any, has_gate: bool = True) -> Swiglu | None:
    """`activate` takes gate and up values side by side. The settings of its owners only suggest the candidates."""
    values = torch.tensor(_VALUES, dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(values, values).split(1, dim=1)
    own = activate(torch.cat([gate, up], 1) if has_gate else gate.clone())
    for candidate in _candidates(owners) if has_gate else [Swiglu(kind=Activation.RELU2)]:
        expected = applied(candidate, gate, up if has_gate else gate)
        # Ways of working out a GELU differ in its far tail.
        if (
            own.shape == expected.shape
            and ((own - expected).abs() <= 1e-4 * expected.abs() + 2e-6 * (1 + up.abs())).all()
        ):
            return candidate
    return None


def activation_of_mlp(mlp: Any, stand_ins: dict[str, Any], factor: Callable[[Any], Any] = lambda _: 1) -> Swiglu | None:
    """If its forward is down(activation(first(x))) · factor(x). The stand-ins take x for gate and up values."""
    shell = copy.copy(mlp)
    vars(shell).update(stand_ins, training=False)

    def activate(x: Any) -> Any:
        return type(mlp).forward(shell, x.clone()) / factor(x) / _DOWN

    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            return activation_of(activate, mlp, *mlp.children())
    except Exception:  # it is some other module
        return None


def down_stand_in(hidden: Any) -> Any:
    """Not the identity, so that an activation after it shows."""
    return _DOWN * hidden


def _candidates(owners: tuple[Any, ...]) -> Iterator[Swiglu]:
    def settings(*names: str) -> list[float]:
        found = (getattr(owner, name, None) for owner in owners for name in names)
        return [float(value) for value in found if isinstance(value, (int, float)) and value > 0]

    limits, alphas = [math.inf, *settings("limit", "swiglu_limit")], [1.0, *settings("alpha", "swiglu_alpha")]
    for limit, beta in itertools.product(limits, (0.0, 1.0)):
        for kind, alpha in itertools.product((Activation.SILU, Activation.SILU_THEN_CLAMP), alphas):
            yield Swiglu(kind=kind, limit=limit, alpha=alpha, beta=beta)
        yield from (Swiglu(kind=kind, limit=limit, beta=beta) for kind in (Activation.GELU, Activation.GELU_TANH))
    for alpha, beta in itertools.product(
        settings("beta", "situ_beta"), [0.0, *settings("linear_beta", "situ_linear_beta")]
    ):
        yield Swiglu(kind=Activation.SITU, alpha=alpha, beta=beta)
