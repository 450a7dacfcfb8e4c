"""DeepGEMM's ways of stating the scales' block sizes."""

from collections.abc import Sequence
from typing import Any

from .._errors import InvalidArgumentError
from .._tensors import Operand

Recipe = Sequence[int] | None


def apply_recipes(a: Any, b: Any, recipe: Recipe, recipe_a: Any, recipe_b: Any) -> tuple[Any, Any]:
    # DeepGEMM 2.1 has compiled_dims and disable_ue8m0_cast where later versions have recipe_a and recipe_b.
    match (recipe, None, None) if isinstance(recipe_a, str) else (recipe, recipe_a, recipe_b):
        case None, None, None:
            return a, b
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
