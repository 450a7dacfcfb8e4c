"""DeepGEMM's sparse indexer. Its metadata is a copy of each query's window, list and any page table."""

from typing import Any

from .._errors import InvalidArgumentError
from .._indexer import indexer_logits, paged_indexer_logits
from . import _settings
from ._attention import _allocate, _split_cache, _with_scales
from .utils._torch import torch


def get_sparse_mqa_logits_metadata(
    cu_seq_len_k_start: Any,
    cu_seq_len_k_end: Any,
    num_kv_tokens: int,
    sparse_kv_block_indices: Any,
    qk_dtype: Any,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Any:
    return _joined(cu_seq_len_k_start, cu_seq_len_k_end, sparse_kv_block_indices)


def get_paged_sparse_mqa_logits_metadata(
    context_lens: Any,
    block_table: Any,
    indices: Any,
    page_kv: int,
    sparse_kv_block_indices: Any,
    qk_dtype: Any,
    sparse_block_kv: int,
) -> Any:
    """`block_table` has a row for each query."""
    return _joined(context_lens, sparse_kv_block_indices, block_table)


def fp8_fp4_sparse_mqa_logits(
    q: Any,
    kv: Any,
    weights: Any,
    metadata: Any,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Any:
    """BF16 [Q, W * B]. Listed keys outside a query's window get -inf, and columns past its blocks are not written."""
    (q, query_scales), (keys, scales) = _with_scales(q), _with_scales(kv)
    logits = _allocate(q, len(q), num_max_sparse_blocks * sparse_block_kv, torch.bfloat16)
    if not len(q):
        return logits
    rows = _rows_of(metadata, len(q), 2 + num_max_sparse_blocks, has_more=False)
    return indexer_logits(
        q,
        keys,
        scales,
        weights,
        logits,
        starts=rows[:, 0],
        ends=rows[:, 1],
        query_scales=query_scales,
        blocks=rows[:, 2:],
        block_size=sparse_block_kv,
        blocks_follow_start=use_unaligned_ks,
        options=_settings.options,
    )


def fp8_fp4_paged_sparse_mqa_logits(
    q: Any, kv_cache: Any, weights: Any, metadata: Any, num_max_sparse_blocks: int, sparse_block_kv: int
) -> Any:
    """The same for `q` [Q, 1, H, D]."""
    (q, query_scales), table = _with_scales(q), 1 + num_max_sparse_blocks
    logits = _allocate(q, len(q), num_max_sparse_blocks * sparse_block_kv, torch.bfloat16)
    if not len(q):
        return logits
    rows = _rows_of(metadata, len(q), table, has_more=True)
    paged_indexer_logits(
        q,
        *_split_cache(kv_cache, q, query_scales),
        weights[:, None],
        logits[:, None],
        lengths=rows[:, :1],
        page_table=rows[:, table:],
        query_scales=query_scales,
        blocks=rows[:, None, 1:table],
        block_size=sparse_block_kv,
        options=_settings.options,
    )
    return logits


def _joined(*columns: Any) -> Any:
    if len({len(each) for each in columns}) != 1:
        raise InvalidArgumentError(
            f"the shapes are {[list(each.shape) for each in columns]}, but each needs a row for each query"
        )
    return torch.column_stack(columns).int().flatten().view(torch.uint8)


def _rows_of(metadata: Any, queries: int, width: int, has_more: bool) -> Any:
    found, rest = divmod(metadata.numel(), 4 * queries)
    if rest or found < width or (found > width and not has_more):
        raise InvalidArgumentError(f"metadata has {metadata.numel()} bytes, so it was made for other queries or lists")
    return metadata.view(torch.int32).view(queries, found)
