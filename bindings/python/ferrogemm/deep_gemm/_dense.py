"""DeepGEMM's dense products."""

from collections.abc import Sequence
from typing import Any

from .._errors import InvalidArgumentError
from .._gemm import gemm
from .._tensors import Operand
from . import _settings

Recipe = Sequence[int] | None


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
    if isinstance(recipe_a, str):  # DeepGEMM 2.1 has compiled_dims and disable_ue8m0_cast in these places
        recipe_a = recipe_b = None
    if recipe is not None or recipe_a is not None or recipe_b is not None:
        a, b = _apply_recipes(a, b, recipe, recipe_a, recipe_b)
    gemm(a, b, d, c=c, options=_settings.options)


def _apply_recipes(a: Any, b: Any, recipe: Recipe, recipe_a: Any, recipe_b: Any) -> tuple[Operand, Operand]:
    match recipe, recipe_a, recipe_b:
        case (a_rows, b_rows, block_k), None, None:
            return _with_block("a", a, a_rows, block_k), _with_block("b", b, b_rows, block_k)
        case None, (a_rows, a_k), (b_rows, b_k):
            return _with_block("a", a, a_rows, a_k), _with_block("b", b, b_rows, b_k)
    raise InvalidArgumentError(
        f"recipe is {recipe}, recipe_a {recipe_a} and recipe_b {recipe_b}, but give either a recipe of three sizes, "
        "or both of the others with two each"
    )


def _with_block(name: str, pair: Any, rows: int, k: int) -> Operand:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise InvalidArgumentError(f"{name} must be a (data, scales) pair")
    return Operand(pair[0], pair[1], rows, k)
