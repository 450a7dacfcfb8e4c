"""The dense product, and its queries."""

from collections.abc import Sequence
from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._errors import InvalidArgumentError, UnsupportedError
from ._options import DEFAULT_OPTIONS, Options
from ._packing import Call, pack_counts, pack_product, pack_tensor

_NO_EXTRAS = bytes(16)


def gemm(
    a: Any,
    b: Any,
    d: Output,
    *,
    c: Any = None,
    bias: Any = None,
    heads: Sequence[int] | None = None,
    sum_batches: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes D = A·Bᵀ + bias + C, and returns `d`.

    `a` is [M, K] and `b` [N, K]: BF16 or FP16 arrays, or (E4M3 data, scales) pairs with scales [M, ceil(K/128)] and
    [ceil(N/128), ceil(K/128)]. Any of them may have a batch axis in front. `heads` is (left, gap, right): each head of
    `d` has a gap of columns that are not written. With `sum_batches`, `d` gets the sum over the operands' batches.

    The call runs where `d` is, and on a GPU it is queued on `stream`, by default the current one of `d`'s library.
    Where `explain_gemm` asks for `workspace`, a torch `d` on its current stream gets it from torch. A backward pass
    through `d` raises.
    """
    call = Call(stream, {"d": d})
    run(
        "fg_gemm",
        call,
        context,
        options,
        pack_product(a, b, d, call),
        _pack_rest(call, c, bias, heads, sum_batches),
        workspace=workspace,
    )
    return d


explain_gemm = explaining(gemm)


def supports_gemm(a: Any, b: Any, d: Any, **keywords: Any) -> bool:
    """Whether `gemm` can run these arguments, which are those of `explain_gemm`. Invalid ones still raise."""
    try:
        explain_gemm(a, b, d, **keywords)
    except UnsupportedError:
        return False
    return True


def _pack_rest(call: Call, c: Any, bias: Any, heads: Sequence[int] | None, sum_batches: bool) -> bytes:
    addends = pack_tensor("c", c, call) + pack_tensor("bias", bias, call)
    if heads is None and not sum_batches:
        return addends + _NO_EXTRAS
    if heads is not None and (len(heads) != 3 or not any(heads)):
        raise InvalidArgumentError(f"heads is {heads}, but must be a head's (left, gap, right) columns")
    left, gap, right = heads or (0, 0, 0)
    return addends + pack_counts(left=left, gap=gap, right=right, sum_batches=bool(sum_batches))
