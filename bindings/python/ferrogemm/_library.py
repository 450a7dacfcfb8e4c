"""Loads the C library. Structs are passed as packed bytes, which is ten times quicker than ctypes' Structures."""

import ctypes
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _abi
from ._errors import BY_STATUS, InternalError, WorkspaceError


class Layout(struct.Struct):
    """The members of a C struct, but for any that are structs themselves."""

    def __init__(self, name: str) -> None:
        self.codes = {member: code for member, code in _abi.STRUCTS[name].items() if code not in _abi.STRUCTS}
        if "reserved" in self.codes:
            self.codes["reserved"] = f"{struct.calcsize(self.codes['reserved'])}x"
        super().__init__("".join(self.codes.values()))
        self._members = [member for member in self.codes if member != "reserved"]

    def offset_of(self, member: str) -> int:
        return struct.calcsize("".join(list(self.codes.values())[: list(self.codes).index(member)]))

    def of(self, **values: Any) -> bytes:
        """Members that are not given are zero."""
        values["struct_size"] = self.size
        return self.pack(*[values.get(member, 0) for member in self._members])

    def filled_by(self, function: Callable[..., int], *arguments: Any) -> dict[str, Any]:
        """Calls a function whose last argument is such a struct, and returns its members."""
        buffer = ctypes.create_string_buffer(struct.pack("Q", self.size), self.size)
        check(function(*arguments, buffer))
        found = zip(self._members, self.unpack(buffer.raw), strict=True)
        return {member: text(value) if isinstance(value, bytes) else value for member, value in found}


def _load() -> ctypes.CDLL:
    path = Path(__file__).with_name("libferrogemm.so")
    if not path.exists():
        raise ImportError(f"{path} is missing: install ferrogemm with pip, or run `make build` in its checkout")
    loaded = ctypes.CDLL(str(path))
    for name, (result, arguments) in _abi.FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()


def check(status: int) -> None:
    if status:
        # In a variable here, the error would make a cycle, which keeps every caller's tensors until it is collected.
        raise _last_error(status)


def _last_error(status: int) -> Exception:
    error = BY_STATUS.get(status, InternalError)(text(library.fg_last_error()))
    if isinstance(error, WorkspaceError):
        error.needed_bytes = library.fg_last_needed_workspace()
    return error


def text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def version() -> str:
    return text(library.fg_version())
