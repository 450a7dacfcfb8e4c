"""DeepGEMM's M-grouped products. `compiled_dims` and `disable_ue8m0_cast` change nothing."""

from typing import Any

from .._errors import InvalidArgumentError
from .._products import grouped_gemm, masked_gemm
from . import _settings
from ._dense import in_layout
from ._operands import Recipe, apply_recipes, grouped_output_of

_SIGNAL_ROWS = 64


def m_grouped_bf16_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Any,
    grouped_layout: Any = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: Any = None,
    *,
    m_indices: Any = None,
) -> None:
    """The layout holds an id for each row, or each group's end. `m_indices` is its name in DeepGEMM 2.1.

    Every row whose id is -1 is zeroed. With ends, `ensure_zero_padding` zeroes each group's up to the alignment.
    """
    layout = grouped_layout if m_indices is None else m_indices
    grouped_gemm(
        a,
        b,
        **grouped_output_of(d, epilogue),
        ids=None if use_psum_layout else layout,
        ends=layout if use_psum_layout else None,
        alignment=_settings.get_mk_alignment_for_contiguous_layout(),
        zero_padding=ensure_zero_padding if use_psum_layout else "all",
        expected_rows=expected_m_for_psum_layout or 0,
        options=_settings.options,
    )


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
    *rest: Any,
    **keywords: Any,
) -> None:
    """From `use_psum_layout` on, the arguments are those of `m_grouped_bf16_gemm_nt_contiguous`."""
    a, b = apply_recipes(a, b, recipe, recipe_a, recipe_b)
    m_grouped_bf16_gemm_nt_contiguous(a, b, d, grouped_layout, compiled_dims, *rest, **keywords)


m_grouped_bf16_gemm_nn_contiguous = in_layout(m_grouped_bf16_gemm_nt_contiguous, "nn")
m_grouped_fp8_gemm_nn_contiguous = in_layout(m_grouped_fp8_gemm_nt_contiguous, "nn")


def m_grouped_bf16_gemm_nt_masked(
    a: Any,
    b: Any,
    d: Any,
    masked_m: Any,
    expected_m: int,
    compiled_dims: str = "nk",
    epilogue: Any = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Any = None,
) -> tuple[int, int] | None:
    """Rows past a group's count are left as they are.

    With `enable_overlap` it returns (block_m, threshold): an entry of the zeroed `signal` reaches the threshold once
    its block of rows is in memory. Entries count columns and not tiles, so `max_block_n` changes nothing.
    """
    if enable_overlap and signal is None:
        raise InvalidArgumentError("enable_overlap is set, but there is no signal")
    signal = signal.view(-1) if enable_overlap else None
    output = grouped_output_of(d, epilogue)
    masked_gemm(
        a, b, **output, counts=masked_m, expected_rows=max(expected_m, 1), signal=signal, options=_settings.options
    )
    return (_SIGNAL_ROWS, d.shape[-1]) if enable_overlap else None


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
    epilogue: Any = None,
    **overlap: Any,
) -> tuple[int, int] | None:
    """It takes the overlap keywords of `m_grouped_bf16_gemm_nt_masked`."""
    a, b = apply_recipes(a, b, recipe, recipe_a, recipe_b)
    return m_grouped_bf16_gemm_nt_masked(a, b, d, masked_m, expected_m, compiled_dims, epilogue, **overlap)
