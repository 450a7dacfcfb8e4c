"""Packs each kind of field of an operation's struct. This is the cost of a call, so torch has a short cut."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from . import _abi
from ._arrays import Tensor, current_stream, describe, device_of, is_torch
from ._errors import InvalidArgumentError
from ._library import Layout
from ._options import Router, Swiglu
from ._tensors import CPU, DType, Operand, Packing

_TENSOR, _OPERAND_TAIL, _SWIGLU, _ROUTER_TAIL = map(Layout, ("fg_tensor", "fg_operand", "fg_swiglu", "fg_router"))
_ROUTER_TENSORS, _EXTENSION_TENSORS = (
    [member for member, code in _abi.STRUCTS[name].items() if code == "fg_tensor"]
    for name in ("fg_router", "fg_operand_extension")
)
_DTYPE_AT, _PACKING_AT, _AXES = _TENSOR.offset_of("dtype"), _OPERAND_TAIL.offset_of("packing"), _TENSOR.codes["shape"]
_MAX_RANK = int(_AXES[:-1])
_BY_RANK = [
    struct.Struct(_TENSOR.format.replace(_AXES, f"{rank}q{8 * (_MAX_RANK - rank)}x")).pack
    for rank in range(_MAX_RANK + 1)
]
_ABSENT, _DEFAULT_TAIL, _COUNT = bytes(_TENSOR.size), bytes(_OPERAND_TAIL.size), struct.Struct("I").pack
_LAYOUT_KINDS = _abi.FG_LAYOUT_IDS, _abi.FG_LAYOUT_ENDS, _abi.FG_LAYOUT_OFFSETS, _abi.FG_LAYOUT_SIZES
_NO_OPERAND, _NO_ROUTER = 2 * _ABSENT + _DEFAULT_TAIL, len(_ROUTER_TENSORS) * _ABSENT + bytes(_ROUTER_TAIL.size)
_OFF, _ON = _COUNT(0), _COUNT(1)

# Filled as torch's tensor classes and element types are met.
_torch_classes: set[type] = set()
_torch_dtypes: dict[Any, int] = {}


class Call:
    """Where an operation runs, which its first output says, and the arrays that packing has met."""

    __slots__ = "arrays", "described", "device", "extensions", "has_stream", "outputs", "stream"

    def __init__(self, stream: Any, outputs: dict[str, Any]) -> None:
        name, first = next(iter(outputs.items()))
        self.outputs, self.has_stream = outputs, stream is not None
        self.device: int = first.get_device() if type(first) in _torch_classes else device_of(name, first)
        self.stream = current_stream(first, self.device) if stream is None else _handle_of(stream)
        self.arrays: list[tuple[str, Any]] = []
        #: Those that took no short cut.
        self.described: list[Tensor] = []
        self.extensions: tuple[Any, ...] = ()


def _pack_tensor(name: str, array: Any, call: Call) -> bytes:
    if array is None:
        return _ABSENT
    call.arrays.append((name, array))
    if type(array) in _torch_classes and array.get_device() == call.device and not array.is_neg():
        shape, dtype = array.shape, _torch_dtypes.get(array.dtype)
        if dtype and 0 < (rank := len(shape)) <= _MAX_RANK:
            return _BY_RANK[rank](array.data_ptr(), dtype, rank, *shape, *array.stride())
    return _pack_any(name, array, call)


def _pack_indices(name: str, array: Any, call: Call) -> bytes:
    """Elsewhere, 32-bit integers are packed scales."""
    packed = _pack_tensor(name, array, call)
    if packed[_DTYPE_AT] != DType.UE8M0X4:
        return packed
    return packed[:_DTYPE_AT] + bytes([DType.I32]) + packed[_DTYPE_AT + 1 :]


def _pack_operand(name: str, operand: Any, call: Call) -> bytes:
    if operand is None:
        return _NO_OPERAND
    if isinstance(operand, Operand):
        extension = 0 if operand.zero_points is operand.global_scales is None else _extension_of(name, operand, call)
        try:
            tail = _OPERAND_TAIL.pack(operand.block_rows, operand.block_k, operand.packing, extension)
        except struct.error:
            raise _not_counts(block_rows=operand.block_rows, block_k=operand.block_k, packing=operand.packing) from None
    elif not isinstance(operand, (tuple, list)):
        operand, tail = (operand, None), _DEFAULT_TAIL
    elif len(operand) == 2:
        tail = _DEFAULT_TAIL
    else:
        raise InvalidArgumentError(f"{name} must be an array, a (data, scales) pair or a ferrogemm.Operand")
    data = _pack_tensor(data_name := name + ".data", operand[0], call)
    if data[_DTYPE_AT] == DType.E2M1 and tail[_PACKING_AT] != Packing.FP4_V1 and data_name not in call.outputs:
        check_not_repacked(data_name, operand[0])
    return data + _pack_tensor(name + ".scales", operand[1], call) + tail


def _extension_of(name: str, operand: Operand, call: Call) -> int:
    """The address of a struct that lasts as long as the call."""
    tensors = b"".join(_pack_tensor(f"{name}.{part}", getattr(operand, part), call) for part in _EXTENSION_TENSORS)
    extension = ctypes.create_string_buffer(struct.pack("Q", 8 + len(tensors)) + tensors)
    call.extensions += (extension,)
    return ctypes.addressof(extension)


def _pack_count(name: str, count: int, _: Call) -> bytes:
    try:
        return _COUNT(count)
    except struct.error:
        raise InvalidArgumentError(f"{name} is {count!r}, but must be an integer in [0, 2^32)") from None


def _pack_number(name: str, number: float, _: Call) -> bytes:
    try:
        return bytes(ctypes.c_float(number))
    except (TypeError, OverflowError):
        raise InvalidArgumentError(f"{name} is {number!r}, but must be a number") from None


def _pack_heads(name: str, heads: Sequence[int] | None, call: Call) -> bytes:
    if heads is None:
        return 3 * _OFF
    if len(heads) != 3 or not any(heads):
        raise InvalidArgumentError(f"{name} is {heads}, but must be a head's (left, gap, right) columns")
    return b"".join(
        [_pack_count(part, count, call) for part, count in zip(("left", "gap", "right"), heads, strict=True)]
    )


def _pack_swiglu(name: str, swiglu: Swiglu, _: Call) -> bytes:
    if not isinstance(swiglu, Swiglu):
        raise InvalidArgumentError(f"{name} is {swiglu!r}, but must be a ferrogemm.Swiglu")
    try:
        packed = _SWIGLU.of(**vars(swiglu))
    except (struct.error, OverflowError):
        raise InvalidArgumentError(
            f"{name} is {swiglu}, but needs a count, three FP32 numbers and an Activation"
        ) from None
    # To the C library, 0 means the default.
    if not (ctypes.c_float(swiglu.limit).value and ctypes.c_float(swiglu.alpha).value):
        raise InvalidArgumentError(f"{name} is {swiglu}, but its limit and alpha cannot be 0")
    return packed


def _pack_router(name: str, router: Router | None, call: Call) -> bytes:
    if router is None:
        return _NO_ROUTER
    if not isinstance(router, Router) or (router.weights is None and router.logits is None):
        raise InvalidArgumentError(f"{name} must be a ferrogemm.Router with weights or logits")
    try:
        tail = _ROUTER_TAIL.pack(
            router.scoring, router.groups, router.top_groups, bool(router.renormalize), router.scale
        )
    except (struct.error, OverflowError):
        raise InvalidArgumentError(f"{name} needs a Scoring, two counts of groups and an FP32 scale") from None
    # To the C library, 0 means the default.
    if not ctypes.c_float(router.scale).value:
        raise InvalidArgumentError(f"{name}.scale cannot be 0")
    return b"".join([_pack_tensor(f"{name}.{each}", getattr(router, each), call) for each in _ROUTER_TENSORS]) + tail


#: By the names that tools/generate/fields.rs gives them.
PACKERS: dict[str, Callable[[str, Any, Call], bytes]] = {
    "tensor": _pack_tensor,
    "indices": _pack_indices,
    "operand": _pack_operand,
    "count": _pack_count,
    "flag": lambda _name, flag, _call: _ON if flag else _OFF,
    "number": _pack_number,
    "heads": _pack_heads,
    "swiglu": _pack_swiglu,
    "router": _pack_router,
}


def one_layout(*ids_ends_offsets_sizes: Any) -> dict[str, Any]:
    """The fields for the one that is given."""
    given = [each for each in zip(ids_ends_offsets_sizes, _LAYOUT_KINDS, strict=True) if each[0] is not None]
    if len(given) != 1:
        raise InvalidArgumentError(f"{len(given)} layouts are given, but exactly one must be")
    return {"layout": given[0][0], "layout_kind": given[0][1]}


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
