"""The operators in `torch.ops.ferrogemm`. A schema has no structs, so operands and options come in pieces."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import ferrogemm

from .._abi import Activation, Scoring
from .._autograd import raise_no_gradient, refuse_tangents
from .._errors import InvalidArgumentError
from .._options import SWITCHES, Options, Router, Swiglu
from .._tensors import Operand, Packing

_OPTIONS = "int[] options, str? kernel"
_guards = torch.library.Library("ferrogemm", "IMPL")


def operand_pieces(operand: Any) -> tuple[Any, Any, list[int]]:
    if isinstance(operand, Operand):
        return operand.data, operand.scales, [operand.block_rows, operand.block_k, int(operand.packing)]
    data, scales = operand if isinstance(operand, (tuple, list)) else (operand, None)
    return data, scales, [0, 0, 0]


def option_pieces(options: Options) -> tuple[list[int], str | None]:
    return [options.sm_budget, *(int(getattr(options, switch)) for switch in SWITCHES)], options.kernel


def activation_pieces(activation: Swiglu) -> tuple[list[int], list[float]]:
    numbers = activation.limit, activation.alpha, activation.beta
    return [int(activation.kind), activation.interleave], [float(number) for number in numbers]


def activation_from(form: list[int], numbers: list[float]) -> Swiglu:
    return Swiglu(kind=Activation(form[0]), interleave=form[1], limit=numbers[0], alpha=numbers[1], beta=numbers[2])


def _operand(data: Any, scales: Any, form: list[int]) -> Operand | None:
    return None if data is None else Operand(data, scales, form[0], form[1], Packing(form[2]))


@functools.lru_cache(256)
def _options(kernel: str | None, sm_budget: int, *switches: int) -> Options:
    return Options(sm_budget=sm_budget, kernel=kernel, **dict(zip(SWITCHES, map(bool, switches), strict=True)))


def _on_one_device(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """One tensor on the meta device brings a call here, which would return real memory that nothing has written."""
    devices = {each.device for each in given if isinstance(each, torch.Tensor)}
    if len(devices) > 1 and torch.device("meta") in devices:
        raise InvalidArgumentError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}, but need one device")
    return given


# torch.compile traces a backward pass that may never run, so the refusal is an operator too.
_no_gradient = torch.library.custom_op(
    "ferrogemm::no_gradient",
    raise_no_gradient,
    mutates_args=(),
    schema="(Tensor of_output, SymInt[] shape, ScalarType dtype) -> Tensor",
)
_no_gradient.register_fake(lambda of_output, shape, dtype: of_output.new_empty(shape, dtype=dtype))


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(each.shape, each.dtype) if getattr(each, "requires_grad", False) else None for each in inputs]


def _refuse_backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    return tuple(like and _no_gradient(gradients[-1], *like) for like in ctx.inputs)


def _operands(*names: str) -> str:
    return ", ".join(f"Tensor? {name}, Tensor? {name}_scales, int[] {name}_form" for name in names)


def _operator(
    arguments: str, allocate: Callable[..., Any], results: str = "Tensor"
) -> Callable[[Callable[..., Any]], Any]:
    """The decorated function fills what `allocate` makes of the arguments, which is all that tracing needs."""

    def define(fill: Callable[..., Any]) -> Any:
        def run(*given: Any) -> Any:
            *rest, options, kernel = given
            output = allocate(*rest)
            fill(output, _options(kernel, *options), *rest)
            return output

        schema = f"({arguments}, {_OPTIONS}) -> {results}"
        operator = torch.library.custom_op(f"ferrogemm::{fill.__name__}", run, mutates_args=(), schema=schema)
        operator.register_fake(lambda *given: allocate(*_on_one_device(given[:-2])))
        operator.register_autograd(_refuse_backward, setup_context=_note_inputs)
        registered = getattr(torch.ops.ferrogemm, fill.__name__).default

        for key in ("AutogradCPU", "AutogradCUDA"):
            guarded = functools.partial(_without_tangents, torch.library.get_kernel(registered, key))
            _guards.impl(fill.__name__, guarded, key, with_keyset=True)
        return registered

    return define


def _without_tangents(kernel: Any, keys: Any, *given: Any) -> Any:
    """Torch's own kernel would drop them without a word."""
    refuse_tangents(torch, given)
    return kernel.call_boxed(keys, *given)


def _new_product(dtype: Any, a: Any, _scales: Any, _form: Any, b: Any, *_: Any) -> Any:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]), dtype=dtype)


def _new_groups(dtype: Any, a: Any, _scales: Any, _form: Any, b: Any, *_: Any) -> Any:
    # An operator's result may not depend on what its memory held before.
    return a.new_zeros((*a.shape[:-1], b.shape[-2]), dtype=dtype)


def _new_codes(values: Any, block_rows: int, block_k: int, *_: Any) -> tuple[Any, Any]:
    *batch, rows, k = values.shape
    blocks = (rows + block_rows - 1) // block_rows, (k + block_k - 1) // block_k
    scales = values.new_empty((*batch, *blocks), dtype=torch.float32)
    if block_k > 1:
        return values.new_empty(values.shape, dtype=torch.float8_e4m3fn), scales
    # Such scales serve a product that sums over the rows, and TMA needs those in aligned runs.
    pitch = (rows + 15) // 16 * 16
    strides = *[k * pitch] * len(batch), 1, pitch
    return values.new_empty_strided(values.shape, strides, dtype=torch.float8_e4m3fn), scales


@_operator("Tensor values, int block_rows, int block_k, bool power_of_two_scales", _new_codes, "(Tensor, Tensor)")
def quantize(output: Any, options: Options, values: Any, block_rows: int, block_k: int, power_of_two: bool) -> None:
    ferrogemm.quantize(
        values, Operand(output[0], output[1], block_rows, block_k), power_of_two_scales=power_of_two, options=options
    )


@_operator(f"ScalarType dtype, {_operands('a', 'b')}, Tensor? c, Tensor? bias, float alpha", _new_product)
def gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    c, bias, alpha = pieces[6:]
    ferrogemm.gemm(_operand(*pieces[:3]), _operand(*pieces[3:6]), d, c=c, bias=bias, alpha=alpha, options=options)


@_operator(
    f"ScalarType dtype, Tensor a, {_operands('b')}, Tensor? c, Tensor? bias, float alpha, int block_k, "
    "bool power_of_two_scales",
    lambda dtype, a, b, *_: _new_product(dtype, a, None, None, b),
)
def linear(d: Any, options: Options, _dtype: Any, a: Any, *pieces: Any) -> None:
    keywords = dict(zip(("c", "bias", "alpha", "block_k", "power_of_two_scales"), pieces[3:], strict=True))
    ferrogemm.linear(a, _operand(*pieces[:3]), d, options=options, **keywords)


@_operator(
    f"ScalarType dtype, {_operands('a', 'b')}, Tensor? ids, Tensor? ends, Tensor? offsets, Tensor? sizes, "
    "Tensor? bias, int alignment, int expected_rows",
    _new_groups,
)
def grouped_gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    names = "ids", "ends", "offsets", "sizes", "bias", "alignment", "expected_rows"
    keywords = dict(zip(names, pieces[6:], strict=True))
    ferrogemm.grouped_gemm(_operand(*pieces[:3]), _operand(*pieces[3:6]), d, options=options, **keywords)


@_operator(f"ScalarType dtype, {_operands('a', 'b')}, Tensor counts, int expected_rows", _new_groups)
def masked_gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    counts, rows = pieces[6:]
    ferrogemm.masked_gemm(_operand(*pieces[:3]), _operand(*pieces[3:6]), d, counts, expected_rows=rows, options=options)


_BLOCK = (
    f"ScalarType dtype, {_operands('tokens', 'gate_up', 'down', 'up')}, int[] activation, float[] numbers, "
    "Tensor? gate_up_bias, Tensor? down_bias, int block_k, bool power_of_two_scales"
)


def _new_tokens(dtype: Any, tokens: Any, *_: Any) -> Any:
    return tokens.new_empty(tokens.shape, dtype=dtype)


def _keywords(pieces: Iterator[Any], operands: str, others: str) -> dict[str, Any]:
    """Takes the pieces of the arguments that are named, in that order."""
    found: dict[str, Any] = {name: _operand(*itertools.islice(pieces, 3)) for name in operands.split()}
    return found | {name: next(pieces) for name in others.split()}


def _block_keywords(pieces: Iterator[Any]) -> dict[str, Any]:
    found = _keywords(pieces, "tokens gate_up down up", "") | {
        "activation": activation_from(next(pieces), next(pieces))
    }
    return found | _keywords(pieces, "", "gate_up_bias down_bias block_k power_of_two_scales")


@_operator(_BLOCK, _new_tokens)
def mlp(output: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    ferrogemm.mlp(output=output, options=options, **_block_keywords(iter(pieces)))


@_operator(
    f"{_BLOCK}, {_operands('shared_gate_up', 'shared_up', 'shared_down')}, Tensor? shared_gate, Tensor? expert_map, "
    "int identity_experts, bool weights_before_down, Tensor ids, Tensor weights",
    _new_tokens,
)
def moe(output: Any, options: Options, _dtype: Any, *given: Any) -> None:
    pieces, others = iter(given), "shared_gate expert_map identity_experts weights_before_down ids weights"
    layer = _block_keywords(pieces) | _keywords(pieces, "shared_gate_up shared_up shared_down", others)
    ferrogemm.moe(output=output, options=options, **layer)


def _new_choices(top_k: int, tokens: Any, _weights: Any, _bias: Any, logits: Any, *_: Any) -> tuple[Any, ...]:
    rows = tokens if logits is None else logits
    return tuple(rows.new_empty((*rows.shape[:1], top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))


@_operator(
    "int top_k, Tensor? tokens, Tensor? weights, Tensor? bias, Tensor? logits, Tensor? correction_bias, "
    "Tensor? is_padding, int scoring, int groups, int top_groups, bool renormalize, float scale",
    _new_choices,
    "(Tensor, Tensor)",
)
def choose_experts(output: Any, options: Options, _top_k: int, tokens: Any, *pieces: Any) -> None:
    names = "weights bias logits correction_bias is_padding scoring groups top_groups renormalize scale"
    router = _keywords(iter(pieces), "", names)
    router["scoring"] = Scoring(router["scoring"])
    ferrogemm.choose_experts(tokens, Router(**router), *output, options=options)
