"""The products: dense, after a quantiser, and in groups. The keywords that they share are as for `gemm`."""

from collections.abc import Sequence
from typing import Any, Literal

from ._call import Output, explaining, run
from ._context import Context
from ._errors import InvalidArgumentError, UnsupportedError
from ._options import DEFAULT_OPTIONS, Options
from ._packing import one_layout

_ONE_BLOCK = 2**32 - 1
_HAS_ALPHA = {"has_alpha": True}


def gemm(
    a: Any,
    b: Any,
    d: Output,
    *,
    c: Any = None,
    bias: Any = None,
    heads: Sequence[int] | None = None,
    sum_batches: bool = False,
    alpha: float = 1.0,
    d_scales: Any = None,
    clamp: float = 0.0,
    clamped_count: Any = None,
    least_magnitude: float = 0.0,
    tiled_scales: bool = False,
    stochastic_rounding: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes D = alpha·A·Bᵀ + bias + C, and returns `d`.

    `a` is [M, K] and `b` [N, K]: BF16 or FP16 arrays, or (E4M3 data, scales) pairs with scales [M, ceil(K/128)] and
    [ceil(N/128), ceil(K/128)]. Any of them may have a batch axis in front. `heads` is (left, gap, right): each head of
    `d` has a gap of columns that are not written. With `sum_batches`, `d` gets the sum over the operands' batches.

    With `d_scales` [M, ceil(N/32)], `d` is E4M3, after any `clamp` of the sums; the int32 `clamped_count` [1] gets how
    many passed that. ferrogemm.h has the rule, and those of `tiled_scales` and `stochastic_rounding`.

    The call runs where `d` is, and on a GPU it is queued on `stream`, by default the current one of `d`'s library.
    Where `explain_gemm` asks for `workspace`, a torch `d` on its current stream gets it from torch. A backward pass
    through `d` raises.
    """
    run("fg_gemm", locals() | _HAS_ALPHA)
    return d


explain_gemm = explaining(gemm)


def supports_gemm(a: Any, b: Any, d: Any, **keywords: Any) -> bool:
    """Whether `gemm` can run these arguments, which are those of `explain_gemm`. Invalid ones still raise."""
    try:
        explain_gemm(a, b, d, **keywords)
    except UnsupportedError:
        return False
    return True


def linear(
    a: Any,
    b: Any,
    d: Output,
    *,
    c: Any = None,
    bias: Any = None,
    ids: Any = None,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weight_only: bool = False,
    alpha: float = 1.0,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """As `gemm`, but `a` is a BF16, FP16 or FP32 array, which is first quantised as `quantize` would.

    Each `block_k` values of a row share a scale. 0 is as many as in `b`, or 128 if that is FP4.
    For GGUF weights, `Tensor.of(bytes, DType.GGUF_Q8_0)`, `a` is rounded to BF16 instead. So it is for integer and
    NVFP4 weights, and with `weight_only`.

    With `ids` [T, top_k], each choice meets its own matrix of `b` [E, N, K]. `a` is then [T, K] or [T, top_k, K],
    `d` is [T, top_k, N], and `bias` is [E, N].
    """
    run("fg_linear", locals() | _HAS_ALPHA)
    return d


explain_linear = explaining(linear)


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
    alpha: float = 1.0,
    stochastic_rounding: bool = False,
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
    if zero_padding == "all":
        if ids is None:
            raise InvalidArgumentError('zero_padding is "all", but that needs a layout of ids')
        alignment = _ONE_BLOCK
    run("fg_grouped_gemm", locals() | _HAS_ALPHA | one_layout(ids, ends, offsets, sizes))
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
    alpha: float = 1.0,
    stochastic_rounding: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies the first `counts[g]` rows of `a` [G, capacity, K] by `b[g]` into `d[g]`, and returns `d`.

    Later rows are not written. `expected_rows` only guides the choice of kernel. `signal` is int32
    [G * ceil(capacity / 64)]: an entry grows by N as its 64 rows reach memory, if any of them is live.
    """
    run("fg_masked_gemm", locals() | _HAS_ALPHA)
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
    alpha: float = 1.0,
    stochastic_rounding: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Multiplies each group's columns of `a` [M, K] and `b` [N, K] into `d` [G, M, N], adds `c`, and returns `d`.

    Give one layout as for `grouped_gemm`, counting columns. E4M3 has 1x128 scales on both sides. Give `quantize`
    the same layout, so that each group has scales of its own; those of an ordinary call serve too, as ferrogemm.h says.
    """
    run("fg_k_grouped_gemm", locals() | _HAS_ALPHA | one_layout(None, ends, offsets, sizes))
    return d


explain_k_grouped_gemm = explaining(k_grouped_gemm)
