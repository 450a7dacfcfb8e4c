"""Puts arrays on a device in any layout, with poison all round them."""

import weakref

import numpy as np

from ferrogemm import CPU, DType, Tensor, WorkspaceError

from . import cuda
from .formats import GGUF_BYTES, GGUF_VALUES, decode

GUARD_BYTES = 512
# NaN in every floating-point format here.
POISON = 0xFF


def padded(multiple, extra=0):
    """A layout whose rows are padded to a multiple, and then by `extra`."""

    def strides(shape):
        pitch = -(-shape[-1] // multiple) * multiple + extra
        return (shape[-2] * pitch, pitch, 1)[-len(shape) :] if len(shape) > 1 else (1,)

    return strides


row_major = padded(1)


def column_major(shape):
    return (shape[-2] * shape[-1], 1, shape[-2])[-len(shape) :]


def aligned_column_major(shape):
    """DeepGEMM's layout of the tokens' scales."""
    pitch = -(-shape[-2] // 4) * 4
    return (pitch * shape[-1], 1, pitch)[-len(shape) :]


def transposed(shape):
    """Column-major, with columns that TMA can address."""
    pitch = -(-shape[-2] // 16) * 16
    return (pitch * shape[-1], 1, pitch)[-len(shape) :]


def batch_in_the_middle(shape):
    return (shape[2], shape[0] * shape[2], 1)


def backwards(shape):
    return tuple(-stride for stride in row_major(shape))


def every_other(shape):
    return tuple(2 * stride for stride in row_major(shape))


class Placed:
    """`bits` on `device`, `offset` elements past an aligned address."""

    def __init__(self, device, bits, dtype, layout=row_major, offset=0):
        self.device, self.bits_type, strides = device, bits.dtype, layout(bits.shape)
        reaches = [
            stride * max(extent - 1, 0) * bits.itemsize for stride, extent in zip(strides, bits.shape, strict=True)
        ]
        self.start = GUARD_BYTES + offset * bits.itemsize - sum(min(reach, 0) for reach in reaches)
        size = self.start + sum(max(reach, 0) for reach in reaches) + GUARD_BYTES
        spare = np.full(size + 256, POISON, np.uint8)
        self.host = spare[-spare.ctypes.data % 256 :][:size]
        self.base = self.host.ctypes.data
        if device != CPU:
            self.base = cuda.allocate(size)
            weakref.finalize(self, cuda.free, self.base)
        self.strides, self.shape = strides, bits.shape
        shape = bits.shape
        if dtype == DType.E2M1 or dtype in GGUF_BYTES:
            values, size = (GGUF_VALUES[dtype], GGUF_BYTES[dtype]) if dtype in GGUF_BYTES else (2, 1)
            shape = (*shape[:-1], shape[-1] * values // size)
            strides = (*(stride * values // size for stride in strides[:-1]), strides[-1])
        self.tensor = Tensor(self.base + self.start, dtype, shape, strides, device)
        self.write(bits)

    def write(self, bits):
        self._view(self.host)[...] = bits
        if self.device != CPU:
            cuda.upload(self.base, self.host)

    def poison(self):
        self.write(np.iinfo(self.bits_type).max)

    def bits(self):
        """The elements, after checking that the guards and the padding still hold poison."""
        everything = self.host.copy() if self.device == CPU else cuda.download(np.empty_like(self.host), self.base)
        bits = self._view(everything).copy()
        self._view(everything)[...] = np.iinfo(self.bits_type).max
        assert (everything == POISON).all(), "bytes outside the tensor were written"
        return bits

    def values(self):
        return decode(self.bits(), self.tensor.dtype)

    def is_untouched(self):
        return (self.bits() == np.iinfo(self.bits_type).max).all()

    def _view(self, buffer):
        strides = [stride * self.bits_type.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.bits_type, buffer, self.start, strides)


def with_workspace(device, operation, explain, *arguments, stream=None, **keywords):
    """Runs the operation, with poisoned workspace of just the stated size if it asks for some."""
    try:
        operation(*arguments, stream=stream, **keywords)
    except WorkspaceError:
        workspace = Placed(
            device, np.full(explain(*arguments, **keywords).workspace_bytes, POISON, np.uint8), DType.UE8M0
        )
        operation(*arguments, stream=stream, workspace=workspace.tensor, **keywords)
        workspace.bits()  # waits, and checks the guards
