"""An operator's schema has no structs, so operands, options and activations come in pieces."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from .._abi import BLOCKS, Activation, DType
from .._arrays import Tensor
from .._errors import InvalidArgumentError
from .._options import SWITCHES, Options, Swiglu
from .._tensors import Operand, Packing, as_operand

OPTIONS = "int[] options, str? kernel"
ACTIVATION = "int[] activation, float[] numbers"
#: The suffixes of an operand's tensors. Its form follows them.
PARTS = "", "_scales", "_zero_points", "_global_scales"


def operands(*names: str) -> str:
    return ", ".join("".join(f"Tensor? {name}{part}, " for part in PARTS) + f"int[] {name}_form" for name in names)


def operand_pieces(operand: Any) -> tuple[Any, ...]:
    """The form ends in the type of the data and the zero points, if a tensor's own is only that of its bytes."""
    if not isinstance(operand, Operand):
        operand = as_operand(operand)
    form = [operand.block_rows, operand.block_k, int(operand.packing)]
    if isinstance(operand.data, Tensor):
        form.append(int(operand.data.dtype))
    return _owner(operand.data), operand.scales, _owner(operand.zero_points), operand.global_scales, form


def _owner(array: Any) -> Any:
    if not isinstance(array, Tensor):
        return array
    if not isinstance(array.owner, torch.Tensor) or not (
        torch.compiler.is_compiling() or array == Tensor.of(array.owner, array.dtype)
    ):
        raise InvalidArgumentError("an operator takes a ferrogemm.Tensor only as Tensor.of makes it of a torch tensor")
    return array.owner


def operand_from(data: Any, scales: Any, zero_points: Any, global_scales: Any, form: list[int]) -> Operand | None:
    if data is None:
        return None
    if form[3:]:
        data, zero_points = _typed(data, DType(form[3])), _typed(zero_points, DType(form[3]))
    return Operand(data, scales, form[0], form[1], Packing(form[2]), zero_points, global_scales)


def _typed(tensor: Any, dtype: DType) -> Tensor | None:
    if tensor is None:
        return None
    # A traced tensor has no address, and `operand_pieces` needs none.
    return Tensor(0, dtype, (), owner=tensor) if torch.compiler.is_compiling() else Tensor.of(tensor, dtype)


def keywords_from(pieces: Iterator[Any], operands: str, others: str = "") -> dict[str, Any]:
    """Takes the pieces of the arguments that are named, in that order."""
    found: dict[str, Any] = {name: operand_from(*itertools.islice(pieces, len(PARTS) + 1)) for name in operands.split()}
    return found | {name: next(pieces) for name in others.split()}


def matrix_shape(data: Any, form: list[int]) -> tuple[int, int]:
    """The rows and the K of an operand."""
    values, elements = stored_block(data.dtype, form)
    if form[2] == Packing.AWQ:
        return data.shape[-2] * values, data.shape[-1]
    return data.shape[-2], data.shape[-1] // elements * values


def stored_block(dtype: Any, form: list[int]) -> tuple[int, int]:
    """The fewest values of a row that lie apart from the others, and the elements of `dtype` that hold them."""
    if form[3:]:
        return (BLOCKS | {DType.U4X8: (8, 1), DType.U8X4: (4, 1)}).get(DType(form[3]), (1, 1))
    return (2 if dtype.itemsize == 1 and dtype != torch.float8_e4m3fn else 1), 1


def pieces_named(given: dict[str, Any], name: str) -> tuple[Any, ...]:
    return tuple(given[name + part] for part in (*PARTS, "_form"))


def option_pieces(options: Options) -> tuple[list[int], str | None]:
    return [options.sm_budget, *(int(getattr(options, switch)) for switch in SWITCHES)], options.kernel


@functools.lru_cache(256)
def options_from(kernel: str | None, sm_budget: int, *switches: int) -> Options:
    return Options(sm_budget=sm_budget, kernel=kernel, **dict(zip(SWITCHES, map(bool, switches), strict=True)))


def activation_pieces(activation: Swiglu) -> tuple[list[int], list[float]]:
    numbers = activation.limit, activation.alpha, activation.beta
    return [int(activation.kind), activation.interleave], [float(number) for number in numbers]


def activation_from(form: list[int], numbers: list[float]) -> Swiglu:
    return Swiglu(kind=Activation(form[0]), interleave=form[1], limit=numbers[0], alpha=numbers[1], beta=numbers[2])
