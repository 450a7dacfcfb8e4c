"""DeepGEMM's dense products: D = A·Bᵀ + C on torch's current stream.

In a name, `t` in front means that A comes as [K, M], and `n` behind that B comes as [K, N]. `compiled_dims` and
`disable_ue8m0_cast` change nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._products import gemm
from . import _settings
from ._operands import Recipe, apply_recipes, output_of, permuted


def fp8_gemm_nt(
    a: Any,
    b: Any,
    d: Any,
    c: Any = None,
    recipe: Recipe = None,
    recipe_a: Recipe | str = None,
    recipe_b: Recipe | bool = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: Any = None,
) -> None:
    gemm(
        *apply_recipes(a, b, recipe, recipe_a, recipe_b),
        c=c,
        **output_of(d, epilogue, alpha),
        options=_settings.options,
    )


def bf16_gemm_nt(
    a: Any, b: Any, d: Any, c: Any = None, compiled_dims: str = "nk", alpha: float | None = None, epilogue: Any = None
) -> None:
    """It takes FP16 too."""
    gemm(a, b, c=c, **output_of(d, epilogue, alpha), options=_settings.options)


def fp8_gemm_nt_skip_head_mid(
    a: Any,
    b: Any,
    d: Any,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Each head of `d` has (left, mid, right) columns, of which the middle ones are not written."""
    gemm(*apply_recipes(a, b, recipe), d, heads=head_splits, options=_settings.options)


def in_layout(product_nt: Callable[..., None], layout: str) -> Callable[..., None]:
    def product(a: Any, b: Any, *rest: Any, **keywords: Any) -> None:
        product_nt(permuted(a) if layout[0] == "t" else a, permuted(b) if layout[1] == "n" else b, *rest, **keywords)

    product.__name__ = product.__qualname__ = product_nt.__name__.replace("_nt", f"_{layout}")
    product.__doc__ = f"As `{product_nt.__name__}`, in the layout `{layout}`."
    return product


fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = (in_layout(fp8_gemm_nt, layout) for layout in ("nn", "tn", "tt"))
bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (in_layout(bf16_gemm_nt, layout) for layout in ("nn", "tn", "tt"))
