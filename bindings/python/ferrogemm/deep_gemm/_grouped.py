"""DeepGEMM's M-grouped products. `compiled_dims` and `disable_ue8m0_cast` change nothing."""

from typing import Any

from .._grouped import grouped_gemm, masked_gemm
from . import _settings
from ._recipes import Recipe, apply_recipes


def m_grouped_fp8_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Any,
    grouped_layout: Any = None,
    recipe: Recipe = None,
    recipe_a: Recipe | str = None,
    recipe_b: Recipe | bool = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Any = None,
) -> None:
    """The layout holds an id for each row, or each group's end. `m_indices` is its name in DeepGEMM 2.1."""
    layout = grouped_layout if m_indices is None else m_indices
    grouped_gemm(
        *apply_recipes(a, b, recipe, recipe_a, recipe_b),
        d,
        ids=None if use_psum_layout else layout,
        ends=layout if use_psum_layout else None,
        alignment=_settings.get_mk_alignment_for_contiguous_layout(),
        zero_padding=ensure_zero_padding,
        expected_rows=expected_m_for_psum_layout or 0,
        options=_settings.options,
    )


def m_grouped_fp8_gemm_nt_masked(
    a: Any,
    b: Any,
    d: Any,
    masked_m: Any,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe | str = None,
    recipe_b: Recipe | bool = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Rows past a group's count are left as they are."""
    a, b = apply_recipes(a, b, recipe, recipe_a, recipe_b)
    masked_gemm(a, b, d, masked_m, expected_rows=max(expected_m, 1), options=_settings.options)
