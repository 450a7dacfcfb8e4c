"""What is timed."""

import collections
from dataclasses import dataclass

OPERATIONS = ("dense", "wgrad", "bf16", "contiguous", "masked", "mqa", "paged")
LARGEST_SIZE = 1 << 30


class BenchError(Exception):
    """Something that the user can put right."""


@dataclass(frozen=True)
class Shape:
    """With groups, `m` is a group's mean rows. For the indexer, the sizes are heads, queries, keys and head size."""

    m: int
    n: int
    k: int
    op: str = "dense"
    groups: int = 1
    suite: str = "shapes"
    name: str = ""

    def __post_init__(self) -> None:
        if self.op not in OPERATIONS:
            raise BenchError(f"op is {self.op!r}, but must be one of {', '.join(OPERATIONS)}")
        for column in ("groups", "m", "n", "k"):
            if not 1 <= getattr(self, column) <= LARGEST_SIZE:
                raise BenchError(f"{column} is {getattr(self, column)}, but must be from 1 to 2^30")
        if self.groups > 1 and self.op in ("dense", "wgrad", "bf16"):
            raise BenchError(f"groups is {self.groups}, but {self.op} has none; set op to contiguous or masked")
        if self.op == "mqa" and self.m > self.n:
            raise BenchError(f"m is {self.m} queries, but they are the last of only {self.n} keys")

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        return f"{self.op} {self.groups} of {sizes}" if self.groups > 1 else f"{self.op} {sizes}"

    def most_bytes(self) -> int:
        """An upper bound on one set of inputs and outputs, with the FP32 copies that making and checking it takes."""
        m, n, k = self.m + 128, self.n + 128, self.k + -self.k % 128
        if self.op == "mqa":
            return 16 * (m * self.groups * k + n * k + self.groups * n + m * n)
        if self.op == "paged":
            return 16 * (self.m * (self.groups * k + n * k + n) + self.groups * n)
        # The rows that a group has room for, and the most that it fills.
        room, rows = (2 * m, 4 * m // 3) if self.op in ("contiguous", "masked") else (m, m)
        return self.groups * (room * (4 * k + 2 * n) + n * k * 9 // 8) + 16 * (rows * k + n * k + rows * n)

    def cpu_seconds(self) -> float:
        """A rough guess at making, checking and timing it on two cores."""
        if self.op in ("mqa", "paged"):
            return 0.1 + 6e-9 * self.m * self.n * self.k * self.groups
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
    return [shape for shape in shapes if shape in kept]
