"""DeepGEMM's einsums, which are batched products in other strides, and its hyper-connection product."""

from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError
from .._prenorm import prenorm_gemm
from .._products import gemm
from . import _settings
from ._cublaslt import multiply_by_torch
from ._operands import Recipe, apply_recipes, output_of, permuted

# The orders that make [batch, M, K], [batch, N, K] and [batch, M, N] of the three tensors.
_ORDERS = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}
_SUMMED = "bmk,bnk->mn"


def einsum(expr: str, a: Any, b: Any, d: Any, c: Any = None, use_cublaslt: bool = False, epilogue: Any = None) -> None:
    """In BF16 or FP16. Except in `bmk,bnk->mn`, K is never split, so the bits are those of one unbroken sum."""
    if not isinstance(use_cublaslt, int):  # DeepGEMM 2.9 has the epilogue in this place
        use_cublaslt, epilogue = False, use_cublaslt or epilogue
    output = output_of(d, epilogue)
    if expr.replace(" ", "") == _SUMMED and not use_cublaslt:
        gemm(a, b, c=c, **output, sum_batches=True, options=_settings.splitting_options)
        return
    a, b, d, c = _as_batches(expr, a, b, output["d"], c)
    if not use_cublaslt:
        gemm(a, b, c=c, **_by_batches(output | {"d": d}), options=_settings.unsplit_options)
    elif len(output) == 1:
        multiply_by_torch(a, b, d, c)
    else:
        raise UnsupportedError("use_cublaslt is set, which takes no epilogue")


def fp8_einsum(
    expr: str,
    a: Any,
    b: Any,
    d: Any,
    c: Any = None,
    recipe: Recipe = (1, 128, 128),
    epilogue: Any = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """The operands' scales have the axes of their data. Those of FP8 output have the batches side by side."""
    output = output_of(d, epilogue)
    a, b, d, c = _as_batches(expr, a, b, output["d"], c)
    output = _by_batches(output | {"d": d, "tiled_scales": use_128x4_sfd_layout})
    gemm(*apply_recipes(a, b, recipe), c=c, **output, options=_settings.options)


def tf32_hc_prenorm_gemm(a: Any, b: Any, d: Any, sqr_sum: Any, num_splits: int | None = None) -> None:
    """With `num_splits`, both outputs have that axis in front, for the caller to sum."""
    if list(d.shape[:-2]) != ([] if num_splits is None else [num_splits]):
        raise InvalidArgumentError(f"d has shape {list(d.shape)}, which does not fit num_splits = {num_splits}")
    prenorm_gemm(a, b, d, sqr_sum, options=_settings.options)


def _as_batches(expr: str, a: Any, b: Any, d: Any, c: Any) -> tuple[Any, Any, Any, Any]:
    if (orders := _ORDERS.get(expr.replace(" ", ""))) is None:
        raise UnsupportedError(
            f"{expr!r} is not offered: only {', '.join(_ORDERS)} and, in 16 bits without cuBLASLt, {_SUMMED}"
        )
    of_a, of_b, of_d = orders
    return permuted(a, *of_a), permuted(b, *of_b), permuted(d, *of_d), None if c is None else permuted(c, *of_d)


def _by_batches(output: dict[str, Any]) -> dict[str, Any]:
    """With a batch axis in any scales."""
    if (scales := output.get("d_scales")) is None:
        return output
    batches, _, n = output["d"].shape
    if output.get("tiled_scales") and scales.dim() == 3 and scales.is_contiguous():
        scales = scales.flatten(1)
    if scales.dim() != 2 or scales.shape[1] % max(batches, 1) or (batches > 1 and n % 128):
        raise UnsupportedError(
            f"sfd has shape {list(scales.shape)} for {batches} batches of {n} columns, but each needs whole words"
        )
    return output | {"d_scales": scales.unflatten(1, (batches, -1)).transpose(0, 1)}
