"""What every operation takes besides its tensors, and what every query gives back."""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ._errors import InvalidArgumentError
from ._library import check, text

OPTIONS = struct.Struct("IIPPQ32x")
WORKSPACE_OFFSET, WORKSPACE_FIELDS = 16, struct.Struct("PQ")
#: In the order of their bits.
SWITCHES = "dependent_launch", "batch_invariant", "constant_weights", "trust_pointers", "unsplit_k"
_PLAN_INFO = struct.Struct("QQdI4x16s128s1024s")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings that travel with a call. Make them once and reuse them. ferrogemm.h describes each in full."""

    dependent_launch: bool = False
    batch_invariant: bool = False
    constant_weights: bool = False
    trust_pointers: bool = False
    unsplit_k: bool = False
    sm_budget: int = 0
    kernel: str | None = None
    _packed: bytes = field(init=False, repr=False, compare=False)
    _kernel_text: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        flags = sum(bool(getattr(self, switch)) << bit for bit, switch in enumerate(SWITCHES))
        kernel = None if self.kernel is None else ctypes.create_string_buffer(self.kernel.encode())
        try:
            packed = OPTIONS.pack(flags, self.sm_budget, 0 if kernel is None else ctypes.addressof(kernel), 0, 0)
        except struct.error:
            raise InvalidArgumentError(f"sm_budget is {self.sm_budget!r}, but must be a count, or 0 for all") from None
        object.__setattr__(self, "_packed", packed)
        object.__setattr__(self, "_kernel_text", kernel)

    # The packed form holds an address, so a copy must pack again.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


DEFAULT_OPTIONS = Options()


@dataclass(frozen=True)
class Explanation:
    """How a call would run. `slow` marks a way slower than the device's best, and `text` says why."""

    path: str
    kernel: str
    slow: bool
    workspace_bytes: int
    #: None where the cost model has no estimate.
    estimated_microseconds: float | None
    text: str

    def __str__(self) -> str:
        return f"{self.kernel} ({self.path} path)\n{self.text}"


def query(function: Callable[..., int], context: int | None, args: bytes) -> Explanation:
    buffer = ctypes.create_string_buffer(struct.pack("Q", _PLAN_INFO.size), _PLAN_INFO.size)
    check(function(context, args, buffer))
    _, workspace_bytes, microseconds, slow, path, kernel, words = _PLAN_INFO.unpack(buffer.raw)
    return Explanation(text(path), text(kernel), bool(slow), workspace_bytes, microseconds or None, text(words))
