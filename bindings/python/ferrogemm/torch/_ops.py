"""The operators in `torch.ops.ferrogemm` that are the library's operations."""

from collections.abc import Iterator
from typing import Any

import torch

import ferrogemm

from .._abi import Scoring
from .._options import Options, Router
from .._tensors import Operand
from ._frozen import OF_LINEAR, OF_MLP, OF_MOE
from ._operator import operator
from ._pieces import ACTIVATION, PARTS, activation_from, keywords_from, matrix_shape, operands
from ._stages import new_codes

_TOKENS = "int block_k, bool power_of_two_scales, bool weight_only"


def _rows_of(data: Any, _scales: Any, _zero_points: Any, _global_scales: Any, form: list[int], *_: Any) -> int:
    return matrix_shape(data, form)[0]


def _new_linear(dtype: Any, a: Any, *b: Any) -> Any:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b[0].shape[:-2]), a.shape[-2], _rows_of(*b)), dtype=dtype)


def _new_product(dtype: Any, a: Any, *rest: Any) -> Any:
    return _new_linear(dtype, a, *rest[len(PARTS) :])


def _new_groups(dtype: Any, a: Any, *rest: Any) -> Any:
    # An operator's result may not depend on what its memory held before.
    return a.new_zeros((*a.shape[:-1], _rows_of(*rest[len(PARTS) :])), dtype=dtype)


def _new_codes(values: Any, block_rows: int, block_k: int, *_: Any) -> tuple[Any, Any]:
    return new_codes(values, block_rows, block_k, is_column_major=block_k == 1)[:2]


@operator("Tensor values, int block_rows, int block_k, bool power_of_two_scales", _new_codes, "(Tensor, Tensor)")
def quantize(output: Any, options: Options, values: Any, block_rows: int, block_k: int, power_of_two: bool) -> None:
    ferrogemm.quantize(
        values, Operand(output[0], output[1], block_rows, block_k), power_of_two_scales=power_of_two, options=options
    )


@operator(f"ScalarType dtype, {operands('a', 'b')}, Tensor? c, Tensor? bias, float alpha", _new_product)
def gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    ferrogemm.gemm(d=d, options=options, **keywords_from(iter(pieces), "a b", "c bias alpha"))


@operator(
    f"ScalarType dtype, Tensor a, {operands('b')}, Tensor? c, Tensor? bias, float alpha, {_TOKENS}",
    _new_linear,
    backward=OF_LINEAR,
)
def linear(d: Any, options: Options, _dtype: Any, a: Any, *pieces: Any) -> None:
    keywords = keywords_from(iter(pieces), "b", "c bias alpha block_k power_of_two_scales weight_only")
    ferrogemm.linear(a, d=d, options=options, **keywords)


@operator(
    f"ScalarType dtype, {operands('a', 'b')}, Tensor? ids, Tensor? ends, Tensor? offsets, Tensor? sizes, "
    "Tensor? bias, int alignment, int expected_rows",
    _new_groups,
)
def grouped_gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    keywords = keywords_from(iter(pieces), "a b", "ids ends offsets sizes bias alignment expected_rows")
    ferrogemm.grouped_gemm(d=d, options=options, **keywords)


@operator(f"ScalarType dtype, {operands('a', 'b')}, Tensor counts, int expected_rows", _new_groups)
def masked_gemm(d: Any, options: Options, _dtype: Any, *pieces: Any) -> None:
    ferrogemm.masked_gemm(d=d, options=options, **keywords_from(iter(pieces), "a b", "counts expected_rows"))


_BLOCK = (
    f"ScalarType dtype, {operands('tokens', 'gate_up', 'down', 'up')}, {ACTIVATION}, "
    f"Tensor? gate_up_bias, Tensor? down_bias, {_TOKENS}"
)


def _new_tokens(dtype: Any, tokens: Any, *_: Any) -> Any:
    return tokens.new_empty(tokens.shape, dtype=dtype)


def _block_keywords(pieces: Iterator[Any]) -> dict[str, Any]:
    found = keywords_from(pieces, "tokens gate_up down up") | {
        "activation": activation_from(next(pieces), next(pieces))
    }
    return found | keywords_from(pieces, "", "gate_up_bias down_bias block_k power_of_two_scales weight_only")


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
    layer = _block_keywords(pieces) | keywords_from(pieces, "shared_gate_up shared_up shared_down", others)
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
    router = keywords_from(iter(pieces), "", names)
    router["scoring"] = Scoring(router["scoring"])
    ferrogemm.choose_experts(None if tokens is router["logits"] else tokens, Router(**router), *output, options=options)
