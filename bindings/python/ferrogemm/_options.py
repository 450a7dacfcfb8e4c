"""What operations take besides their tensors, and what a query gives back."""

import ctypes
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _abi
from ._abi import Activation, Scoring
from ._errors import InvalidArgumentError
from ._library import Layout

OPTIONS, _PLAN_INFO = Layout("fg_options"), Layout("fg_plan_info")
SWITCHES = "dependent_launch", "batch_invariant", "constant_weights", "trust_pointers", "unsplit_k"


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
        flags = sum(getattr(_abi, f"FG_{switch.upper()}") for switch in SWITCHES if getattr(self, switch))
        kernel = None if self.kernel is None else ctypes.create_string_buffer(self.kernel.encode())
        try:
            packed = OPTIONS.of(
                flags=flags, sm_budget=self.sm_budget, kernel=0 if kernel is None else ctypes.addressof(kernel)
            )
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


@dataclass(frozen=True, kw_only=True)
class Swiglu:
    """An activation: by default g · sigmoid(alpha · g) · (u + beta), where g = min(gate, limit) and u is up in ±limit.

    `kind` picks another, as docs/moe.md lists them.
    Gate and up rows take turns in runs of `interleave`, gate first; with 0, all gate rows come first. gpt-oss has
    `Swiglu(interleave=1, limit=7, alpha=1.702, beta=1)`.
    """

    interleave: int = 0
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0
    kind: Activation = Activation.SILU

    @property
    def has_gate(self) -> bool:
        return self.kind != Activation.RELU2


@dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses each token's experts, from its product with `weights` [E, H] and any `bias` [E], or from `logits` [T, E].

    `correction_bias`, [E] or [T, E], is added to the scores for choosing, and not for weighing. With `groups`, a token
    chooses within the best `top_groups`. The chosen scores are divided by their sum if `renormalize`, and then
    multiplied by `scale`. Tokens for which `is_padding` [T] is true get ids of -1 and weights of 0.
    """

    weights: Any = None
    bias: Any = None
    logits: Any = None
    correction_bias: Any = None
    is_padding: Any = None
    scoring: Scoring = Scoring.SOFTMAX
    groups: int = 0
    top_groups: int = 0
    renormalize: bool = False
    scale: float = 1.0


DEFAULT_OPTIONS, SILU = Options(), Swiglu()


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

    @property
    def why_slow(self) -> str:
        """The line of `text` that says so, where `slow` is set."""
        lines = self.text.splitlines()
        return next((line for line in lines if "because" in line), lines[-1])

    def __str__(self) -> str:
        return f"{self.kernel} ({self.path} path)\n{self.text}"


def query(function: Callable[..., int], context: int | None, args: bytes) -> Explanation:
    info = _PLAN_INFO.filled_by(function, context, args)
    microseconds = info["estimated_microseconds"] or None
    return Explanation(
        info["path"], info["kernel"], bool(info["slow"]), info["workspace_bytes"], microseconds, info["text"]
    )
