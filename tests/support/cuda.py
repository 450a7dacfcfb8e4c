"""Just enough of the CUDA driver for the tests, so that a GPU host needs no torch."""

import contextlib
import ctypes
import functools
import gc
from ctypes import byref, c_size_t, c_uint64, c_void_p

# Lets the next kernel start, idles for a while, and only then copies bytes.
_LATE_COPY = b"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry late_copy(.param .u64 to, .param .u64 from, .param .u64 bytes, .param .u64 nanoseconds) {
    .reg .u64 to_, from_, bytes_, end, now, i, at;
    .reg .u32 value;
    .reg .pred p;
    griddepcontrol.launch_dependents;
    ld.param.u64 to_, [to];
    ld.param.u64 from_, [from];
    ld.param.u64 bytes_, [bytes];
    ld.param.u64 end, [nanoseconds];
    mov.u64 now, %globaltimer;
    add.u64 end, end, now;
IDLE:
    mov.u64 now, %globaltimer;
    setp.lt.u64 p, now, end;
    @p bra IDLE;
    mov.u32 value, %tid.x;
    cvt.u64.u32 i, value;
COPY:
    setp.ge.u64 p, i, bytes_;
    @p ret;
    add.u64 at, from_, i;
    ld.global.u8 value, [at];
    add.u64 at, to_, i;
    st.global.u8 [at], value;
    add.u64 i, i, 256;
    bra COPY;
}
"""


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(_driver(), name)(*arguments)
    assert status == 0, f"{name} failed with {status}"


def create(name, *arguments):
    """Calls a function whose first argument receives a handle."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def start():
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))


def allocate(size):
    return create("cuMemAlloc_v2", c_size_t(size)).value


def free(address):
    _driver().cuMemFree_v2(c_uint64(address))


@contextlib.contextmanager
def allocate_on_stream(size, stream):
    address = create("cuMemAllocAsync", c_size_t(size), c_void_p(stream))
    yield address.value
    call("cuMemFreeAsync", address, c_void_p(stream))


def synchronize():
    call("cuCtxSynchronize")


def fill(address, size, byte):
    call("cuMemsetD8_v2", c_uint64(address), byte, c_size_t(size))


@contextlib.contextmanager
def filled(size, byte):
    address = allocate(size)
    try:
        fill(address, size, byte)
        synchronize()  # our streams do not wait for the default one
        yield address
    finally:
        free(address)


@contextlib.contextmanager
def before_unmapped_page(array):
    """Yields the address of a copy, after whose last byte nothing is mapped."""
    page, pinned, on_device, read_and_write = c_size_t(2 << 20), 1, 1, 3
    properties = (ctypes.c_int * 8)(pinned, 0, on_device, 0)
    start = create("cuMemAddressReserve", c_size_t(2 * page.value), c_size_t(0), c_uint64(0), c_uint64(0))
    memory = create("cuMemCreate", page, properties, c_uint64(0))
    call("cuMemMap", start, page, c_size_t(0), memory, c_uint64(0))
    try:
        call("cuMemSetAccess", start, page, (ctypes.c_int * 3)(on_device, 0, read_and_write), c_size_t(1))
        address = start.value + page.value - array.nbytes
        upload(address, array)
        yield address
    finally:
        synchronize()
        call("cuMemUnmap", start, page), call("cuMemRelease", memory)
        call("cuMemAddressFree", start, c_size_t(2 * page.value))


def upload(address, array):
    call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
    synchronize()


def download(array, address):
    synchronize()
    call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes))
    return array


def copy_on_stream(stream, to, source, size):
    call("cuMemcpyDtoDAsync_v2", c_uint64(to), c_uint64(source), c_size_t(size), c_void_p(stream))


def wait_for_word(stream, address, least):
    call("cuStreamWaitValue32_v2", c_void_p(stream), c_uint64(address), least, 0)


def new_stream():
    non_blocking = 1
    return create("cuStreamCreate", non_blocking).value


@contextlib.contextmanager
def capture(stream):
    """Captures in the strictest mode, and yields a function that replays the graph afterwards."""
    graph, runnable = c_void_p(), c_void_p()
    # Freeing an earlier test's memory would spoil it.
    gc.disable(), call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
    try:
        yield lambda: call("cuGraphLaunch", runnable, c_void_p(stream))
    finally:
        call("cuStreamEndCapture", c_void_p(stream), byref(graph)), gc.enable()
    call("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))


@functools.cache
def _late_copy_kernel():
    major, code = ctypes.c_int(), _LATE_COPY
    call("cuDeviceGetAttribute", byref(major), 75, 0)
    if major.value < 9:
        code = code.replace(b"sm_90", b"sm_80").replace(b"griddepcontrol.launch_dependents;", b"")
    return create("cuModuleGetFunction", create("cuModuleLoadData", code), b"late_copy")


def late_copy(stream, to=0, source=0, size=0, *, milliseconds, blocks=1, shared_bytes=0):
    values = [c_uint64(value) for value in (to, source, size, int(milliseconds * 1e6))]
    arguments = (c_void_p * 4)(*map(ctypes.addressof, values))
    call(
        "cuLaunchKernel", _late_copy_kernel(), blocks, 1, 1, 256, 1, 1, shared_bytes, c_void_p(stream), arguments, None
    )
