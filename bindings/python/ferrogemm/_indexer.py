"""The indexer's logits: a key's scale times the sum over heads of weight * max(0, query · key)."""

from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, Options


def indexer_logits(
    queries: Any,
    keys: Any,
    key_scales: Any,
    weights: Any,
    logits: Output,
    *,
    ends: Any,
    starts: Any = None,
    compressed: bool = False,
    fill: bool = False,
    query_scales: Any = None,
    blocks: Any = None,
    block_size: int = 0,
    blocks_follow_start: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes `logits` [S, width] for the keys from `starts[i]` up to `ends[i]`, and returns that.

    `queries` is E4M3 [S, H, D], `keys` E4M3 [keys, D], `key_scales` [keys] and `weights` [S, H]. With `compressed`,
    column 0 is each window's first key. With `fill`, other columns get -inf; otherwise they are not written.

    With `query_scales` [S, H], queries and keys are MXFP8 or MXFP4, and both kinds of scales are int32 words of UE8M0.
    With `blocks` [S, W], column j * `block_size` + o is for key `blocks[i, j]` * `block_size` + o.
    """
    run("fg_indexer_logits", locals())
    return logits


def paged_indexer_logits(
    queries: Any,
    keys: Any,
    key_scales: Any,
    weights: Any,
    logits: Output,
    *,
    lengths: Any,
    page_table: Any,
    schedule: Any = None,
    fill: bool = False,
    query_scales: Any = None,
    blocks: Any = None,
    block_size: int = 0,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes `logits` [B, T, width] for the first `lengths[b, t]` keys of each request, and returns that.

    `queries` is [B, T, H, D], `keys` [pages, P, D], `key_scales` [pages, P], `weights` [B, T, H] and `page_table`
    [B, pages of a request]. `schedule`, from `indexer_schedule`, only balances the work. The rest is as for
    `indexer_logits`.
    """
    run("fg_paged_indexer_logits", locals())
    return logits


def indexer_schedule(
    lengths: Any,
    schedule: Output,
    *,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Shares out `lengths` [B, T] evenly in the int32 `schedule` [SMs + 1, 2], and returns that."""
    run("fg_indexer_schedule", locals())
    return schedule


explain_indexer_logits = explaining(indexer_logits)
explain_paged_indexer_logits = explaining(paged_indexer_logits)
