"""A mixture-of-experts layer that trains."""

import math
from typing import Any

import torch

import ferrogemm

from .._errors import InvalidArgumentError, UnsupportedError
from .._options import DEFAULT_OPTIONS, SILU, Options, Swiglu
from . import _stages as stages
from ._exchange import check_capacity, expert_map_of, gather_choices, gather_rows, sum_rows
from ._experts_backward import gradients
from ._functions import as_rows, autocast, quantize
from ._operator import Backward, operator, refuse_second_derivative
from ._pieces import ACTIVATION, activation_from, activation_pieces, option_pieces
from ._stages import BLOCK


class Experts(torch.nn.Module):
    """`moe` with parameters, and with gradients for them, for the tokens and for the routing weights.

    The parameters are `gate_up_proj` [E, 2I, H], or `up_proj` [E, I, H] if the activation has no gate, and `down_proj`
    [E, H, I]. They keep their type. Products are BF16. With `fp8`, the forward ones are FP8, and where it is
    quicker those for the tokens' gradient.
    """

    #: `ferrogemm.distributed.ExpertParallel` sets it.
    capacity: int | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Swiglu = SILU,
        fp8: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        sizes = num_experts, hidden_size, intermediate_size
        if not all(isinstance(size, int) and size > 0 for size in sizes) or intermediate_size % (
            activation.interleave or 1
        ):
            raise InvalidArgumentError(
                f"the sizes are {sizes}, but must be positive, and any interleave must divide the last"
            )
        self.activation, self.fp8 = activation, fp8
        first = (1 + activation.has_gate) * intermediate_size, hidden_size
        for name, shape in (self._first_name, first), ("down_proj", (hidden_size, intermediate_size)):
            setattr(self, name, torch.nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype)))
        self.reset_parameters()

    @property
    def _first_name(self) -> str:
        return "gate_up_proj" if self.activation.has_gate else "up_proj"

    def reset_parameters(self) -> None:
        """Each matrix starts as that of a `torch.nn.Linear` does."""
        for weights in self.parameters(recurse=False):
            bound = 1 / math.sqrt(weights.shape[2])
            torch.nn.init.uniform_(weights, -bound, bound)

    def extra_repr(self) -> str:
        return ", ".join([*map(str, self.down_proj.shape), f"fp8={self.fp8}"])

    def forward(self, tokens: Any, ids: Any, weights: Any) -> Any:
        """It takes [..., H] and twice [..., top_k]. The output has the tokens' type, or autocast's."""
        _check_inputs(tokens, ids, weights, self.down_proj.shape[1])
        rows, choices = as_rows(autocast(tokens)), (as_rows(ids), as_rows(weights))
        matrices = getattr(self, self._first_name), self.down_proj
        if self.capacity is not None:
            return self._across_ranks(self.capacity, rows, *choices, matrices).view(tokens.shape)
        if any(hasattr(each, "device_mesh") for each in (rows, *matrices)):
            raise UnsupportedError("Experts takes DTensors only as ferrogemm.distributed.ExpertParallel makes them")
        return self._run(rows.dtype, rows, *choices, None, *matrices).view(tokens.shape)

    def _across_ranks(self, capacity: int, tokens: Any, ids: Any, weights: Any, matrices: tuple[Any, Any]) -> Any:
        check_capacity(capacity, tokens.shape[0])
        group, (first, down) = matrices[0].device_mesh.get_group(), (each.to_local() for each in matrices)
        everyones = _Dispatch.apply(tokens, ids, weights, capacity, group, self.fp8)
        # One rank's sum may pass FP16's range where the total does not.
        dtype = tokens.dtype if tokens.dtype == torch.bfloat16 else torch.float32
        sums = self._run(dtype, *everyones, expert_map_of(down.shape[0], group, down.device), first, down)
        return _Return.apply(sums, tokens.shape[0], capacity, group).to(tokens.dtype)

    def _run(self, *arguments: Any) -> Any:
        return experts(*arguments, *activation_pieces(self.activation), self.fp8, *option_pieces(DEFAULT_OPTIONS))[0]


def _check_inputs(tokens: Any, ids: Any, weights: Any, width: int) -> None:
    if (
        tokens.shape[-1:] != (width,)
        or ids.dim() != tokens.dim()
        or ids.shape[:-1] != tokens.shape[:-1]
        or weights.shape != ids.shape
    ):
        shapes = ", ".join(str(list(each.shape)) for each in (tokens, ids, weights))
        raise InvalidArgumentError(
            f"tokens, ids and weights are {shapes}, but must be [..., {width}] and twice [..., top_k]"
        )
    if not (tokens.is_floating_point() and weights.is_floating_point()) or ids.dtype not in (torch.int32, torch.int64):
        types = ", ".join(str(each.dtype) for each in (tokens, ids, weights))
        raise InvalidArgumentError(
            f"tokens, ids and weights are {types}, but must be floats, int32 or int64, and floats"
        )


def _new_results(dtype: Any, tokens: Any, ids: Any, _weights: Any, _map: Any, first: Any, *_: Any) -> tuple[Any, Any]:
    return tokens.new_empty(tokens.shape, dtype=dtype), tokens.new_empty(
        (ids.numel(), first.shape[1]), dtype=torch.bfloat16
    )


@operator(
    "ScalarType dtype, Tensor tokens, Tensor ids, Tensor weights, Tensor? expert_map, Tensor first, Tensor down, "
    f"{ACTIVATION}, bool fp8",
    _new_results,
    "(Tensor, Tensor)",
    Backward(gradients, results=["sums"]),
)
def experts(results: Any, options: Options, _dtype: Any, tokens: Any, *given: Any) -> None:
    """The layer's output, and the first product's."""
    (output, sums), (ids, weights, expert_map, first, down, form, numbers, fp8) = results, given
    offsets, sources, places, _ = stages.fill_routing(
        stages.new_routing(len(down), ids), (ids, weights, expert_map), options
    )

    def multiply(rows: Any, matrices: Any, d: Any) -> Any:
        room = stages.new_codes(matrices, BLOCK, BLOCK) if fp8 else None
        b = matrices.bfloat16() if room is None else ferrogemm.quantize(matrices, room, options=options)
        # With a map, only this rank's share of the rows is live.
        expected_rows = len(sources) // (len(down) if expert_map is None else len(expert_map)) + 1
        return ferrogemm.grouped_gemm(rows, b, d, offsets=offsets, expected_rows=expected_rows, options=options)

    def new_rows(width: int) -> Any:
        like = sums[:, :1].expand(-1, width)
        return stages.new_codes(like, 1, BLOCK) if fp8 else like.new_empty(like.shape)

    with torch.no_grad():
        rows, hidden = new_rows(tokens.shape[1]), new_rows(down.shape[2])
        ferrogemm.moe_gather(
            stages.token_codes(tokens, options) if fp8 else tokens.bfloat16(), sources, rows, options=options
        )
        multiply(rows, first, sums)
        ferrogemm.activate(sums, hidden, offsets=offsets, activation=activation_from(form, numbers), options=options)
        by_rows = multiply(hidden, down, sums.new_empty(len(sums), down.shape[1]))
        ferrogemm.moe_combine(by_rows, places, output, weights=weights, options=options)


class _Dispatch(torch.autograd.Function):
    """Gives every rank all the tokens, with the values that the layer would round them to."""

    @staticmethod
    def forward(ctx: Any, tokens: Any, ids: Any, weights: Any, capacity: int, group: Any, fp8: bool) -> tuple[Any, ...]:
        ctx.count, ctx.group = tokens.shape[0], group
        parts = quantize(tokens, power_of_two_scales=True)[:2] if fp8 else [tokens.bfloat16()]
        ids, weights, tokens, *scales = gather_choices(ids, [weights.float(), *parts], capacity, group)
        if fp8:
            tokens = (tokens.float() * scales[0].repeat_interleave(BLOCK, 1)[:, : tokens.shape[1]]).bfloat16()
        # When compiled, a result that is the same tensor as an earlier value would get no gradient.
        return tokens.clone(), ids, weights.clone()

    @staticmethod
    def backward(ctx: Any, of_tokens: Any, _of_ids: Any, of_weights: Any) -> tuple[Any, ...]:
        refuse_second_derivative()
        of_tokens, of_weights = (sum_rows(each, ctx.count, ctx.group) for each in (of_tokens, of_weights))
        return of_tokens, None, of_weights, None, None, None


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Any, count: int, capacity: int, group: Any) -> Any:
        ctx.capacity, ctx.group = capacity, group
        return sum_rows(sums, count, group)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        refuse_second_derivative()
        return gather_rows([gradient.bfloat16()], ctx.capacity, ctx.group)[0], None, None, None
