"""DeepGEMM's indexer logits. They allocate the result, unless it is given as `out`.

Versions disagree on what follows the tensors, but the meanings differ in type: a bool is `clean_logits`, an int
`max_seqlen_k`, a dtype `logits_dtype`, and a tensor `schedule_meta` or `indices`. Those two only help DeepGEMM to
schedule, and change nothing here.
"""

import numbers
from typing import Any

from .._arrays import Tensor
from .._errors import InvalidArgumentError
from .._indexer import indexer_logits, indexer_schedule, paged_indexer_logits
from .._tensors import DType
from . import _settings
from .utils._torch import torch
from .utils.math import align

_ROW_BYTES = 1024


def fp8_mqa_logits(
    q: Any,
    kv: Any,
    weights: Any,
    cu_seq_len_k_start: Any = None,
    cu_seq_len_k_end: Any = None,
    *rest: Any,
    clean_logits: bool | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: Any = None,
    schedule_meta: Any = None,
    ks: Any = None,
    ke: Any = None,
    out: Any = None,
) -> Any:
    """[S, keys] with -inf outside the windows; or with `max_seqlen_k`, [S, max_seqlen_k] from each window's start."""
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise InvalidArgumentError("kv must be a (data, scales) pair")
    (q, query_scales), (keys, scales), given = _with_scales(q), kv, _by_type(rest, bool, int, torch.dtype)
    width, fill = given.get(int, max_seqlen_k), given.get(bool, clean_logits)
    logits = _allocate(q, len(q), width or len(keys), given.get(torch.dtype, logits_dtype)) if out is None else out
    return indexer_logits(
        q,
        keys,
        scales.squeeze(-1) if scales.dim() == 2 else scales,
        weights,
        logits,
        starts=cu_seq_len_k_start if ks is None else ks,
        ends=cu_seq_len_k_end if ke is None else ke,
        compressed=width > 0,
        fill=width == 0 if fill is None else fill,
        query_scales=query_scales,
        options=_settings.options,
    )


def fp8_paged_mqa_logits(
    q: Any,
    kv_cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    schedule_meta: Any,
    max_context_len: int,
    *rest: Any,
    clean_logits: bool = False,
    logits_dtype: Any = None,
    indices: Any = None,
    out: Any = None,
) -> Any:
    """[B * next_n, max_context_len]. With 1-D lengths, each of a request's queries sees one key more than the last."""
    (q, query_scales), given = _with_scales(q), _by_type(rest, bool, torch.dtype)
    if q.dim() != 4 or list(weights.shape) != [q.shape[0] * q.shape[1], q.shape[2]]:
        raise InvalidArgumentError(
            f"q has shape {list(q.shape)} and weights {list(weights.shape)}, "
            "but they must be [B, next_n, H, D] and [B * next_n, H]"
        )
    requests, depth = q.shape[:2]
    logits = _allocate(q, len(weights), max_context_len, given.get(torch.dtype, logits_dtype)) if out is None else out
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None]
        if depth > 1:
            context_lens = context_lens + torch.arange(1 - depth, 1, dtype=context_lens.dtype, device=q.device)
    paged_indexer_logits(
        q,
        *_split_cache(kv_cache, q, query_scales),
        weights.unflatten(0, (requests, depth)),
        logits.unflatten(0, (requests, depth)),
        lengths=context_lens,
        page_table=block_table,
        schedule=schedule_meta,
        fill=given.get(bool, clean_logits),
        query_scales=query_scales,
        options=_settings.options,
    )
    return logits


def get_paged_mqa_logits_metadata(context_lens: Any, block_kv: int, num_sms: int, indices: Any = None) -> Any:
    """int32 [num_sms + 1, 2]: the request and the segment of 256 keys at which each SM starts."""
    lengths = context_lens[:, None] if context_lens.dim() == 1 else context_lens
    return indexer_schedule(
        lengths, lengths.new_empty((max(num_sms, 0) + 1, 2), dtype=torch.int32), options=_settings.options
    )


def get_mqa_logits_metadata(cu_seq_len_k_start: Any, cu_seq_len_k_end: Any, num_kv_tokens: int, num_heads: int) -> Any:
    """An empty tensor: these logits need no schedule."""
    return cu_seq_len_k_start.new_empty(0)


def _by_type(rest: tuple[Any, ...], *kinds: Any) -> dict[Any, Any]:
    given: dict[Any, Any] = {}
    for value in (value for value in rest if value is not None):
        kind = int if isinstance(value, numbers.Integral) and not isinstance(value, bool) else type(value)
        is_known = kind in kinds or (isinstance(value, torch.Tensor) and value.dim() > 0)
        if not is_known or kind in given:
            raise InvalidArgumentError(f"the positional argument {value!r} has no clear meaning; pass it by keyword")
        given[kind] = int(value) if kind is int else value
    return given


def _with_scales(q: Any) -> tuple[Any, Any]:
    data, scales = q if isinstance(q, (tuple, list)) else (q, None)
    return data, scales.squeeze(-1) if scales is not None and scales.dim() == data.dim() else scales


def _allocate(like: Any, rows: int, width: int, dtype: Any) -> Any:
    if width < 0:
        raise InvalidArgumentError(f"the logits' width is {width}, but cannot be negative")
    dtype = dtype or torch.float32
    return like.new_empty((rows, align(width, _ROW_BYTES // dtype.itemsize)), dtype=dtype)[:, :width]


def _split_cache(cache: Any, q: Any, query_scales: Any) -> tuple[Tensor, Tensor]:
    """Whatever its shape says, a page holds all its keys and then all its scales."""
    head_bytes, dtype = q.shape[-1], Tensor.of(q).dtype
    fits = cache.element_size() == 1 and cache.shape[2:] == (1, head_bytes + 4)
    if not fits or cache.stride(1) != head_bytes + 4 or cache.stride(3) != 1 or cache.stride(0) % 4:
        raise InvalidArgumentError(
            f"kv_cache has shape {list(cache.shape)} and strides {cache.stride()}, but must be bytes "
            f"[pages, P, 1, {head_bytes + 4}], contiguous within a page"
        )
    (pages, size), pitch, address, device = cache.shape[:2], cache.stride(0), cache.data_ptr(), cache.get_device()
    in_byte, scale_type = 1 + (dtype is DType.E2M1), DType.F32 if query_scales is None else DType.UE8M0X4
    return (
        Tensor(address, dtype, (pages, size, in_byte * head_bytes), (in_byte * pitch, in_byte * head_bytes, 1), device),
        Tensor(address + size * head_bytes, scale_type, (pages, size), (pitch // 4, 1), device),
    )
