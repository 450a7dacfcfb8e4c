"""Packs arrays into the bytes of fg_tensor and fg_operand. This is the cost of a call, so torch has a short cut."""

import struct
from typing import Any

from ._arrays import current_stream, describe, is_torch, output_device
from ._errors import InvalidArgumentError
from ._tensors import CPU, DType, Operand, Tensor

_MAX_RANK = 4
_BY_RANK = [struct.Struct("QII" + 2 * f"{rank}q{8 * (_MAX_RANK - rank)}x").pack for rank in range(_MAX_RANK + 1)]
_OPERAND_TAIL = struct.Struct("III20x")
_DEFAULT_TAIL = bytes(_OPERAND_TAIL.size)
ABSENT = _BY_RANK[0](0, 0, 0)

# Filled as torch's tensor classes and element types are met.
_torch_classes: set[type] = set()
_torch_dtypes: dict[Any, int] = {}


def locate(name: str, output: Any, stream: Any) -> tuple[int, int]:
    """The device and stream of a call, from its output."""
    device = output.get_device() if type(output) in _torch_classes else output_device(name, output)
    if stream is None:
        return device, current_stream(output, device)
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise InvalidArgumentError(
            f"stream is a {type(stream).__name__}, but must be a torch or CuPy stream, or a handle"
        )
    return device, handle


def check_writable(name: str, output: Any) -> None:
    """For the outputs other than the one that locates a call."""
    locate(name, output, 0)


def pack_tensor(name: str, array: Any, device: int, stream: int) -> bytes:
    if type(array) in _torch_classes and array.get_device() == device and not array.is_neg():
        shape, dtype = array.shape, _torch_dtypes.get(array.dtype)
        if dtype and 0 < (rank := len(shape)) <= _MAX_RANK:
            return _BY_RANK[rank](array.data_ptr(), dtype, rank, *shape, *array.stride())
    return ABSENT if array is None else _pack_any(name, array, device, stream)


def pack_tensors(device: int, stream: int, **arrays: Any) -> bytes:
    return b"".join([pack_tensor(name, array, device, stream) for name, array in arrays.items()])


def pack_counts(**counts: int) -> bytes:
    """32-bit fields, in the order given."""
    try:
        return struct.pack(f"{len(counts)}I", *counts.values())
    except struct.error:
        raise _not_counts(**counts) from None


def pack_integers(name: str, array: Any, device: int, stream: int) -> bytes:
    """Elsewhere, 32-bit integers are packed scales."""
    packed = pack_tensor(name, array, device, stream)
    return packed[:8] + bytes([DType.I32]) + packed[9:] if packed[8] == DType.UE8M0X4 else packed


def pack_indices(device: int, stream: int, **arrays: Any) -> bytes:
    return b"".join([pack_integers(name, array, device, stream) for name, array in arrays.items()])


def pack_operand(names: tuple[str, str, str], operand: Any, device: int, stream: int) -> bytes:
    """`names` are those of the operand, its data and its scales."""
    if isinstance(operand, Operand):
        try:
            tail = _OPERAND_TAIL.pack(operand.block_rows, operand.block_k, operand.packing)
        except struct.error:
            raise _not_counts(block_rows=operand.block_rows, block_k=operand.block_k, packing=operand.packing) from None
    elif not isinstance(operand, (tuple, list)):
        operand, tail = (operand, None), _DEFAULT_TAIL
    elif len(operand) == 2:
        tail = _DEFAULT_TAIL
    else:
        raise InvalidArgumentError(f"{names[0]} must be an array, a (data, scales) pair or a ferrogemm.Operand")
    return pack_tensor(names[1], operand[0], device, stream) + pack_tensor(names[2], operand[1], device, stream) + tail


def operand_names(name: str) -> tuple[str, str, str]:
    return name, f"{name}.data", f"{name}.scales"


_A, _B = operand_names("a"), operand_names("b")


def pack_product(a: Any, b: Any, d: Any, device: int, stream: int) -> bytes:
    return (
        pack_operand(_A, a, device, stream) + pack_operand(_B, b, device, stream) + pack_tensor("d", d, device, stream)
    )


def check_device(name: str, tensor: Tensor, device: int) -> None:
    if tensor.device != device:
        raise InvalidArgumentError(f"{name} is on {_place(tensor.device)}, but the output is on {_place(device)}")


def _pack_any(name: str, array: Any, device: int, stream: int) -> bytes:
    tensor = describe(name, array, stream=stream)
    if is_torch(array) and tensor.dtype != DType.E2M1:
        _torch_classes.add(type(array))
        _torch_dtypes[array.dtype] = int(tensor.dtype)
    check_device(name, tensor, device)
    rank = len(tensor.shape)
    # To the C library, rank 0 means absent.
    if not 0 < rank <= _MAX_RANK:
        raise InvalidArgumentError(f"{name} has {rank} axes, but must have 1 to {_MAX_RANK}")
    try:
        return _BY_RANK[rank](tensor.address, tensor.dtype, rank, *tensor.shape, *tensor.element_strides())
    except struct.error:
        raise InvalidArgumentError(
            f"{name} is {tensor}, which needs 64-bit integers and a stride for each axis"
        ) from None


def _not_counts(**counts: int) -> InvalidArgumentError:
    stated = ", ".join(f"{name} is {value!r}" for name, value in counts.items() if value)
    return InvalidArgumentError(f"{stated}, but each must be an integer in [0, 2^32)")


def _place(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"
