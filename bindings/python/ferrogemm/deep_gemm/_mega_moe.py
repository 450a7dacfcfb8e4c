"""DeepGEMM's Mega MoE calls, on `ferrogemm.distributed`.

The buffer is ordinary memory. `fast_math` and `base` change nothing.
"""

import contextlib
import math
from typing import Any

from .._abi import Activation
from .._casts import dequantize, quantize
from .._errors import InvalidArgumentError, UnsupportedError
from .._moe import mlp
from .._options import Swiglu
from .._tensors import Operand
from . import _settings
from ._mega_weights import INTERLEAVE, operand_of, transform_fp8_block_sf_for_sm90_mega_moe
from ._operands import Recipe
from .utils._torch import torch
from .utils.math import align, ceil_div

_TOKEN_TYPES = {"fp8xfp4": "float8_e4m3fn", "fp8xfp8": "float8_e4m3fn", "bf16xbf16": "bfloat16"}
_ACTIVATIONS = {
    "swiglu": Activation.SILU,
    "swiglustep": Activation.SILU_THEN_CLAMP,
    "situ": Activation.SITU,
    "relu2": Activation.RELU2,
}
_BLOCK_M, _ALIGNMENT = 128, 256


class SymmBuffer:
    """The caller fills the first rows of `x`, `topk_idx`, `topk_weights` and, for FP8, `x_sf`.

    That has an FP32 scale for each 128 values; or on a B200, as in DeepGEMM, packed UE8M0 for each 32. Shared experts
    read the same, so `shared_l1_acts_sf` may be written, but is not read.
    """

    def __init__(
        self,
        group: Any,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_shared_experts: int = 0,
        mma_type: str = "fp8xfp4",
        activation: str = "swiglu",
        base: Any = None,
    ) -> None:
        _activation(activation)
        if mma_type not in _TOKEN_TYPES:
            raise UnsupportedError(f"mma_type is {mma_type!r}, but must be one of {list(_TOKEN_TYPES)}")
        if num_experts % group.size():
            raise InvalidArgumentError(f"num_experts is {num_experts}, but the {group.size()} ranks need equal shares")
        self.group, self.num_experts, self.num_topk = group, num_experts, num_topk
        self.num_max_tokens_per_rank, self.hidden = num_max_tokens_per_rank, hidden
        self.intermediate_hidden, self.num_shared_experts = intermediate_hidden, num_shared_experts
        from ..distributed import _device_of  # noqa: PLC0415 (it imports torch)

        device, rows, blocks = _device_of(group), num_max_tokens_per_rank, ceil_div(hidden, 128)
        parts = [((rows, hidden), getattr(torch, _TOKEN_TYPES[mma_type]))]
        parts += [((rows, num_topk), torch.int64), ((rows, num_topk), torch.float32)]
        if mma_type.startswith("fp8"):
            scales = torch.int32 if device == "cuda" and torch.cuda.get_device_capability()[0] == 10 else torch.float32
            parts += [((rows, blocks), scales), ((blocks, align(rows, _BLOCK_M)), scales)]
        sizes = [align(math.prod(shape) * dtype.itemsize, _ALIGNMENT) for shape, dtype in parts]
        self.mma_type, self.buffer = mma_type, torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.x, self.topk_idx, self.topk_weights, *of_fp8 = (
            memory.view(dtype)[: math.prod(shape)].view(shape)
            for memory, (shape, dtype) in zip(self.buffer.split(sizes), parts, strict=True)
        )
        self.x_sf: Any = of_fp8[0] if of_fp8 else None
        self.shared_l1_acts_sf: Any = of_fp8[1].T if of_fp8 else None

    def destroy(self) -> None:
        self.group = self.buffer = self.x = self.x_sf = self.shared_l1_acts_sf = None
        self.topk_idx = self.topk_weights = None


def get_symm_buffer_for_mega_moe(
    group: Any,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    num_shared_experts: int = 0,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
    base: Any = None,
) -> SymmBuffer:
    if type(num_shared_experts) is not int:
        raise InvalidArgumentError(f"num_shared_experts is {num_shared_experts!r}; pass use_fp8_dispatch by keyword")
    if use_fp8_dispatch not in (None, mma_type.startswith("fp8")):
        raise InvalidArgumentError(f"use_fp8_dispatch is {use_fp8_dispatch}, but mma_type is {mma_type!r}")
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_shared_experts
    return SymmBuffer(group, *sizes, mma_type, activation)


def get_block_m_for_mega_moe(
    num_ranks: int, num_experts: int, num_max_tokens_per_rank: int, num_tokens: int, num_topk: int, mma_type: str
) -> int:
    """It only lays out `shared_l1_acts_sf`."""
    return _BLOCK_M


def fp8_fp4_mega_moe(
    y: Any,
    l1_weights: Any,
    l2_weights: Any,
    sym_buffer: SymmBuffer,
    shared_l1_weights: Any = None,
    shared_l2_weights: Any = None,
    cumulative_local_expert_recv_stats: Any = None,
    recipe: Recipe = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    num_tokens_for_block_m: int | None = None,
) -> None:
    """Writes `y` from as many of the buffer's tokens as it has rows."""
    from ..distributed import _refusing_together, expert_parallel_moe  # noqa: PLC0415 (it imports torch)

    if (group := sym_buffer.group) is None:
        raise InvalidArgumentError("sym_buffer has been destroyed")
    if group.size() == 1:
        capacity: int | None = max(len(y), 1)
    elif sym_buffer.x.is_cuda and torch.cuda.is_current_stream_capturing():
        # Counting what travels would wait for the device. vLLM's graphs have that many tokens on every rank.
        capacity = num_tokens_for_block_m or len(sym_buffer.x)
    else:
        capacity = None
    with _refusing_together(group) if capacity is None else contextlib.nullcontext():
        form, tokens = (
            _activation(activation, activation_clamp, activation_alpha, activation_beta),
            _tokens(sym_buffer, len(y), recipe),
        )
        gate_up, down = operand_of(l1_weights, form.has_gate), operand_of(l2_weights, False)
        if len(gate_up.data) * group.size() != sym_buffer.num_experts:
            raise InvalidArgumentError(
                f"l1_weights has {len(gate_up.data)} experts, no equal share of {sym_buffer.num_experts}"
            )
        if (shared_l1_weights is None) != (shared_l2_weights is None):
            raise InvalidArgumentError("shared_l1_weights and shared_l2_weights must be given together")
        shared = None if shared_l1_weights is None else _shared(tokens, shared_l1_weights, shared_l2_weights, form, y)
    # The tensor cores take MXFP8 weights only with tokens in blocks as wide.
    is_widened = (
        tokens.scales is not None and gate_up.data.dtype == tokens.data.dtype and gate_up.block_k != tokens.block_k
    )
    expert_parallel_moe(
        _widened(tokens) if is_widened else tokens,
        sym_buffer.topk_idx[: len(y)],
        sym_buffer.topk_weights[: len(y)],
        gate_up,
        down,
        y,
        capacity=capacity,
        group=group,
        expert_loads=cumulative_local_expert_recv_stats,
        options=_settings.options,
        activation=form,
        block_k=0 if is_widened else tokens.block_k,
        power_of_two_scales=tokens.block_k == 32,
        weight_only=is_widened,
        weights_before_down=True,
    )
    if shared is not None:
        y += shared


def bf16_mega_moe(
    y: Any,
    l1_weights: Any,
    l2_weights: Any,
    sym_buffer: SymmBuffer,
    shared_l1_weights: Any = None,
    shared_l2_weights: Any = None,
    cumulative_local_expert_recv_stats: Any = None,
    *rest: Any,
    **keywords: Any,
) -> None:
    """As `fp8_fp4_mega_moe` without a recipe, with a buffer for "bf16xbf16"."""
    shared, loads = (shared_l1_weights, shared_l2_weights), cumulative_local_expert_recv_stats
    fp8_fp4_mega_moe(y, l1_weights, l2_weights, sym_buffer, *shared, loads, None, *rest, **keywords)


def mega_moe_pre_dispatch_sm90(
    x: Any,
    topk_idx: Any,
    topk_weights: Any,
    buf_x: Any,
    buf_x_sf: Any,
    buf_topk_idx: Any,
    buf_topk_weights: Any,
    num_tokens: int,
    group_size: int = 128,
    routed_scaling_factor: float = 1.0,
) -> None:
    """SGLang's way to fill a buffer. Its later rows choose no expert."""
    live = slice(num_tokens)
    quantize(x[live], Operand(buf_x[live], buf_x_sf[live], 1, group_size), options=_settings.options)
    buf_topk_idx[num_tokens:] = -1
    if num_tokens:
        buf_topk_idx[live], buf_topk_weights[live] = topk_idx[live], topk_weights[live] * routed_scaling_factor


def fp8_mega_moe(
    y: Any, l1_weights: Any, l2_weights: Any, sym_buffer: SymmBuffer, *, recipe: Recipe = None, **keywords: Any
) -> None:
    """SGLang's form for 128x128 blocks, whose scales are as the checkpoint has them."""
    if tuple(recipe or ()) not in ((), (128, 128, 128)):
        raise UnsupportedError(f"recipe is {recipe}, but must be (128, 128, 128)")
    gate_up = l1_weights[0], transform_fp8_block_sf_for_sm90_mega_moe(l1_weights[0], l1_weights[1], is_l1=True)
    fp8_fp4_mega_moe(y, gate_up, l2_weights, sym_buffer, **keywords)


def _activation(name: str, limit: float | None = None, alpha: float = 1.0, beta: float = 0.0) -> Swiglu:
    if (kind := _ACTIVATIONS.get(name)) is None:
        raise UnsupportedError(f"activation is {name!r}, but must be one of {list(_ACTIVATIONS)}")
    interleave = 0 if kind is Activation.RELU2 else INTERLEAVE
    return Swiglu(kind=kind, interleave=interleave, limit=math.inf if limit is None else limit, alpha=alpha, beta=beta)


def _tokens(buffer: Any, count: int, recipe: Recipe) -> Operand:
    block_k = 0 if buffer.x_sf is None else 32 if buffer.x_sf.dtype == torch.int32 else 128
    if count > len(buffer.x):
        raise InvalidArgumentError(f"y has {count} rows, but the buffer only {len(buffer.x)}")
    if recipe is not None and tuple(recipe) != (1, 1, block_k):
        raise UnsupportedError(
            f"recipe is {recipe}, but this buffer's x_sf is for {(1, 1, block_k) if block_k else None}"
        )
    return Operand(buffer.x[:count], buffer.x_sf[:count] if block_k else None, 1, block_k)


def _widened(tokens: Operand) -> Any:
    if tokens.scales is None:
        return tokens.data
    return dequantize(tokens, tokens.data.new_empty(tokens.data.shape, dtype=torch.bfloat16), options=_settings.options)


def _shared(tokens: Operand, gate_up: Any, down: Any, form: Swiglu, like: Any) -> Any:
    layer = operand_of(gate_up, form.has_gate), operand_of(down, False)
    return mlp(
        _widened(tokens),
        *layer,
        like.new_empty(like.shape),
        activation=form,
        weight_only=True,
        options=_settings.options,
    )
