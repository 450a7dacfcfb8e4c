"""Products grouped by rows or along K, for mixture-of-experts models. `workspace` is as for `gemm`."""

from typing import Any, Literal

from ._call import Output, explaining, run
from ._context import Context
from ._errors import InvalidArgumentError
from ._options import DEFAULT_OPTIONS, Options
from ._packing import Call, pack_counts, pack_integers, pack_layout, pack_product, pack_tensor

_ONE_BLOCK = 2**32 - 1


def grouped_gemm(
    a: Any,
    b: Any,
    d: Output,
    *,
    ids: Any = None,
    ends: Any = None,
    offsets: Any = None,
    sizes: Any = None,
    alignment: int = 0,
    zero_padding: bool | Literal["all"] = False,
    expected_rows: int = 0,
    bias: Any = None,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies each live row of `a` [M, K] by its group's matrix of `b` [G, N, K] into `d` [M, N], and returns `d`.

    Give one layout of integers: `ids` [M], with -1 for a dead row; `ends` [G], of groups that start at multiples of
    `alignment` (0 means 128); `offsets` [G + 1]; or `sizes` [G]. Dead rows are not written, except that `zero_padding`
    zeroes those that share an aligned block with a live one; with ids, "all" zeroes every one. `expected_rows` only
    guides the choice of kernel. `bias` is [G, N].
    """
    call = Call(stream, {"d": d})
    if zero_padding == "all":
        if ids is None:
            raise InvalidArgumentError('zero_padding is "all", but that needs a layout of ids')
        alignment = _ONE_BLOCK
    tail = (
        pack_layout(call, ids, ends, offsets, sizes)
        + pack_counts(alignment=alignment, zero_padding=bool(zero_padding), expected_rows=expected_rows)
        + pack_tensor("bias", bias, call)
    )
    run("fg_grouped_gemm", call, context, options, pack_product(a, b, d, call), tail, workspace=workspace)
    return d


explain_grouped_gemm = explaining(grouped_gemm)


def masked_gemm(
    a: Any,
    b: Any,
    d: Output,
    counts: Any,
    *,
    expected_rows: int = 0,
    signal: Any = None,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies the first `counts[g]` rows of `a` [G, capacity, K] by `b[g]` into `d[g]`, and returns `d`.

    Later rows are not written. `expected_rows` only guides the choice of kernel. `signal` is int32
    [G * ceil(capacity / 64)]: an entry grows by N as its 64 rows reach memory, if any of them is live.
    """
    call = Call(stream, {"d": d, "signal": signal})
    hint = pack_counts(expected_rows=expected_rows, reserved=0)
    tail = pack_integers("counts", counts, call) + hint + pack_integers("signal", signal, call)
    run("fg_masked_gemm", call, context, options, pack_product(a, b, d, call), tail, workspace=workspace)
    return d


explain_masked_gemm = explaining(masked_gemm)


def k_grouped_gemm(
    a: Any,
    b: Any,
    d: Output,
    *,
    c: Any = None,
    sizes: Any = None,
    ends: Any = None,
    offsets: Any = None,
    alignment: int = 0,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies each group's columns of `a` [M, K] and `b` [N, K] into `d` [G, M, N], adds `c`, and returns `d`.

    Give one layout as for `grouped_gemm`, counting columns. E4M3 has 1x128 scales on both sides. Give `quantize`
    the same layout, so that each group has scales of its own; those of an ordinary call serve too, as ferrogemm.h says.
    """
    call = Call(stream, {"d": d})
    layout = pack_layout(call, None, ends, offsets, sizes)
    tail = pack_tensor("c", c, call) + layout + pack_counts(alignment=alignment)
    run("fg_k_grouped_gemm", call, context, options, pack_product(a, b, d, call), tail, workspace=workspace)
    return d


explain_k_grouped_gemm = explaining(k_grouped_gemm)
