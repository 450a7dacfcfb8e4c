"""An operator's schema has no structs, so operands, options and activations come in pieces."""

import functools
from typing import Any

import torch

from .._abi import BLOCKS, Activation, DType
from .._arrays import Tensor
from .._errors import InvalidArgumentError, UnsupportedError
from .._options import SWITCHES, Options, Swiglu
from .._tensors import Operand, Packing, as_operand

OPTIONS = "int[] options, str? kernel"
ACTIVATION = "int[] activation, float[] numbers"


def operands(*names: str) -> str:
    return ", ".join(f"Tensor? {name}, Tensor? {name}_scales, int[] {name}_form" for name in names)


def operand_pieces(operand: Any) -> tuple[Any, Any, list[int]]:
    """The form ends in the data's type, if the tensor's own is only that of its bytes."""
    if not isinstance(operand, Operand):
        operand = as_operand(operand)
    if operand.zero_points is not None or operand.global_scales is not None or operand.packing == Packing.AWQ:
        raise UnsupportedError(
            "the operators take no zero points, global scales or AWQ's words; the plain functions do"
        )
    data, form = operand.data, [operand.block_rows, operand.block_k, int(operand.packing)]
    if not isinstance(data, Tensor):
        return data, operand.scales, form
    if not isinstance(data.owner, torch.Tensor) or not (
        torch.compiler.is_compiling() or data == Tensor.of(data.owner, data.dtype)
    ):
        raise InvalidArgumentError("an operator takes a ferrogemm.Tensor only as Tensor.of makes it of a torch tensor")
    return data.owner, operand.scales, [*form, int(data.dtype)]


def operand_from(data: Any, scales: Any, form: list[int]) -> Operand | None:
    if data is None:
        return None
    return Operand(Tensor.of(data, DType(form[3])) if form[3:] else data, scales, form[0], form[1], Packing(form[2]))


def stored_block(dtype: Any, form: list[int]) -> tuple[int, int]:
    """The fewest values of a row that lie apart from the others, and the elements of `dtype` that hold them."""
    if form[3:]:
        return (BLOCKS | {DType.U4X8: (8, 1), DType.U8X4: (4, 1)}).get(DType(form[3]), (1, 1))
    return (2 if dtype.itemsize == 1 and dtype != torch.float8_e4m3fn else 1), 1


def pieces_named(given: dict[str, Any], name: str) -> tuple[Any, Any, list[int]]:
    return given[name], given[f"{name}_scales"], given[f"{name}_form"]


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
