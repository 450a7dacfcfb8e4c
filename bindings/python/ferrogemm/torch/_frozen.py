"""Gradients through frozen weights of any format. The quantising of tokens counts as the identity."""

from dataclasses import dataclass
from typing import Any

import torch

from ._activation import through_activation
from ._operator import Backward
from ._pieces import activation_from, pieces_named
from ._stages import combine, frozen_product, route


@dataclass(frozen=True)
class _Call:
    """An operator's arguments by name, and the offsets of its rows if it has experts."""

    given: dict[str, Any]
    offsets: Any = None

    @property
    def options(self) -> tuple[list[int], None]:
        """A forced kernel is for the forward product."""
        return self.given["options"], None

    def product(self, rows: Any, name: str, is_backward: bool = False) -> Any:
        weights = pieces_named(self.given, name)
        return frozen_product(torch.float32, rows.bfloat16(), self.offsets, *weights, is_backward, *self.options)

    def through_block(self, prefix: str, rows: Any, of_results: Any, shares: Any, bias: Any = None) -> tuple[Any, Any]:
        """The gradients of the rows and of their shares, which multiply down(activation(gate_up(rows) + bias))."""
        firsts = [prefix + name for name in ("gate_up", "up") if self.given[prefix + name] is not None]
        sums = [self.product(rows, name) for name in firsts]
        if bias is not None:
            sums = [each + own for each, own in zip(sums, bias.chunk(len(sums), -1), strict=True)]
        activation = activation_from(self.given["activation"], self.given["numbers"])
        of_hidden = self.product(of_results, f"{prefix}down", is_backward=True)
        _, of_sums, of_shares = through_activation(activation, sums, of_hidden, shares)
        parts = zip(of_sums, firsts, strict=True)
        return sum(self.product(part, name, is_backward=True) for part, name in parts), of_shares


def by_choice(of_rows: Any, places: Any) -> Any:
    return torch.where(places >= 0, of_rows[places.clamp(min=0), 0], 0)


def _of_linear(gradient: Any, given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    found = {}
    if "a" in wanted:
        of_a = _Call(given).product(gradient, "b", is_backward=True) * given["alpha"]
        found["a"] = of_a.sum_to_size(wanted["a"])
    if "c" in wanted:
        found["c"] = gradient.sum_to_size(wanted["c"])
    if "bias" in wanted:
        found["bias"] = gradient.sum(-2, dtype=torch.float32).sum_to_size(wanted["bias"])
    return found


def _of_mlp(gradient: Any, given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    if "tokens" not in wanted or given["tokens_scales"] is not None:
        return {}
    return {"tokens": _Call(given).through_block("", given["tokens"], gradient, 1, given["gate_up_bias"])[0]}


def _of_moe(gradient: Any, given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    tokens, ids, weights, expert_map = (given[name] for name in ("tokens", "ids", "weights", "expert_map"))
    if wanted.keys().isdisjoint(("tokens", "weights")) or given["tokens_scales"] is not None:
        return {}
    dense, experts = _Call(given), given["down"].shape[0]
    offsets, sources, places, shares = route(experts, ids, weights, expert_map, *dense.options)

    def by_row(bias: Any) -> Any:
        rows = torch.arange(sources.shape[0], device=ids.device)
        return None if bias is None else bias[torch.bucketize(rows, offsets[1:-1], right=True)].float()

    of_results, (bias, down_bias) = gradient[sources], map(by_row, (given["gate_up_bias"], given["down_bias"]))
    of_rows, of_shares = _Call(given, offsets).through_block("", tokens[sources], of_results, shares[:, None], bias)
    if down_bias is not None:
        of_shares = of_shares + (of_results * down_bias).sum(1, keepdim=True)
    of_tokens, of_weights = combine(torch.float32, of_rows, places, *dense.options), by_choice(of_shares, places)

    if given["identity_experts"]:
        first = experts if expert_map is None else expert_map.shape[0]
        is_identity = (ids >= first) & (ids < first + given["identity_experts"])
        of_tokens = of_tokens + gradient * torch.where(is_identity, weights.float(), 0).sum(1, keepdim=True)
        of_weights = torch.where(is_identity, (gradient.float() * tokens).sum(1, keepdim=True), of_weights)
    if given["shared_down"] is not None:
        vector = given["shared_gate"]
        gate = 1 if vector is None else (tokens.float() * vector).sum(1, keepdim=True).sigmoid()
        of_rows, of_gate = dense.through_block("shared_", tokens, gradient, gate)
        of_tokens = of_tokens + of_rows + (0 if vector is None else of_gate * gate * (1 - gate) * vector)
    return {"tokens": of_tokens, "weights": of_weights}


OF_LINEAR = Backward(_of_linear, unread=("a", "c", "bias"))
OF_MLP = Backward(_of_mlp)
OF_MOE = Backward(_of_moe)
