"""Keeps arrays alive until a stream is done with them, where their own library would not."""

import ctypes
import functools
import queue
import threading
from ctypes import byref, c_int, c_void_p
from typing import Any

from ._errors import DriverError

_LAST_DEFAULT_STREAM = 2
_BLOCKING_WITHOUT_TIMING = 3
_RELAXED_CAPTURE = 2

# A graph may be replayed at any time.
_held_for_graphs: list[Any] = []


def hold_until_done(device: int, stream: int, arrays: list[Any], capsules: list[Any]) -> None:
    """Nobody else can keep `capsules`, but in a graph the arrays are the caller's to keep, as any others are."""
    context, event, status = _context_of(device, stream), c_void_p(), c_int()
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        if status.value:
            return _held_for_graphs.extend(capsules)
        _call("cuEventCreate", byref(event), _BLOCKING_WITHOUT_TIMING)
        _call("cuEventRecord", event, c_void_p(stream))
        return _waiting().put((context, event, arrays + capsules))
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _context_of(device: int, stream: int) -> c_void_p:
    """The one that the library has launched in."""
    context, current_device = c_void_p(), c_int()
    if stream > _LAST_DEFAULT_STREAM:
        _call("cuStreamGetCtx", c_void_p(stream), byref(context))
    elif _driver().cuCtxGetDevice(byref(current_device)) == 0 and current_device.value == device:
        _call("cuCtxGetCurrent", byref(context))
    else:
        # The library holds it for as long as the process lasts.
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuDevicePrimaryCtxRelease_v2", device)
    return context


@functools.cache
def _waiting() -> queue.SimpleQueue[tuple[c_void_p, c_void_p, list[Any]]]:
    def release_in_turn() -> None:
        # Or its waits would spoil another thread's capture.
        _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE)))
        while True:
            context, event, held = waiting.get()
            # A failure means that the work has ended too, and the owner of the stream will hear of it.
            _driver().cuCtxSetCurrent(context)
            _driver().cuEventSynchronize(event)
            _driver().cuEventDestroy_v2(event)
            held.clear()

    waiting: queue.SimpleQueue[tuple[c_void_p, c_void_p, list[Any]]] = queue.SimpleQueue()
    threading.Thread(target=release_in_turn, name="ferrogemm releases arrays", daemon=True).start()
    return waiting


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_driver(), function)(*arguments):
        raise DriverError(f"{function} failed with {code}")
