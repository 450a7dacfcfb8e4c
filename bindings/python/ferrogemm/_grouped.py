"""Products grouped by rows, for mixture-of-experts models."""

from typing import Any

from ._call import argument_struct, explain, pack_counts, run
from ._context import Context
from ._errors import InvalidArgumentError
from ._gemm import Output, pack_product
from ._library import library
from ._options import DEFAULT_OPTIONS, Explanation, Options
from ._packing import locate, pack_integers


def grouped_gemm(
    a: Any,
    b: Any,
    d: Output,
    *,
    ids: Any = None,
    ends: Any = None,
    offsets: Any = None,
    alignment: int = 0,
    zero_padding: bool = False,
    expected_rows: int = 0,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies each live row of `a` [M, K] by its group's matrix of `b` [G, N, K] into `d` [M, N], and returns `d`.

    Give one int32 layout: `ids` [M], with -1 for a dead row; `ends` [G], of groups that start at multiples of
    `alignment` (0 means 128); or `offsets` [G + 1]. Dead rows are not written, except that `zero_padding` zeroes
    those that share an aligned block with a live one. `expected_rows` only guides the choice of kernel.
    """
    device, stream = locate("d", d, stream)
    tail = _pack_layout(device, stream, ids, ends, offsets, alignment, zero_padding, expected_rows)
    run(
        library.fg_grouped_gemm,
        context,
        device,
        argument_struct(options, pack_product(a, b, d, device, stream), tail),
        stream,
    )
    return d


def explain_grouped_gemm(
    a: Any, b: Any, d: Any, *, options: Options = DEFAULT_OPTIONS, context: Context | None = None, **layout: Any
) -> Explanation:
    """Says how `grouped_gemm` would run these arguments."""
    device, stream = locate("d", d, None)
    args = argument_struct(options, pack_product(a, b, d, device, stream), _pack_layout(device, stream, **layout))
    return explain(library.fg_grouped_gemm_query, context, device, args)


def masked_gemm(
    a: Any,
    b: Any,
    d: Output,
    counts: Any,
    *,
    expected_rows: int = 0,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies the first `counts[g]` rows of `a` [G, capacity, K] by `b[g]` into `d[g]`, and returns `d`.

    Later rows are not written. `expected_rows` only guides the choice of kernel.
    """
    device, stream = locate("d", d, stream)
    run(
        library.fg_masked_gemm,
        context,
        device,
        _pack_masked(a, b, d, counts, expected_rows, options, device, stream),
        stream,
    )
    return d


def explain_masked_gemm(
    a: Any,
    b: Any,
    d: Any,
    counts: Any,
    *,
    expected_rows: int = 0,
    options: Options = DEFAULT_OPTIONS,
    context: Context | None = None,
) -> Explanation:
    """Says how `masked_gemm` would run these arguments."""
    device, stream = locate("d", d, None)
    return explain(
        library.fg_masked_gemm_query,
        context,
        device,
        _pack_masked(a, b, d, counts, expected_rows, options, device, stream),
    )


def _pack_layout(
    device: int,
    stream: int,
    ids: Any = None,
    ends: Any = None,
    offsets: Any = None,
    alignment: int = 0,
    zero_padding: bool = False,
    expected_rows: int = 0,
) -> bytes:
    given = [(kind, layout) for kind, layout in enumerate((ids, ends, offsets), start=1) if layout is not None]
    if len(given) != 1:
        raise InvalidArgumentError(f"{len(given)} of ids, ends and offsets are given, but exactly one must be")
    kind, layout = given[0]
    settings = pack_counts(alignment=alignment, zero_padding=bool(zero_padding), expected_rows=expected_rows)
    return pack_integers("layout", layout, device, stream) + pack_counts(kind=kind) + settings


def _pack_masked(
    a: Any, b: Any, d: Any, counts: Any, expected_rows: int, options: Options, device: int, stream: int
) -> bytes:
    tail = pack_integers("counts", counts, device, stream) + pack_counts(expected_rows=expected_rows, reserved=0)
    return argument_struct(options, pack_product(a, b, d, device, stream), tail)
