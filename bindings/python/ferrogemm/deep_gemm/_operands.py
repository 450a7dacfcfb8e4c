"""DeepGEMM's ways of stating operands: pairs, recipes, transposes and epilogues."""

from collections.abc import Sequence
from typing import Any

from .._arrays import is_torch
from .._errors import InvalidArgumentError, UnsupportedError
from .._tensors import Operand
from .epilogue import FP8CastWithClamp, _Epilogue
from .utils._torch import torch

Recipe = Sequence[int] | None


def apply_recipes(a: Any, b: Any, recipe: Recipe, recipe_a: Any = None, recipe_b: Any = None) -> tuple[Any, Any]:
    # DeepGEMM 2.1 has compiled_dims and disable_ue8m0_cast where later versions have recipe_a and recipe_b.
    match (recipe, None, None) if isinstance(recipe_a, str) else (recipe, recipe_a, recipe_b):
        case None, None, None:
            if type(a) is type(b) is tuple and len(a) == len(b) == 2 and not _is_packed(b[1]):
                return a, b
            b_rows = 1 if isinstance(b, (tuple, list)) and _is_packed(b[-1]) else 128
            a_k, b_k = (32 if _is_fp4(each[0] if isinstance(each, (tuple, list)) else each) else 128 for each in (a, b))
            return _with_block("a", a, 1, a_k), _with_block("b", b, b_rows if b_k == 128 else 1, b_k)
        case (a_rows, b_rows, block_k), None, None:
            return _with_block("a", a, a_rows, block_k), _with_block("b", b, b_rows, block_k)
        case None, (a_rows, a_k), (b_rows, b_k):
            return _with_block("a", a, a_rows, a_k), _with_block("b", b, b_rows, b_k)
    raise InvalidArgumentError(
        f"recipe is {recipe}, recipe_a {recipe_a} and recipe_b {recipe_b}, but give either a recipe of three sizes, "
        "or both of the others with two each"
    )


def permuted(operand: Any, *order: int) -> Any:
    """A tensor, or both of a pair. With no order, the last two axes are swapped."""
    if isinstance(operand, (tuple, list)):
        return tuple(permuted(part, *order) for part in operand)
    if not is_torch(operand) or (operand.dim() != len(order) if order else operand.dim() < 2):
        found = list(operand.shape) if is_torch(operand) else operand
        raise InvalidArgumentError(f"an argument is {found}, but must be a tensor of {len(order) or '2 or 3'} axes")
    return operand.permute(order) if order else operand.mT


def output_of(d: Any, epilogue: Any, alpha: float | None = None) -> dict[str, Any]:
    """The keywords of `gemm` for D, which may come with its scales."""
    if isinstance(d, (tuple, list)):
        if epilogue is not None or len(d) != 2:
            raise InvalidArgumentError("d has several parts, so it must be (data, scales), with no epilogue")
        d, epilogue = d[0], FP8CastWithClamp(d[1])
    if epilogue is not None and (not isinstance(epilogue, _Epilogue) or alpha is not None):
        raise InvalidArgumentError(
            f"epilogue is {epilogue!r}, but must come from deep_gemm.epilogue, and without alpha"
        )
    return {"d": d} | (epilogue.keywords if epilogue else {} if alpha is None else {"alpha": alpha})


def grouped_output_of(d: Any, epilogue: Any) -> dict[str, Any]:
    if "d_scales" in (output := output_of(d, epilogue)):
        raise UnsupportedError("FP8 output is for dense products and einsums, as in DeepGEMM")
    return output


def _is_packed(scales: Any) -> bool:
    """Packed scales come with a row for each row of data."""
    return getattr(scales, "dtype", None) is torch.int32 if is_torch(scales) else False


def _is_fp4(data: Any) -> bool:
    return is_torch(data) and str(data.dtype) in ("torch.int8", "torch.float4_e2m1fn_x2")


def _with_block(name: str, pair: Any, rows: int, k: int) -> Operand:
    if is_torch(pair) and pair.dim() >= 2 and rows > 0 and k > 0:
        *batch, height, width = pair.shape
        width *= 1 + _is_fp4(pair)
        pair = pair, pair.new_ones((), dtype=torch.float32).expand(*batch, -(-height // rows), -(-width // k))
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise InvalidArgumentError(f"{name} must be a (data, scales) pair, or a tensor whose scales are 1")
    return Operand(pair[0], pair[1], rows, k)
