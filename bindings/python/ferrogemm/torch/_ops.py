"""The operators in `torch.ops.ferrogemm` that are the library's operations."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

import ferrogemm

from .._abi import Scoring
from .._options import Options, Router
from .._tensors import Operand
from ._frozen import OF_LINEAR, OF_MLP, OF_MOE
from ._operator import operator
from ._pieces import ACTIVATION, activation_from, operand_from, operands
from ._stages import new_codes


def _new_product(dtype: Any, a: Any, _scales: Any, _form: Any, b: Any, *_: Any) -> Any:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]), dtype=dtype)


def _new_groups(dtype: Any, a: Any, _scales: Any, _form: Any, b: Any, *_: Any) -> Any:
    # An operator's result may not depend on what its memory held before.
    return a.new_zeros((*a.shape[:-1], b.shape[-2]), dtype=dtype)


def _new_codes(values: Any, block_rows: int, block_k: int, *_: Any) -> tuple[Any, Any]:
    return new_codes(values, block_rows, block_k, is_column_major=block_k == 1)[:2]


@operator("Tensor values, int block_rows, int block_k, bool power_of_two_scales", _new_codes, "(Tensor, Tensor)")
def quantize(output: Any, options: Options, values: Any, block_rows: int, block_k: int, power_of_two: bool) -> None:
    ferrogemm.quantize(
        values, Operand(output[0], output[1], block_rows, block_k), power_of_two_scales=power_of_two, options=options
    )


@operator(f"ScalarType dtype, {operands('a', 'b')}, Tensor? c, Tensor? bias, float alpha", _new_product)
def gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    c, bias, alpha = pieces[6:]
    ferrogemm.gemm(
        operand_from(*pieces[:3]), operand_from(*pieces[3:6]), d, c=c, bias=bias, alpha=alpha, options=options
    )


@operator(
    f"ScalarType dtype, Tensor a, {operands('b')}, Tensor? c, Tensor? bias, float alpha, int block_k, "
    "bool power_of_two_scales",
    lambda dtype, a, b, *_: _new_product(dtype, a, None, None, b),
    backward=OF_LINEAR,
)
def linear(d: Any, options: Options, _dtype: Any, a: Any, *pieces: Any) -> None:
    keywords = dict(zip(("c", "bias", "alpha", "block_k", "power_of_two_scales"), pieces[3:], strict=True))
    ferrogemm.linear(a, operand_from(*pieces[:3]), d, options=options, **keywords)


@operator(
    f"ScalarType dtype, {operands('a', 'b')}, Tensor? ids, Tensor? ends, Tensor? offsets, Tensor? sizes, "
    "Tensor? bias, int alignment, int expected_rows",
    _new_groups,
)
def grouped_gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    names = "ids", "ends", "offsets", "sizes", "bias", "alignment", "expected_rows"
    keywords = dict(zip(names, pieces[6:], strict=True))
    ferrogemm.grouped_gemm(operand_from(*pieces[:3]), operand_from(*pieces[3:6]), d, options=options, **keywords)


@operator(f"ScalarType dtype, {operands('a', 'b')}, Tensor counts, int expected_rows", _new_groups)
def masked_gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    counts, rows = pieces[6:]
    ferrogemm.masked_gemm(
        operand_from(*pieces[:3]), operand_from(*pieces[3:6]), d, counts, expected_rows=rows, options=options
    )


_BLOCK = (
    f"ScalarType dtype, {operands('tokens', 'gate_up', 'down', 'up')}, {ACTIVATION}, "
    "Tensor? gate_up_bias, Tensor? down_bias, int block_k, bool power_of_two_scales"
)


def _new_tokens(dtype: Any, tokens: Any, *_: Any) -> Any:
    return tokens.new_empty(tokens.shape, dtype=dtype)


def _keywords(pieces: Iterator[Any], operands: str, others: str) -> dict[str, Any]:
    """Takes the pieces of the arguments that are named, in that order."""
    found: dict[str, Any] = {name: operand_from(*itertools.islice(pieces, 3)) for name in operands.split()}
    return found | {name: next(pieces) for name in others.split()}


def _block_keywords(pieces: Iterator[Any]) -> dict[str, Any]:
    found = _keywords(pieces, "tokens gate_up down up", "") | {
        "activation": activation_from(next(pieces), next(pieces))
    }
    return found | _keywords(pieces, "", "gate_up_bias down_bias block_k power_of_two_scales")


@operator(_BLOCK, _new_tokens, backward=OF_MLP)
def mlp(output: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    ferrogemm.mlp(output=output, options=options, **_block_keywords(iter(pieces)))


@operator(
    f"{_BLOCK}, {operands('shared_gate_up', 'shared_up', 'shared_down')}, Tensor? shared_gate, Tensor? expert_map, "
    "int identity_experts, bool weights_before_down, Tensor ids, Tensor weights",
    _new_tokens,
    backward=OF_MOE,
)
def moe(output: Any, options: Options, _dtype: Any, *given: Any) -> None:
    pieces, others = iter(given), "shared_gate expert_map identity_experts weights_before_down ids weights"
    layer = _block_keywords(pieces) | _keywords(pieces, "shared_gate_up shared_up shared_down", others)
    ferrogemm.moe(output=output, options=options, **layer)


def _new_choices(top_k: int, tokens: Any, _weights: Any, _bias: Any, logits: Any, *_: Any) -> tuple[Any, ...]:
    rows = tokens if logits is None else logits
    return tuple(rows.new_empty((*rows.shape[:1], top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))


@operator(
    "int top_k, Tensor tokens, Tensor? weights, Tensor? bias, Tensor? logits, Tensor? correction_bias, "
    "Tensor? is_padding, int scoring, int groups, int top_groups, bool renormalize, float scale",
    _new_choices,
    "(Tensor, Tensor)",
)
def choose_experts(output: Any, options: Options, _top_k: int, tokens: Any, *pieces: Any) -> None:
    names = "weights bias logits correction_bias is_padding scoring groups top_groups renormalize scale"
    router = _keywords(iter(pieces), "", names)
    router["scoring"] = Scoring(router["scoring"])
    ferrogemm.choose_experts(None if tokens is router["logits"] else tokens, Router(**router), *output, options=options)
