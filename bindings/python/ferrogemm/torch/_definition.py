"""What a model's own experts compute. transformers' FP8 class guesses that from the config, and can guess wrong."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import UnsupportedError
from .._options import Swiglu
from ._probe import activation_of

_PROBE_WIDTH = 4


@dataclass(frozen=True)
class Definition:
    """The experts are down(activate(up(x))), where up gives gate and up values side by side if there is a gate."""

    activate: Callable[[Any], Any]
    #: The same function, if `moe` can fuse it.
    swiglu: Swiglu | None


def define(name: str, experts: Any) -> Definition:
    """Tries the module's own code on small weights, and refuses experts of any other form. Its weights are not read."""
    refusal = f"ferrogemm cannot run {name}, a {type(experts).__name__}, in FP8"
    weights = dict(experts.named_parameters())
    first = "gate_up_proj" if "gate_up_proj" in weights else "up_proj"
    is_plain = getattr(experts, "is_concatenated", True) and not getattr(experts, "is_transposed", False)
    if (
        weights.keys() != {first, "down_proj"}
        or not is_plain
        or not _shapes_agree(weights[first], weights["down_proj"])
    ):
        raise UnsupportedError(
            f"{refusal}: it must have gate_up_proj [E, 2I, H], gate first, or up_proj [E, I, H]; "
            "down_proj [E, H, I]; and no bias or other experts"
        )
    shell = copy.copy(experts)
    shell._parameters = {}
    # Each is a method or a module, so that a model can still be copied and pickled.
    activate = shell.act_fn if first == "up_proj" else getattr(shell, "_apply_gate", None) or _Gated(shell.act_fn)
    try:
        agrees = _forward_agrees(shell, first, len(weights[first]), activate)
    except Exception as error:
        raise UnsupportedError(f"{refusal}: it does not take tokens, their experts and their weights") from error
    if not agrees:
        raise UnsupportedError(f"{refusal}: it is not a weighted sum of down(activation(up(token)))")
    return definition_of(shell, activate, first == "gate_up_proj")


def definition_of(experts: Any, activate: Callable[[Any], Any], has_gate: bool) -> Definition:
    return Definition(activate, activation_of(activate, experts, *experts.children(), has_gate=has_gate))


@dataclass(frozen=True)
class _Gated:
    act_fn: Callable[[Any], Any]

    def __call__(self, gate_up: Any) -> Any:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up


def _shapes_agree(first: Any, down: Any) -> bool:
    return bool(first.dim() == down.dim() == 3 and (len(first), first.shape[2]) == down.shape[:2])


def _forward_agrees(shell: Any, first: str, count: int, activate: Callable[[Any], Any]) -> bool:
    generator, probe = torch.Generator().manual_seed(0), copy.copy(shell)

    def random(*shape: int) -> Any:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    up, down = random(count, _PROBE_WIDTH * (1 + (first == "gate_up_proj")), 3), random(count, 3, _PROBE_WIDTH)
    probe._parameters = {first: up, "down_proj": down}
    # The first experts and the last, where any of another kind would be.
    chosen = torch.tensor([0, 1, -2, -1], device="cpu").repeat(4) % count
    tokens = random(len(chosen), 3) * torch.logspace(-1, 3, len(chosen), dtype=torch.float32, device="cpu")[:, None]
    shares = random(len(chosen), 1)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        own = inspect.unwrap(type(probe).forward)(probe, tokens, chosen[:, None], shares)
        hidden = activate(torch.einsum("tnk,tk->tn", up[chosen], tokens))
        ours = shares * torch.einsum("tnk,tk->tn", down[chosen], hidden)
    return bool(((own - ours).norm(dim=1) <= 1e-3 * ours.norm(dim=1) + 1e-6).all())
