"""What is timed."""

import collections
from dataclasses import dataclass, replace

from . import formats

OPERATIONS = ("dense", "wgrad", "bf16", "contiguous", "masked", "mqa", "paged")
LAYERS = ("linear", "moe")
OF_LAYERS = "format", "top_k", "calls"
COLUMNS = "suite", "name", "op", "groups", "m", "n", "k", *OF_LAYERS
LARGEST_SIZE = 1 << 30


class BenchError(Exception):
    """Something that the user can put right."""


@dataclass(frozen=True)
class Shape:
    """With groups, `m` is a group's mean rows. For the indexer, the sizes are heads, queries, keys and head size.

    For `moe` they are experts, tokens, an expert's width and a token's.
    """

    m: int
    n: int
    k: int
    op: str = "dense"
    groups: int = 1
    suite: str = "shapes"
    name: str = ""
    #: The rest is for layers. Experts whose down weights have a format of their own have two, parted by a slash.
    format: str = ""
    top_k: int = 0
    #: In one step of a model.
    calls: int = 0

    def __post_init__(self) -> None:
        if self.op not in OPERATIONS + LAYERS:
            raise BenchError(f"op is {self.op!r}, but must be one of {', '.join(OPERATIONS + LAYERS)}")
        for column in ("groups", "m", "n", "k"):
            if not 1 <= getattr(self, column) <= LARGEST_SIZE:
                raise BenchError(f"{column} is {getattr(self, column)}, but must be from 1 to 2^30")
        if self.groups > 1 and self.op in ("dense", "wgrad", "bf16", "linear"):
            raise BenchError(f"groups is {self.groups}, but {self.op} has none; set op to contiguous or masked")
        if self.op == "mqa" and self.m > self.n:
            raise BenchError(f"m is {self.m} queries, but they are the last of only {self.n} keys")
        if self.op == "moe" and not 1 <= self.top_k <= self.groups:
            raise BenchError(
                f"top_k is {self.top_k}, but must be from 1 to the {self.groups} experts that groups gives"
            )
        for name, k in zip(
            self.formats(), {"linear": [self.k], "moe": [self.k, self.n]}.get(self.op, []), strict=False
        ):
            if name not in formats.NAMES or self.format.count("/") > (self.op == "moe"):
                raise BenchError(f"format is {self.format!r}, but must be one of {', '.join(formats.NAMES)}")
            if k % formats.k_step(name):
                raise BenchError(
                    f"rows of weights have {k} values, but {formats.k_step(name)} must divide that in {name}"
                )

    def cells(self) -> dict[str, object]:
        """By the columns of a table."""
        return {name: getattr(self, name) or "" for name in COLUMNS}

    def formats(self) -> tuple[str, str]:
        """Of a layer's first weights, and of any second."""
        first, _, second = (self.format or "fp8").partition("/")
        return first, second or first

    def multiplies_in_fp8(self) -> bool:
        return formats.meets_fp8_tokens(self.formats()[0]) if self.op in LAYERS else self.op != "bf16"

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}" + f" in {self.format or 'fp8'}" * (self.op in LAYERS)
        if self.op == "moe":
            return f"moe {self.top_k} of {self.groups}, {sizes}"
        return f"{self.op} {self.groups} of {sizes}" if self.groups > 1 else f"{self.op} {sizes}"

    def most_bytes(self) -> int:
        """An upper bound on one set of inputs and outputs, with the FP32 copies that making and checking it takes."""
        m, n, k = self.m + 128, self.n + 128, self.k + -self.k % 128
        if self.op == "mqa":
            return 16 * (m * self.groups * k + n * k + self.groups * n + m * n)
        if self.op == "paged":
            return 16 * (self.m * (self.groups * k + n * k + n) + self.groups * n)
        if self.op == "moe":
            stored = max(formats.bytes_of(name, n, k) for name in self.formats())
            return 4 * self.groups * stored + 32 * n * k + 8 * m * (self.top_k * (n + k) + 2 * k + self.groups)
        # The rows that a group has room for, and the most that it fills.
        room, rows = (2 * m, 4 * m // 3) if self.op in ("contiguous", "masked") else (m, m)
        return self.groups * (room * (4 * k + 2 * n) + n * k * 9 // 8) + 16 * (rows * k + n * k + rows * n)

    def cpu_seconds(self) -> float:
        """A rough guess at making, checking and timing it on two cores."""
        if self.op in ("mqa", "paged"):
            return 0.1 + 6e-9 * self.m * self.n * self.k * self.groups
        if self.op == "moe":
            return 0.1 + 3 * self.n * self.k * (2e-8 * self.groups + self.top_k * (1e-8 + 1e-10 * self.m))
        return 0.1 + self.groups * self.n * self.k * (6e-8 + 4e-10 * self.m)


def for_the_cpu(shapes: list[Shape], seconds: float) -> list[Shape]:
    """Those that fit the time, in their order. The suites take turns, each with its smallest first."""
    turns, kept = collections.Counter[str](), set[Shape]()

    def turn_of(shape: Shape) -> int:
        turns[shape.suite] += 1
        return turns[shape.suite]

    for shape in sorted(sorted(shapes, key=Shape.cpu_seconds), key=turn_of):
        if shape.cpu_seconds() <= seconds / 2 or not kept:
            seconds -= shape.cpu_seconds()
            kept.add(shape)
    # Part of a step is no estimate of it.
    cut = {shape.m for shape in shapes if shape.calls and shape not in kept}
    return [replace(shape, calls=0) if shape.m in cut else shape for shape in shapes if shape in kept]
