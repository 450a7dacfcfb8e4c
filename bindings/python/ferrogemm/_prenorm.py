"""The thin TF32 product that comes before a hyper-connection's norm."""

from typing import Any

from ._call import explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, Options


def prenorm_gemm(
    a: Any,
    b: Any,
    d: Any,
    square_sums: Any,
    *,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> None:
    """Writes `d` [M, N] = A·Bᵀ from BF16 `a` [M, K] and FP32 `b` [N, K], and `square_sums` [M] of A's rows.

    B is rounded to TF32. With an axis of splits in front, both outputs get partial sums over runs of K.
    """
    run("fg_prenorm_gemm", locals())


explain_prenorm_gemm = explaining(prenorm_gemm)
