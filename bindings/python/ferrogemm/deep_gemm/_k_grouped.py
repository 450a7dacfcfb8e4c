"""DeepGEMM's K-grouped products: D[g] = C[g] + A_g·B_gᵀ.

The groups are read from `grouped_layout` on the device: sizes, or with `use_psum_layout` ends. The host's list `ks` may
be None, and only serves to check the tensors. `ks_cpu` and `ks_tensor` are other versions' names for the two.
"""

from collections.abc import Sequence
from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError
from .._products import k_grouped_gemm
from .._tensors import Operand, Packing
from . import _settings
from ._operands import Recipe, apply_recipes, permuted, refuse_epilogue
from .utils._torch import torch
from .utils.math import ceil_div

Sizes = Sequence[int] | None


def k_grouped_bf16_gemm_tn_contiguous(
    a: Any,
    b: Any,
    d: Any,
    ks: Sizes = None,
    grouped_layout: Any = None,
    c: Any = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Any = None,
    **other_names: Any,
) -> None:
    """`a` is [K, M] and `b` [K, N]."""
    refuse_epilogue(epilogue)
    _multiply(
        Operand(permuted(a), None), Operand(permuted(b), None), d, c, use_psum_layout, ks, grouped_layout, **other_names
    )


def k_grouped_fp8_gemm_tn_contiguous(a: Any, b: Any, d: Any, *rest: Any, **keywords: Any) -> None:
    """`a` is [K, M] with scales [K / 128, M], and `b` likewise. The rest is as for the `nt` form."""
    _multiply_fp8(permuted(a), permuted(b), d, Packing.PLAIN, *rest, **keywords)


def k_grouped_fp8_gemm_nt_contiguous(a: Any, b: Any, d: Any, *rest: Any, **keywords: Any) -> None:
    """`a` is flat, a row-major [M, size] for each group, with scales [M, K / 128], and `b` likewise.

    The rest is (ks, grouped_layout, c, recipe, compiled_dims, use_psum_layout).
    """
    if d.dim() != 3:
        raise InvalidArgumentError(f"d has shape {list(d.shape)}, but must be [G, M, N]")
    if d.numel():
        _multiply_fp8(
            _as_rows("a", a, d.shape[1]), _as_rows("b", b, d.shape[2]), d, Packing.BY_GROUPS, *rest, **keywords
        )


def _as_rows(name: str, pair: Any, rows: int) -> tuple[Any, Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or pair[0].numel() % rows or not pair[0].is_contiguous():
        raise InvalidArgumentError(
            f"{name} must be a (data, scales) pair, whose data is {rows} x K elements without gaps"
        )
    return pair[0].view(rows, pair[0].numel() // rows), pair[1]


def _multiply_fp8(
    a: Any,
    b: Any,
    d: Any,
    packing: Packing,
    ks: Sizes = None,
    grouped_layout: Any = None,
    c: Any = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool = False,
    epilogue: Any = None,
    **other_names: Any,
) -> None:
    refuse_epilogue(epilogue)
    a, b = (operand._replace(packing=packing) for operand in apply_recipes(a, b, recipe or (1, 1, 128)))
    if use_padded_sf_layout or torch.int32 in (a.scales.dtype, b.scales.dtype):
        raise UnsupportedError(
            "padded and packed K-grouped scales are not offered; DeepGEMM has them only on Blackwell"
        )
    alignment = _settings.get_mk_alignment_for_contiguous_layout()
    if use_psum_layout and 128 % alignment:
        if alignment % 128 or packing == Packing.BY_GROUPS:
            raise UnsupportedError(
                f"the alignment is {alignment}, but K-grouped FP8 ends need one that divides 128, "
                "or in the tn form a multiple of 128"
            )
        # The padding has scales too.
        a, b = (operand._replace(packing=Packing.SCALES_ON_GRID) for operand in (a, b))
    elif use_psum_layout and packing == Packing.PLAIN:
        a, b = (operand._replace(packing=Packing.SCALES_BY_GROUPS) for operand in (a, b))
    _multiply(a, b, d, c, use_psum_layout, ks, grouped_layout, **other_names)


def _multiply(
    a: Operand,
    b: Operand,
    d: Any,
    c: Any,
    by_ends: bool,
    ks: Sizes,
    layout: Any,
    ks_cpu: Sizes = None,
    ks_tensor: Any = None,
) -> None:
    sizes, layout = ks or ks_cpu, layout if ks_tensor is None else ks_tensor
    if sizes and not by_ends:
        blocks = 0 if a.scales is None else sum(ceil_div(size, 128) for size in sizes)
        if min(sizes) < 0 or sum(sizes) > a.data.shape[-1] or (blocks and blocks > a.scales.shape[-1]):
            raise InvalidArgumentError(
                f"the sizes {list(sizes)} do not fit K = {a.data.shape[-1]}, or need more scales"
            )
        if blocks and a.packing == Packing.PLAIN and a.scales.shape[-1] == ceil_div(a.data.shape[-1], 128):
            _check_on_grid([size for size in sizes if size])
    kind = {"ends" if by_ends else "sizes": layout}
    k_grouped_gemm(
        a, b, d, c=c, **kind, alignment=_settings.get_mk_alignment_for_contiguous_layout(), options=_settings.options
    )


def _check_on_grid(sizes: list[int]) -> None:
    """A GPU could only answer with NaN."""
    if any(size % 128 for size in sizes[:-1]):
        raise InvalidArgumentError(
            f"the scales fit both a cast of each of the sizes {sizes} and one of the whole, which differ; "
            "cast each group by itself, and give the scales a spare row"
        )
