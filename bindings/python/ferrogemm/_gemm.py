"""The dense product, and its queries."""

from typing import Any, TypeVar

from ._call import argument_struct, explain, run
from ._context import Context
from ._errors import UnsupportedError
from ._library import library
from ._options import DEFAULT_OPTIONS, Explanation, Options
from ._packing import locate, pack_operand, pack_tensor

Output = TypeVar("Output")

_A, _B = ("a", "a.data", "a.scales"), ("b", "b.data", "b.scales")


def gemm(
    a: Any,
    b: Any,
    d: Output,
    *,
    c: Any = None,
    bias: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes D = A·Bᵀ + bias + C, and returns `d`.

    `a` and `b` are (E4M3 data, scales) pairs: [M, K] with [M, ceil(K/128)], and [N, K] with [ceil(N/128),
    ceil(K/128)]. Any of them may have a batch axis in front. The call runs where `d` is, and on a GPU it is queued on
    `stream`, by default the current one of `d`'s library. Autograd does not see the write.
    """
    device, stream = locate("d", d, stream)
    args = _pack(a, b, d, c, bias, options, device, stream)
    run(library.fg_gemm, context, device, args, stream)
    return d


def explain_gemm(
    a: Any,
    b: Any,
    d: Any,
    *,
    c: Any = None,
    bias: Any = None,
    options: Options = DEFAULT_OPTIONS,
    context: Context | None = None,
) -> Explanation:
    """Says how `gemm` would run, and what workspace it needs. It reads no data, so addresses may be 0."""
    device, stream = locate("d", d, None)
    args = _pack(a, b, d, c, bias, options, device, stream)
    return explain(library.fg_gemm_query, context, device, args)


def supports_gemm(a: Any, b: Any, d: Any, **keywords: Any) -> bool:
    """Whether `gemm` can run these arguments, which are those of `explain_gemm`. Invalid ones still raise."""
    try:
        explain_gemm(a, b, d, **keywords)
    except UnsupportedError:
        return False
    return True


def pack_product(a: Any, b: Any, d: Any, device: int, stream: int) -> bytes:
    return (
        pack_operand(_A, a, device, stream) + pack_operand(_B, b, device, stream) + pack_tensor("d", d, device, stream)
    )


def _pack(a: Any, b: Any, d: Any, c: Any, bias: Any, options: Options, device: int, stream: int) -> bytes:
    addends = pack_tensor("c", c, device, stream) + pack_tensor("bias", bias, device, stream)
    return argument_struct(options, pack_product(a, b, d, device, stream), addends)
