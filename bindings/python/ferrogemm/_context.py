"""Contexts, and what the library knows without one."""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from . import _abi
from ._errors import InvalidArgumentError
from ._library import Layout, check, library, text
from ._tensors import CPU

_CONTEXT_ARGS, _CONTEXT_INFO = Layout("fg_context_args"), Layout("fg_context_info")
_PATHS = {
    None: _abi.FG_PATH_DEFAULT,
    "hopper": _abi.FG_PATH_HOPPER,
    "sm120": _abi.FG_PATH_SM120,
    "portable": _abi.FG_PATH_PORTABLE,
    "portable16": _abi.FG_PATH_PORTABLE16,
}


@dataclass(frozen=True)
class ContextInfo:
    """The device behind a context. `path` is one that `Context.cuda` takes, "cpu", or for an old card "none"."""

    name: str
    path: str
    compute_capability: tuple[int, int]
    sm_count: int
    #: Why it has not the path that its card should have. Else it is empty.
    remark: str = ""


class Context:
    """Where operations run. Make one with `cuda`, `cpu` or `model`; any thread may use it.

    Calls without a context share one for each device. A CUDA context lasts as long as the process.
    """

    _handle: int | None

    def __init__(self, *_: object) -> None:
        raise TypeError("make a Context with Context.cuda(), Context.cpu() or Context.model()")

    @classmethod
    def _create(
        cls, backend: int, *, device: int = 0, threads: int = 0, model: str = "", path: str | None = None
    ) -> "Context":
        if path not in tuple(_PATHS):
            raise InvalidArgumentError(f"path is {path!r}, but must be one of {tuple(_PATHS)}")
        if not (0 <= device < 2**32 and 0 <= threads < 2**32):
            raise InvalidArgumentError(f"device is {device} and threads is {threads}, but each must be in [0, 2^32)")
        name, handle = ctypes.create_string_buffer(model.encode()), ctypes.c_void_p()
        args = _CONTEXT_ARGS.of(
            backend=backend, device=device, threads=threads, path=_PATHS[path], model=ctypes.addressof(name)
        )
        check(library.fg_context_create(args, ctypes.byref(handle)))
        context = cls.__new__(cls)
        context._handle = handle.value
        # Graphs and queued work use a CUDA context's kernels, so the garbage collector must not decide when they go.
        if backend != _abi.FG_BACKEND_CUDA:
            weakref.finalize(context, library.fg_context_destroy, handle).atexit = False
        return context

    @classmethod
    def cuda(cls, device: int = 0, *, path: str | None = None) -> "Context":
        """Runs on a GPU, in the CUDA context that PyTorch and the CUDA runtime use.

        `path` is "hopper", "sm120", "portable" or "portable16". By default it is FERROGEMM_PATH, or the card's best.
        """
        return cls._create(_abi.FG_BACKEND_CUDA, device=device, path=path)

    @classmethod
    def cpu(cls, threads: int = 0) -> "Context":
        """Runs on host memory, with up to `threads` threads; 0 for one on each core."""
        return cls._create(_abi.FG_BACKEND_CPU, threads=threads)

    @classmethod
    def model(cls, gpu: str, *, path: str | None = None) -> "Context":
        """Answers queries as a card such as "h100", "a100" or "rtx5090" would, and runs nothing."""
        return cls._create(_abi.FG_BACKEND_MODEL, model=gpu, path=path)

    def info(self) -> ContextInfo:
        return _describe(library.fg_context_describe, self._handle)

    def preload(self) -> None:
        """Loads every kernel now, so that no later call can wait for the GPU."""
        check(library.fg_preload(self._handle))

    def __reduce__(self) -> str:
        raise TypeError("a ferrogemm.Context cannot be copied or pickled")


class _SharedContexts(dict[int, Context]):
    def __missing__(self, device: int) -> Context:
        with _creation:
            return self.get(device) or self.setdefault(device, Context.cpu() if device == CPU else Context.cuda(device))


_creation = threading.Lock()
shared_contexts = _SharedContexts()


def device_count() -> int:
    """Counts the GPUs, or raises NoDeviceError. This starts the driver, so do not call it before a fork."""
    count = ctypes.c_uint32()
    check(library.fg_device_count(ctypes.byref(count)))
    return count.value


def device_info(device: int = 0) -> ContextInfo:
    """Describes a GPU without making a context on it. This starts the driver."""
    return _describe(library.fg_device_describe, device)


def _describe(function: Callable[..., int], subject: int | None) -> ContextInfo:
    info = _CONTEXT_INFO.filled_by(function, subject)
    capability = divmod(info["compute_capability"], 10)
    return ContextInfo(info["name"], info["path"], capability, info["sm_count"], info["remark"])


def kernel_names() -> list[str]:
    """The catalogue of GPU kernels, each of which `Options.kernel` can force."""
    return [text(name) for name in itertools.takewhile(bool, map(library.fg_kernel_name, itertools.count()))]
