"""The product that quantises its own activations."""

from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, Options
from ._packing import Call, operand_names, pack_counts, pack_operand, pack_tensor, pack_tensors

_B = operand_names("b")


def linear(
    a: Any,
    b: Any,
    d: Output,
    *,
    c: Any = None,
    bias: Any = None,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """As `gemm`, but `a` is a BF16, FP16 or FP32 array, which is first quantised as `quantize` would.

    Each `block_k` values of a row share a scale. 0 is as many as in `b`, or 128 if that is FP4.
    For GGUF weights, `Tensor.of(bytes, DType.GGUF_Q8_0)`, `a` is rounded to BF16 instead.
    """
    call = Call(stream, {"d": d})
    run(
        "fg_linear",
        call,
        context,
        options,
        pack_tensor("a", a, call),
        pack_operand(_B, b, call),
        pack_tensors(call, d=d, c=c, bias=bias),
        pack_counts(block_k=block_k, power_of_two_scales=bool(power_of_two_scales)),
        workspace=workspace,
    )
    return d


explain_linear = explaining(linear)
