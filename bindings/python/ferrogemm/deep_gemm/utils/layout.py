"""The scale layouts that DeepGEMM's kernels require. Ours require none, but engines ask for them."""

from collections.abc import Sequence
from typing import Any

from ..._casts import convert_scales, tma_aligned_size
from ..._errors import InvalidArgumentError, UnsupportedError
from .. import _settings
from .._settings import (
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)
from ._torch import torch
from .math import align, ceil_div

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_tma_aligned_size(x: int, element_size: int) -> int:
    return tma_aligned_size(x, element_size)


def get_mn_major_tma_aligned_tensor(sf: Any) -> Any:
    """FP32 scales with the same shape, column-major with aligned columns. It shares memory if `sf` is so already."""
    wanted = _mn_major_strides(sf, sf.shape[-1] if sf.dim() else 0)
    if sf.dtype == torch.float32 and all(
        extent <= 1 or have == want for extent, have, want in zip(sf.shape, sf.stride(), wanted, strict=True)
    ):
        return sf if sf.stride() == wanted else sf.as_strided(sf.shape, wanted)
    return convert_scales(sf, sf.new_empty_strided(sf.shape, wanted, dtype=torch.float32), options=_settings.options)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Any, psum_layout: Any = None) -> Any:
    """The same layout, of words with four scales each. With the groups' ends, the dead rows get zeros."""
    if psum_layout is not None:
        starts = _starts_of(psum_layout, get_mk_alignment_for_contiguous_layout())
        rows = torch.arange(sf.shape[-2], device=sf.device)[:, None]
        sf = sf.where(((rows >= starts) & (rows < psum_layout)).any(1, keepdim=True), 0)
    words = ceil_div(sf.shape[-1], 4) if sf.dim() else 0
    strides = _mn_major_strides(sf, words)
    return convert_scales(
        sf, sf.new_empty_strided((*sf.shape[:-1], words), strides, dtype=torch.int32), options=_settings.options
    )


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Any,
    grouped_layout: Any,
    ks_cpu: Sequence[int] | None = None,
    gran_k: int = 128,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
) -> Any:
    """Packs [K blocks, MN] scales along the first axis, each group from a word of its own.

    Without the sizes on the host, `ks_cpu`, the result has room for any groups, and zeros after the last.
    """
    if use_padded_sf_layout:
        raise UnsupportedError("the padded layout of K-grouped scales is not offered")
    sizes = list(ks_cpu or ks or ())
    blocks = [ceil_div(size, gran_k) for size in sizes if size >= 0 < gran_k]
    if sf.dim() != 2 or gran_k <= 0 or len(blocks) < len(sizes) or (sizes and len(sf) != sum(blocks)):
        raise InvalidArgumentError(
            f"sf has shape {list(sf.shape)}, but needs a row for each {gran_k} of the sizes {sizes}"
        )
    words = sum(ceil_div(count, 4) for count in blocks) if sizes else (len(sf) + 3 * len(grouped_layout)) // 4
    packed = sf.new_zeros(words, sf.shape[1], dtype=torch.int32)
    if not len(sf) or not words:
        return packed
    extents = torch.tensor(sizes, device=sf.device) if grouped_layout is None else grouped_layout.long()
    if use_psum_layout:
        alignment = k_alignment or get_mk_alignment_for_contiguous_layout()
        extents = align(extents - _starts_of(extents, alignment), alignment)
    rows = ceil_div(extents.clamp(min=0), gran_k)
    convert_scales(_padded_to_words(sf, rows, words).T, packed.T, options=_settings.options)
    return packed


def transform_sf_into_required_layout(
    sf: Any,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Any = None,
) -> Any:
    """Checks the shape, and makes FP32 scales of single rows column-major. Nothing is ever rounded."""
    if len(recipe) not in (2, 3) or min(recipe) <= 0 or (len(recipe) == 2 and is_sfa is not None):
        raise InvalidArgumentError(
            f"recipe is {recipe} and is_sfa {is_sfa}, but give three sizes, or two without is_sfa"
        )
    block_rows, per_element = recipe[0 if is_sfa else -2], 4 if sf.dtype == torch.int32 else 1
    groups = [] if num_groups is None else [num_groups]
    needed = [*groups, ceil_div(mn, block_rows), ceil_div(k, recipe[-1] * per_element)]
    if list(sf.shape) != needed:
        raise InvalidArgumentError(
            f"sf has shape {list(sf.shape)}, but {mn}x{k} with the recipe {recipe} needs {needed}"
        )
    return get_mn_major_tma_aligned_tensor(sf) if block_rows == 1 and sf.dtype == torch.float32 else sf


def _mn_major_strides(sf: Any, columns: int) -> tuple[int, ...]:
    if sf.dim() not in (2, 3):
        raise InvalidArgumentError(f"sf has shape {list(sf.shape)}, but must have 2 or 3 axes")
    pitch = tma_aligned_size(sf.shape[-2], 4)
    return (pitch * columns, 1, pitch)[-sf.dim() :]


def _starts_of(ends: Any, alignment: int) -> Any:
    return align(torch.nn.functional.pad(ends[:-1], (1, 0)), alignment)


def _padded_to_words(sf: Any, rows: Any, words: int) -> Any:
    """Group g has the next `rows[g]` of `sf`, and gets zeros up to a multiple of four. Nothing waits for the device."""
    padded: Any = align(rows, 4)
    slots = torch.arange(4 * words, device=sf.device)
    group = torch.searchsorted(padded.cumsum(0), slots, right=True).clamp(max=len(rows) - 1)
    within = slots - (padded.cumsum(0) - padded)[group]
    source = (rows.cumsum(0) - rows)[group] + within
    return sf[source.clamp(max=len(sf) - 1)].where(((within < rows[group]) & (source < len(sf)))[:, None], 0)
