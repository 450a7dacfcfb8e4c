"""DeepGEMM's K-grouped products: D[g] = C[g] + A_g·B_gᵀ.

The groups are read from `grouped_layout` on the device: sizes, or with `use_psum_layout` ends. The host's list `ks` may
be None, and only serves to check the tensors. `ks_cpu` and `ks_tensor` are other versions' names for the two.
"""

from collections.abc import Sequence
from typing import Any

from .._arrays import Tensor
from .._errors import InvalidArgumentError, UnsupportedError
from .._products import k_grouped_gemm
from .._tensors import Operand, Packing
from . import _settings
from ._operands import Recipe, apply_recipes, grouped_output_of, permuted
from .utils._torch import torch
from .utils.math import align, ceil_div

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
    a, b = (Operand(permuted(each), None) for each in (a, b))
    _multiply(a, b, grouped_output_of(d, epilogue), c, use_psum_layout, ks, grouped_layout, **other_names)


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


def k_grouped_fp4_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Any,
    ks: Sizes = None,
    grouped_layout: Any = None,
    c: Any = None,
    recipe: Recipe = (1, 1, 32),
    *rest: Any,
    **keywords: Any,
) -> None:
    """`a` is [M, K / 2] with scales [K / 32, M], and `b` likewise. The rest is as for FP8."""
    a, b = ((data, permuted(scales)) for data, scales in (a, b))
    _multiply_fp8(a, b, d, Packing.PLAIN, ks, grouped_layout, c, recipe, *rest, **keywords)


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
    a, b = (operand._replace(packing=packing) for operand in apply_recipes(a, b, recipe or (1, 1, 128)))
    if not isinstance(use_padded_sf_layout, int):  # DeepGEMM 2.9 has the epilogue in this place
        use_padded_sf_layout, epilogue = False, use_padded_sf_layout or epilogue
    if use_padded_sf_layout:
        raise UnsupportedError("the padded layout of K-grouped scales is not offered")
    alignment, output = _settings.get_mk_alignment_for_contiguous_layout(), grouped_output_of(d, epilogue)
    if a.block_k == 32 or torch.int32 in (a.scales.dtype, b.scales.dtype):
        if alignment % a.block_k or any(size % a.block_k for size in ks or other_names.get("ks_cpu") or ()):
            raise UnsupportedError(
                f"with these scales, {a.block_k} must divide the sizes and the alignment, {alignment}"
            )
        layout = other_names.get("ks_tensor", grouped_layout)
        a, b = (_on_grid(operand, layout, use_psum_layout, alignment) for operand in (a, b))
        return _multiply(a, b, output, c, use_psum_layout, ks, grouped_layout, **other_names)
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
    return _multiply(a, b, output, c, use_psum_layout, ks, grouped_layout, **other_names)


def _on_grid(operand: Operand, layout: Any, by_ends: bool, alignment: int) -> Operand:
    """Packed scales start a word for each group, and may have spare words at the end."""
    data, scales, _, block_k, packing, *_ = operand
    on_grid = operand._replace(packing=Packing.SCALES_ON_GRID if packing == Packing.PLAIN else packing)
    if scales.dtype != torch.int32 or not scales.numel() or not len(layout):
        return on_grid
    ends = (layout + -layout % alignment if by_ends else layout.cumsum(0)).long() // block_k
    counts = ends.diff(prepend=ends.new_zeros(1))
    spare = align(counts, 4) - counts
    columns = torch.arange(ceil_div(Tensor.of(data).shape[1], block_k), device=data.device)
    columns += (spare.cumsum(0) - spare)[torch.searchsorted(ends, columns, right=True).clamp(max=len(ends) - 1)]
    words = scales[:, (columns // 4).clamp(0, scales.shape[1] - 1)]
    return on_grid._replace(scales=(words >> columns % 4 * 8).to(torch.uint8).view(torch.float8_e8m0fnu))


def _multiply(
    a: Operand,
    b: Operand,
    output: dict[str, Any],
    c: Any,
    by_ends: bool,
    ks: Sizes,
    layout: Any,
    ks_cpu: Sizes = None,
    ks_tensor: Any = None,
) -> None:
    sizes, layout = ks or ks_cpu, layout if ks_tensor is None else ks_tensor
    if sizes and not by_ends:
        blocks, k = (
            0 if a.scales is None else sum(ceil_div(size, a.block_k) for size in sizes),
            Tensor.of(a.data).shape[-1],
        )
        if min(sizes) < 0 or sum(sizes) > k or (blocks and blocks > a.scales.shape[-1]):
            raise InvalidArgumentError(f"the sizes {list(sizes)} do not fit K = {k}, or need more scales")
        if blocks and a.packing == Packing.PLAIN and a.scales.shape[-1] == ceil_div(k, 128):
            _check_on_grid([size for size in sizes if size])
    kind = {"ends" if by_ends else "sizes": layout}
    k_grouped_gemm(
        a,
        b,
        **output,
        c=c,
        **kind,
        alignment=_settings.get_mk_alignment_for_contiguous_layout(),
        options=_settings.options,
    )


def _check_on_grid(sizes: list[int]) -> None:
    """A GPU could only answer with NaN."""
    if any(size % 128 for size in sizes[:-1]):
        raise InvalidArgumentError(
            f"the scales fit both a cast of each of the sizes {sizes} and one of the whole, which differ; "
            "cast each group by itself, and give the scales a spare row"
        )
