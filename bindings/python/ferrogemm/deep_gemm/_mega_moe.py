"""DeepGEMM's Mega MoE calls, on `ferrogemm.distributed`.

The buffer is ordinary memory, and `fast_math` changes nothing.
"""

import math
from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError
from .._options import Swiglu
from .._tensors import Operand
from . import _settings
from ._operands import Recipe, apply_recipes
from .utils._torch import torch

_INTERLEAVE = 8
_BLOCK_K = 32
_TOKEN_TYPES = {"fp8xfp4": "float8_e4m3fn", "fp8xfp8": "float8_e4m3fn", "bf16xbf16": "bfloat16"}


class SymmBuffer:
    """The caller fills the first rows of `x`, `topk_idx`, `topk_weights` and, for FP8, `x_sf`: packed 1x32 UE8M0."""

    def __init__(
        self,
        group: Any,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        *,
        mma_type: str = "fp8xfp4",
        activation: str = "swiglu",
    ) -> None:
        _check_activation(activation)
        if mma_type not in _TOKEN_TYPES:
            raise UnsupportedError(f"mma_type is {mma_type!r}, but must be one of {list(_TOKEN_TYPES)}")
        if num_experts % group.size():
            raise InvalidArgumentError(f"num_experts is {num_experts}, but the {group.size()} ranks need equal shares")
        self.group, self.num_experts, self.num_topk = group, num_experts, num_topk
        self.num_max_tokens_per_rank, self.hidden = num_max_tokens_per_rank, hidden
        self.intermediate_hidden = intermediate_hidden
        from ..distributed import _device_of  # noqa: PLC0415 (it imports torch)

        device = _device_of(group)

        def rows(width: int, dtype: Any) -> Any:
            return torch.zeros(num_max_tokens_per_rank, width, dtype=dtype, device=device)

        self.x = rows(hidden, getattr(torch, _TOKEN_TYPES[mma_type]))
        self.x_sf = rows(-(-hidden // (4 * _BLOCK_K)), torch.int32) if self.x.element_size() == 1 else None
        self.topk_idx, self.topk_weights = rows(num_topk, torch.int64), rows(num_topk, torch.float32)

    def destroy(self) -> None:
        self.group = self.x = self.x_sf = self.topk_idx = self.topk_weights = None


def get_symm_buffer_for_mega_moe(
    group: Any,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
) -> SymmBuffer:
    if use_fp8_dispatch not in (None, mma_type.startswith("fp8")):
        raise InvalidArgumentError(f"use_fp8_dispatch is {use_fp8_dispatch}, but mma_type is {mma_type!r}")
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SymmBuffer(group, *sizes, mma_type=mma_type, activation=activation)


def transform_weights_for_mega_moe(l1_weights: Any, l2_weights: Any, activation: str = "swiglu") -> tuple[Any, Any]:
    """Interleaves the first product's gate and up rows, and their scales, in runs of 8."""
    _check_activation(activation)
    is_pair = isinstance(l1_weights, (tuple, list))
    parts = list(l1_weights) if is_pair else [l1_weights]
    if any(
        part.dim() != 3 or part.shape[1] != parts[0].shape[1] or part.shape[1] % (2 * _INTERLEAVE) for part in parts
    ):
        raise InvalidArgumentError(
            f"l1_weights has shapes {[list(part.shape) for part in parts]}, but needs [E, 2I, ...] with I a multiple "
            "of 8, and scales for each row"
        )
    parts = [part.unflatten(1, (2, -1, _INTERLEAVE)).transpose(1, 2).flatten(1, 3).contiguous() for part in parts]
    return tuple(parts) if is_pair else parts[0], l2_weights


def fp8_fp4_mega_moe(
    y: Any,
    l1_weights: Any,
    l2_weights: Any,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Any = None,
    recipe: Recipe = (1, 1, _BLOCK_K),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """Writes `y` from as many of the buffer's tokens as it has rows."""
    weights = l1_weights, l2_weights
    _run(y, weights, sym_buffer, cumulative_local_expert_recv_stats, recipe, activation, activation_clamp)


def bf16_mega_moe(
    y: Any,
    l1_weights: Any,
    l2_weights: Any,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Any = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """As `fp8_fp4_mega_moe`, with a buffer for "bf16xbf16"."""
    _run(
        y, (l1_weights, l2_weights), sym_buffer, cumulative_local_expert_recv_stats, None, activation, activation_clamp
    )


def _run(
    y: Any,
    weights: tuple[Any, Any],
    buffer: SymmBuffer,
    loads: Any,
    recipe: Recipe,
    activation: str,
    limit: float | None,
) -> None:
    from ..distributed import _refusing_together, expert_parallel_moe  # noqa: PLC0415 (it imports torch)

    if buffer.group is None:
        raise InvalidArgumentError("sym_buffer has been destroyed")
    is_fp8 = buffer.x_sf is not None
    with _refusing_together(buffer.group):
        _check_activation(activation)
        if tuple(recipe or ()) != ((1, 1, _BLOCK_K) if is_fp8 else ()):
            raise UnsupportedError(f"recipe is {recipe}, but a buffer for FP8 takes (1, 1, 32), and one for BF16 none")
        layer = [apply_recipes(each, each, recipe)[1] if is_fp8 else Operand(each, None) for each in weights]
        if len(layer[0].data) * buffer.group.size() != buffer.num_experts:
            raise InvalidArgumentError(
                f"l1_weights has {len(layer[0].data)} experts, no equal share of {buffer.num_experts}"
            )
        live = slice(len(y))
    expert_parallel_moe(
        Operand(buffer.x[live], None if buffer.x_sf is None else buffer.x_sf[live], 1, _BLOCK_K),
        buffer.topk_idx[live],
        buffer.topk_weights[live],
        layer[0],
        layer[1],
        y,
        group=buffer.group,
        expert_loads=loads,
        options=_settings.options,
        activation=Swiglu(interleave=_INTERLEAVE, limit=math.inf if limit is None else limit),
        block_k=_BLOCK_K if is_fp8 else 0,
        power_of_two_scales=True,
        weights_before_down=True,
    )


def _check_activation(activation: str) -> None:
    if activation != "swiglu":
        raise UnsupportedError(f"activation is {activation!r}, but only 'swiglu' is offered")
