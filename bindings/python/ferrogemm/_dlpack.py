"""Reads an array through DLPack. The capsule alone says what the memory holds, and keeps it alive."""

import ctypes
from typing import Any, NamedTuple

from ._errors import InvalidArgumentError
from ._tensors import CPU

_HOST_DEVICES = {1, 3}  # ordinary and pinned
_CUDA_DEVICES = {2, 13}  # ordinary and managed
LEGACY_DEFAULT_STREAM = 1
_VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn",
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    """The capsule stays unconsumed, so its own destructor gives the memory back."""

    capsule: Any
    address: int
    type_name: str
    bits: int
    shape: list[int]
    strides: list[int] | None
    #: Whether a write reaches the array. None if the capsule is too old to say.
    writable: bool | None


def device_of(name: str, array: Any) -> int:
    kind, ordinal = map(int, array.__dlpack_device__())
    if kind not in _HOST_DEVICES | _CUDA_DEVICES:
        raise InvalidArgumentError(f"{name} is on a DLPack device of type {kind}, but must be on the CPU or CUDA")
    return CPU if kind in _HOST_DEVICES else ordinal


def export(name: str, array: Any, device: int, stream: int) -> Export:
    """`stream` then waits for the work that fills the array."""
    where = {} if device == CPU else {"stream": stream or LEGACY_DEFAULT_STREAM}
    try:
        capsule = array.__dlpack__(**where, max_version=_VERSION)
    except TypeError:  # how the protocol has an older producer answer
        capsule = array.__dlpack__(**where)
    return read(name, capsule)


def read(name: str, capsule: Any) -> Export:
    if _name_of(capsule) == b"dltensor_versioned":
        whole = _Versioned.from_address(_open(capsule, b"dltensor_versioned"))
        if whole.version[0] != _VERSION[0]:
            raise InvalidArgumentError(f"{name} has DLPack version {whole.version[0]}, but {_VERSION[0]} was asked for")
        found, writable = whole.tensor, not whole.flags & (_READ_ONLY | _IS_COPIED)
    else:
        found, writable = _DLTensor.from_address(_open(capsule, b"dltensor")), None
    scalar = _NAMED.get(found.code) or f"{_KINDS.get(found.code, f'code{found.code}_')}{found.bits}"
    type_name = scalar if found.lanes == 1 else f"{scalar}_x{found.lanes}"
    layout = found.shape[: found.ndim], found.strides[: found.ndim] if found.strides else None
    return Export(capsule, found.data + found.byte_offset, type_name, found.bits * found.lanes, *layout, writable)
