"""What the operations share between packing their tensors and calling the library."""

import struct
from collections.abc import Callable
from typing import Any

from ._context import Context, shared_contexts
from ._errors import InvalidArgumentError
from ._library import check
from ._options import Explanation, Options, query

_SIZE = struct.Struct("Q")


def argument_struct(options: Options, *fields: bytes) -> bytes:
    body = b"".join((options._packed, *fields))
    return _SIZE.pack(_SIZE.size + len(body)) + body


def pack_counts(**counts: int) -> bytes:
    """32-bit fields, in the order given."""
    try:
        return struct.pack(f"{len(counts)}I", *counts.values())
    except struct.error:
        stated = ", ".join(f"{name} is {value!r}" for name, value in counts.items() if value)
        raise InvalidArgumentError(f"{stated}, but each must be an integer in [0, 2^32)") from None


def run(function: Callable[..., int], context: Context | None, device: int, args: bytes, stream: Any) -> None:
    check(function((context or shared_contexts[device])._handle, args, stream))


def explain(function: Callable[..., int], context: Context | None, device: int, args: bytes) -> Explanation:
    return query(function, (context or shared_contexts[device])._handle, args)
