"""Reads address, type and layout from the arrays of other libraries, without importing any of them."""

import dataclasses
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from . import _dlpack
from ._abi import BLOCKS
from ._errors import InvalidArgumentError, UnsupportedError
from ._tensors import CPU, DType

# Plain integers are scales, or as int8 pairs of E2M1: E4M3 data that is kept as bytes has to say so, with Tensor.of.
_DTYPES_BY_NAME = {
    "float32": DType.F32,
    "bfloat16": DType.BF16,
    "float16": DType.F16,
    "float8_e4m3fn": DType.E4M3,
    "float8_e8m0fnu": DType.UE8M0,
    "uint8": DType.UE8M0,
    "int32": DType.UE8M0X4,
    "uint32": DType.UE8M0X4,
    "int64": DType.I64,
    "bool": DType.BOOL,
    "int8": DType.E2M1,
    "float4_e2m1fn_x2": DType.E2M1,
}
_PACKED_SCALES = "is read as four UE8M0 scales a word"
_READINGS = {
    "uint8": "is read as UE8M0 scales; view FP4 as int8, and FP8 as float8_e4m3fn, "
    "or name the type, as in Tensor.of(array, DType.E2M1) or DType.GGUF_Q8_0",
    "int8": "is read as two FP4 (E2M1) values a byte",
    "int32": _PACKED_SCALES,
    "uint32": _PACKED_SCALES,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Memory by address. Strides count elements, and default to row-major. For a query, the address may be 0."""

    address: int
    dtype: DType
    shape: Sequence[int]
    strides: Sequence[int] | None = None
    device: int = CPU
    writable: bool = True
    owner: Any = dataclasses.field(default=None, repr=False, compare=False)
    #: A DLPack export that the memory lasts no longer than.
    capsule: Any = dataclasses.field(default=None, repr=False, compare=False)
    #: For messages, the type that the array's own library gives it.
    type_name: str = dataclasses.field(default="", repr=False, compare=False)

    @staticmethod
    def of(array: Any, dtype: DType | None = None) -> "Tensor":
        """Describes an array. `dtype` reads its bits as a type of the same size, or its bytes as E2M1 or GGUF."""
        return describe("the array", array, dtype)

    def element_strides(self) -> Sequence[int]:
        if self.strides is not None:
            return self.strides
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]


def is_torch(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def describe(name: str, array: Any, dtype: DType | None = None, stream: int | None = None) -> Tensor:
    """`stream` is where the array will be used. DLPack makes it wait for the work that fills the array."""
    if not isinstance(array, Tensor) or dtype is not None:
        return _count_values(name, _describe_storage(name, array, dtype, stream))
    if stream is not None and array.owner is not None and _is_foreign(array.owner):
        _dlpack.export(name, array.owner, array.device, stream)
    return array


def describe_memory(like: Any, address: int, device: int) -> Tensor:
    """Row-major memory with the shape and type of `like`."""
    type_name = type_name_of(like)
    dtype = _element_type("an array", type_name, 8 * like.dtype.itemsize, None)
    return _count_values("an array", Tensor(address, dtype, tuple(like.shape), None, device, type_name=type_name))


def type_name_of(array: Any) -> str:
    return array.type_name if isinstance(array, Tensor) else str(array.dtype).removeprefix("torch.")


def _is_foreign(array: Any) -> bool:
    """Whether DLPack is the only way to read it."""
    return not is_torch(array) and hasattr(array, "__dlpack__") and not hasattr(array, "__array_interface__")


def _count_values(name: str, tensor: Tensor) -> Tensor:
    """Arrays hold FP4 and GGUF as bytes, but the library counts their values."""
    if tensor.dtype not in BLOCKS or not tensor.shape:
        return tensor
    (values, size), (*outer, last) = BLOCKS[tensor.dtype], tensor.element_strides()
    if tensor.shape[-1] % size or any(stride % size for stride, n in zip(outer, tensor.shape, strict=False) if n > 1):
        raise InvalidArgumentError(
            f"{name} has shape {tuple(tensor.shape)} and strides {(*outer, last)}, "
            f"but rows of {tensor.dtype.name} are whole blocks of {size} bytes"
        )
    shape = (*tensor.shape[:-1], tensor.shape[-1] // size * values)
    return dataclasses.replace(tensor, shape=shape, strides=(*(stride // size * values for stride in outer), last))


def _describe_storage(name: str, array: Any, dtype: DType | None, stream: int | None) -> Tensor:
    if is_torch(array):
        if array.is_neg():
            raise InvalidArgumentError(f"{name} is a lazily negated view; call resolve_neg() on it")
        element = _element_type(name, type_name_of(array), 8 * array.element_size(), dtype)
        return Tensor(array.data_ptr(), element, tuple(array.shape), array.stride(), array.get_device(), owner=array)
    if interface := getattr(array, "__array_interface__", None):
        size, (address, read_only) = array.dtype.itemsize, interface["data"]
        if not array.dtype.isnative or any(stride % size for stride in array.strides):
            raise InvalidArgumentError(f"{name} has a foreign byte order, or strides that are not whole elements")
        element = _element_type(name, type_name_of(array), 8 * size, dtype)
        strides = [stride // size for stride in array.strides]
        return Tensor(address, element, array.shape, strides, CPU, not read_only, array)
    if hasattr(array, "__dlpack__"):
        return _describe_export(name, array, dtype, stream)
    kind = type(array).__name__
    raise InvalidArgumentError(f"{name} is a {kind}, but must be a torch, NumPy or DLPack array, or a ferrogemm.Tensor")


def _describe_export(name: str, array: Any, dtype: DType | None, stream: int | None) -> Tensor:
    device = _dlpack.device_of(name, array)
    found = _dlpack.export(name, array, device, current_stream(array, device) if stream is None else stream)
    element = _element_type(name, found.type_name, found.bits, dtype)
    # CuPy and JAX also describe their own memory, by another protocol.
    own_address, read_only = getattr(array, "__cuda_array_interface__", {}).get("data", (None, None))
    is_own = own_address == found.address
    writable = not read_only and (is_own if found.writable is None else found.writable)
    capsule = None if is_own else found.capsule
    return Tensor(found.address, element, found.shape, found.strides, device, writable, array, capsule)


def device_of(name: str, array: Any) -> int:
    # A DLPack export ties the array to a stream, which is not known yet.
    return _dlpack.device_of(name, array) if _is_foreign(array) else describe(name, array).device


def current_stream(array: Any, device: int) -> int:
    """The stream on which the array's own library would queue work now."""
    if isinstance(array, Tensor):
        array = array.owner
    if device == CPU or array is None:
        return 0
    if is_torch(array):
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))
    return int(getattr(array, "__cuda_array_interface__", {}).get("stream") or 0)


def in_users_words(message: str, arrays: list[tuple[str, Any]]) -> str:
    """The library speaks of the type that an array of integers is read as, and not of the one that it has."""
    for name, array in arrays:
        passed = type_name_of(array) if hasattr(array, "dtype") else ""
        if passed not in _READINGS:
            continue
        as_read = rf"(?<![\w.])({re.escape(name)} (has type|is \[[^]]*\] of)) {_DTYPES_BY_NAME[passed].name}\b"
        message, is_named = re.subn(as_read, rf"\1 {passed}", message)
        # An operand's data sets the shape that its scales must have.
        subject = re.escape(name).replace("data", "(data|scales)")
        is_usual = passed == "uint8" and not name.endswith(".data")
        is_meant = not is_usual and re.search(rf"(?<![\w.]){subject} (has|is \[|is absent|E2M1)", message)
        if (is_named or is_meant) and (name.endswith((".data", ".scales")) or name in ("input", "output")):
            message += f" ({name} is {list(array.shape)} of {passed}, which {_READINGS[passed]})"
    return message


def _element_type(name: str, type_name: str, bits: int, wanted: DType | None) -> DType:
    if wanted is not None:
        if max(wanted.bits, 8) != bits:
            raise InvalidArgumentError(f"{name} has {bits}-bit elements, so it cannot be read as {wanted.name}")
        return wanted
    if type_name not in _DTYPES_BY_NAME:
        error = UnsupportedError if type_name.startswith(("float8", "float4")) else InvalidArgumentError
        raise error(f"{name} has type {type_name}, but the types known are {', '.join(_DTYPES_BY_NAME)}")
    return _DTYPES_BY_NAME[type_name]
