"""DeepGEMM's dense products."""

from typing import Any

from .._gemm import gemm
from . import _settings
from ._recipes import Recipe, apply_recipes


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
) -> None:
    """D = A·Bᵀ + C on torch's current stream. `compiled_dims` and `disable_ue8m0_cast` change nothing."""
    gemm(*apply_recipes(a, b, recipe, recipe_a, recipe_b), d, c=c, options=_settings.options)
