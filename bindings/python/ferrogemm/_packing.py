"""Packs arrays into the bytes of fg_tensor and fg_operand. This is the cost of a call, so torch has a short cut."""

import struct
from typing import Any

from ._arrays import current_stream, describe, device_of, is_torch
from ._errors import InvalidArgumentError
from ._tensors import CPU, DType, Operand, Packing, Tensor

_MAX_RANK = 4
_BY_RANK = [struct.Struct("QII" + 2 * f"{rank}q{8 * (_MAX_RANK - rank)}x").pack for rank in range(_MAX_RANK + 1)]
_OPERAND_TAIL = struct.Struct("III20x")
_DEFAULT_TAIL = bytes(_OPERAND_TAIL.size)
ABSENT = _BY_RANK[0](0, 0, 0)

# Filled as torch's tensor classes and element types are met.
_torch_classes: set[type] = set()
_torch_dtypes: dict[Any, int] = {}


class Call:
    """Where an operation runs, which its first output says, and the arrays that packing has met."""

    __slots__ = "arrays", "described", "device", "has_stream", "outputs", "stream"

    def __init__(self, stream: Any, outputs: dict[str, Any]) -> None:
        name, first = next(iter(outputs.items()))
        self.outputs, self.has_stream = outputs, stream is not None
        self.device: int = first.get_device() if type(first) in _torch_classes else device_of(name, first)
        self.stream = current_stream(first, self.device) if stream is None else _handle_of(stream)
        self.arrays: list[tuple[str, Any]] = []
        #: Those that took no short cut.
        self.described: list[Tensor] = []


def pack_tensor(name: str, array: Any, call: Call) -> bytes:
    if array is None:
        return ABSENT
    call.arrays.append((name, array))
    if type(array) in _torch_classes and array.get_device() == call.device and not array.is_neg():
        shape, dtype = array.shape, _torch_dtypes.get(array.dtype)
        if dtype and 0 < (rank := len(shape)) <= _MAX_RANK:
            return _BY_RANK[rank](array.data_ptr(), dtype, rank, *shape, *array.stride())
    return _pack_any(name, array, call)


def pack_tensors(call: Call, **arrays: Any) -> bytes:
    return b"".join([pack_tensor(name, array, call) for name, array in arrays.items()])


def pack_counts(**counts: int) -> bytes:
    """32-bit fields, in the order given."""
    try:
        return struct.pack(f"{len(counts)}I", *counts.values())
    except struct.error:
        raise _not_counts(**counts) from None


def pack_integers(name: str, array: Any, call: Call) -> bytes:
    """Elsewhere, 32-bit integers are packed scales."""
    packed = pack_tensor(name, array, call)
    return packed[:8] + bytes([DType.I32]) + packed[9:] if packed[8] == DType.UE8M0X4 else packed


def pack_indices(call: Call, **arrays: Any) -> bytes:
    return b"".join([pack_integers(name, array, call) for name, array in arrays.items()])


def pack_layout(call: Call, ids: Any, ends: Any, offsets: Any, sizes: Any) -> bytes:
    """The tensor, and its kind."""
    given = [(kind, layout) for kind, layout in enumerate((ids, ends, offsets, sizes), start=1) if layout is not None]
    if len(given) != 1:
        raise InvalidArgumentError(f"{len(given)} layouts are given, but exactly one must be")
    kind, layout = given[0]
    return pack_integers("layout", layout, call) + pack_counts(kind=kind)


def pack_operand(names: tuple[str, str, str], operand: Any, call: Call) -> bytes:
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
    data = pack_tensor(names[1], operand[0], call)
    if data[8] == DType.E2M1 and tail[8] != Packing.FP4_V1 and names[1] not in call.outputs:
        check_not_repacked(names[1], operand[0])
    return data + pack_tensor(names[2], operand[1], call) + tail


def operand_names(name: str) -> tuple[str, str, str]:
    return name, f"{name}.data", f"{name}.scales"


_A, _B = operand_names("a"), operand_names("b")


def pack_product(a: Any, b: Any, d: Any, call: Call) -> bytes:
    return pack_operand(_A, a, call) + pack_operand(_B, b, call) + pack_tensor("d", d, call)


def describe_for(call: Call, name: str, array: Any) -> Tensor:
    tensor = describe(name, array, stream=call.stream)
    # Whether other host memory is pinned, the library finds out.
    may_be_pinned = tensor.device == CPU and (not is_torch(tensor.owner) or tensor.owner.is_pinned())
    if tensor.device != call.device and (name in call.outputs or not may_be_pinned):
        raise InvalidArgumentError(f"{name} is on {_place(tensor.device)}, but the output is on {_place(call.device)}")
    if name in call.outputs and not tensor.writable:
        raise InvalidArgumentError(f"{name} is read-only, but it is the output; for JAX, see ferrogemm.jax.call")
    call.described.append(tensor)
    return tensor


def note_repacked(array: Any) -> None:
    """Torch counts a tensor's writes, except in inference mode, so the note lapses with the next one."""
    if is_torch(array) and not array.is_inference():
        array._ferrogemm_repacked_at = array._version


def check_not_repacked(name: str, array: Any) -> None:
    array = array.owner if isinstance(array, Tensor) else array
    if hasattr(array, "_ferrogemm_repacked_at") and array._ferrogemm_repacked_at == array._version:
        raise InvalidArgumentError(f"{name} has been repacked, so pass the operand that repack_fp4 returned")


def _handle_of(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise InvalidArgumentError(
            f"stream is a {type(stream).__name__}, but must be a torch or CuPy stream, or a handle"
        )
    return handle


def _pack_any(name: str, array: Any, call: Call) -> bytes:
    tensor = describe_for(call, name, array)
    if is_torch(array) and tensor.dtype != DType.E2M1:
        _torch_classes.add(type(array))
        _torch_dtypes[array.dtype] = int(tensor.dtype)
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
