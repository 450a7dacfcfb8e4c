"""Each is its namesake in `ferrogemm` on torch tensors, and returns the output.

`dtype` is the output's. It defaults to that of the first argument, or to BF16 if that is quantised.
"""

import math
from typing import Any

import torch

from .._errors import InvalidArgumentError
from .._options import DEFAULT_OPTIONS, SILU, Options, Router, Swiglu
from .._tensors import Operand, Packing
from . import _ops
from ._pieces import activation_pieces, operand_pieces, option_pieces


def quantize(
    values: Any,
    block: tuple[int, int] = (1, 128),
    *,
    power_of_two_scales: bool = False,
    options: Options = DEFAULT_OPTIONS,
) -> Operand:
    """E4M3 data with an FP32 scale for each `block` of rows and columns. Weights usually take (128, 128).

    With blocks of one column the data is column-major, ready for a product that sums over the rows.
    """
    if values.dim() < 2 or len(block) != 2 or min(block) < 1:
        raise InvalidArgumentError(
            f"values has {values.dim()} axes and block is {block}, but it takes a matrix and two sizes"
        )
    data, scales = _ops.quantize(values, *block, power_of_two_scales, *option_pieces(options))
    return Operand(data, scales, *block, Packing.SCALES_ON_GRID if tuple(block) == (1, 128) else Packing.PLAIN)


def gemm(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """alpha · A·Bᵀ + bias + C."""
    return _ops.gemm(*_product_pieces(dtype, a, b), c, bias, float(alpha), *option_pieces(options))


def linear(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weight_only: bool = False,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """alpha · quantise(A)·Bᵀ + bias + C. Unless `b` has a batch axis, `a` and `c` may have any axes in front."""
    weights, front = _matrix_pieces("b", b), a.shape[:-1]
    if flattens := a.dim() != 2 and weights[0].dim() == 2:
        a, c = as_rows(a), None if c is None else as_rows(c.expand(*front, -1))
    rounding = block_k, power_of_two_scales, weight_only
    d = _ops.linear(dtype or a.dtype, a, *weights, c, bias, float(alpha), *rounding, *option_pieces(options))
    return d.view(*front, d.shape[-1]) if flattens else d


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    ids: Any = None,
    ends: Any = None,
    offsets: Any = None,
    sizes: Any = None,
    alignment: int = 0,
    expected_rows: int = 0,
    bias: Any = None,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """[M, N], with zeros in the dead rows."""
    groups = ids, ends, offsets, sizes, bias, alignment, expected_rows
    return _ops.grouped_gemm(*_product_pieces(dtype, a, b), *groups, *option_pieces(options))


def masked_gemm(
    a: Any,
    b: Any,
    counts: Any,
    *,
    expected_rows: int = 0,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """[G, capacity, N], with zeros in the dead rows."""
    return _ops.masked_gemm(*_product_pieces(dtype, a, b), counts, expected_rows, *option_pieces(options))


def moe(
    tokens: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    *,
    activation: Swiglu = SILU,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    up: Any = None,
    expert_map: Any = None,
    identity_experts: int = 0,
    shared_gate_up: Any = None,
    shared_up: Any = None,
    shared_down: Any = None,
    shared_gate: Any = None,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weight_only: bool = False,
    weights_before_down: bool = False,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """[T, H]. `choose_experts` is its router."""
    block = _block_pieces(dtype, (tokens, gate_up, down, up), activation)
    shared = *operand_pieces(shared_gate_up), *operand_pieces(shared_up), *operand_pieces(shared_down), shared_gate
    layer = gate_up_bias, down_bias, block_k, power_of_two_scales, weight_only, *shared, expert_map, identity_experts
    return _ops.moe(*block, *layer, weights_before_down, ids, weights, *option_pieces(options))


def mlp(
    tokens: Any,
    gate_up: Any,
    down: Any,
    *,
    up: Any = None,
    activation: Swiglu = SILU,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weight_only: bool = False,
    dtype: Any = None,
    options: Options = DEFAULT_OPTIONS,
) -> Any:
    """Tokens that are not quantised may have any axes before H."""
    flattens = isinstance(tokens, torch.Tensor) and tokens.dim() != 2
    block = _block_pieces(dtype, (as_rows(tokens) if flattens else tokens, gate_up, down, up), activation)
    rounding = block_k, power_of_two_scales, weight_only
    output = _ops.mlp(*block, gate_up_bias, down_bias, *rounding, *option_pieces(options))
    return output.view(tokens.shape) if flattens else output


def choose_experts(tokens: Any, router: Router, top_k: int, *, options: Options = DEFAULT_OPTIONS) -> tuple[Any, Any]:
    """The ids in int32 and the weights in FP32, both [T, top_k]."""
    if not isinstance(tokens if router.logits is None else router.logits, torch.Tensor) or top_k < 0:
        raise InvalidArgumentError(
            f"it takes tokens or the router's logits as a torch tensor, and a count for top_k, which is {top_k}"
        )
    tensors = router.weights, router.bias, router.logits, router.correction_bias, router.is_padding
    settings = int(router.scoring), router.groups, router.top_groups, router.renormalize, float(router.scale)
    ids, weights = _ops.choose_experts(
        top_k, router.logits if tokens is None else tokens, *tensors, *settings, *option_pieces(options)
    )
    return ids, weights


def autocast(tensor: Any) -> Any:
    is_on = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if is_on else tensor


def as_rows(tensor: Any) -> Any:
    """`reshape(-1, K)` has no meaning for an empty tensor."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _matrix_pieces(name: str, operand: Any) -> tuple[Any, ...]:
    pieces = operand_pieces(operand)
    if not isinstance(pieces[0], torch.Tensor) or pieces[0].dim() < 2:
        raise InvalidArgumentError(f"{name} must be a torch tensor of 2 or 3 axes, alone or with its scales")
    return pieces


def _product_pieces(dtype: Any, a: Any, b: Any) -> tuple[Any, ...]:
    pieces = *_matrix_pieces("a", a), *_matrix_pieces("b", b)
    return dtype or _output_type(*pieces[:2]), *pieces


def _block_pieces(dtype: Any, operands: tuple[Any, ...], activation: Swiglu) -> tuple[Any, ...]:
    pieces = [piece for operand in operands for piece in operand_pieces(operand)]
    return dtype or _output_type(*pieces[:2]), *pieces, *activation_pieces(activation)


def _output_type(data: Any, scales: Any) -> Any:
    return data.dtype if scales is None else torch.bfloat16
