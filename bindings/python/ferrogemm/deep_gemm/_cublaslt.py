"""DeepGEMM's baselines. They run cuBLASLt through torch, and none of ferrogemm."""

from typing import Any

from .._errors import InvalidArgumentError
from ._dense import in_layout
from .utils._torch import torch


def cublaslt_gemm_nt(a: Any, b: Any, d: Any, c: Any = None) -> None:
    """D = A·Bᵀ + C, for 16-bit operands or FP8 without scales."""
    multiply_by_torch(a, b, d, c)


cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = (
    in_layout(cublaslt_gemm_nt, layout) for layout in ("nn", "tn", "tt")
)


def multiply_by_torch(a: Any, b: Any, d: Any, c: Any) -> None:
    # Torch would resize `d`, or broadcast into it.
    if a.shape[-1] != b.shape[-1] or a.shape[:-2] != b.shape[:-2] or d.shape != (*a.shape[:-1], b.shape[-2]):
        shapes = [list(each.shape) for each in (a, b, d)]
        raise InvalidArgumentError(f"the operands and d are {shapes}, but must be [M, K], [N, K] and [M, N]")
    if not d.is_cuda:
        product = a.float() @ b.float().mT
    elif a.element_size() == 1:
        one, dtype = a.new_ones((), dtype=torch.float32), d.dtype if c is None else torch.float32
        product = torch._scaled_mm(a.contiguous(), b.contiguous().mT, one, one, out_dtype=dtype)
    elif d.dtype != a.dtype or (c is not None and d.dim() == 3):
        product = (torch.mm if d.dim() == 2 else torch.bmm)(a, b.mT, out_dtype=torch.float32)
    else:
        return _multiply_in_place(a, b, d, c)
    return _finish(product, d, c)


def _finish(product: Any, d: Any, c: Any) -> None:
    d.copy_(product if c is None else product.add_(c))


def _multiply_in_place(a: Any, b: Any, d: Any, c: Any) -> None:
    # By default torch lets cuBLAS add the parts of a split K in 16 bits.
    matmul = torch.backends.cuda.matmul
    flag = f"allow_{'bf16' if d.dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    before = getattr(matmul, flag)
    setattr(matmul, flag, False)
    try:
        if c is None:
            (torch.mm if d.dim() == 2 else torch.bmm)(a, b.mT, out=d)
        else:
            torch.addmm(c, a, b.mT, out=d)
    finally:
        setattr(matmul, flag, before)


def batched_syrk(a: Any, d: Any) -> None:
    """D = A·Aᵀ, with or without a batch axis."""
    multiply_by_torch(a, a, d, None)


def batched_symm(a: Any, b: Any, d: Any) -> None:
    """D = A·B for a symmetric A, with or without a batch axis."""
    multiply_by_torch(a, b.mT, d, None)
