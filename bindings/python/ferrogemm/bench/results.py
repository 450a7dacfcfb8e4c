"""The times of one card, and their CSV file. Every later release reads each version of that format."""

import csv
import dataclasses
import io
import math
from dataclasses import dataclass, field
from pathlib import Path

from .shapes import BenchError, Shape
from .tables import read_text

# Far more than any run writes.
_MOST_MEBIBYTES = 64
#: Version 1 has no layers, and so none of their three columns.
FORMAT_VERSION = 2
RIVALS = ("deep_gemm", "cublaslt")
# A floor below this is less than a launch costs.
_LAUNCH_US = 2.0
# A spreadsheet takes what starts so for a formula. The quote that prevents that must itself be escaped.
_ESCAPED = tuple("=+-@\t\r'")


@dataclass(frozen=True)
class Setting:
    """Where and how the times were taken. `mode` is chained, isolated, constant-weights or unsplit."""

    card: str
    driver: str
    versions: str
    date: str
    mode: str
    read_gb_per_s: float
    fp8_tflops: float


@dataclass(frozen=True)
class Result:
    """An entrant that failed or was wrong has no time, and `notes` says why."""

    shape: Shape
    flops: int = 0
    bytes: int = 0
    path: str = ""
    kernel: str = ""
    slow: bool = False
    notes: str = ""
    microseconds: dict[str, float] = field(default_factory=dict)

    @property
    def ours(self) -> float | None:
        return self.microseconds.get("ferrogemm")

    def ratio(self, *rivals: str) -> float | None:
        """The time of the best of them over ours."""
        theirs = [self.microseconds[rival] for rival in rivals or RIVALS if rival in self.microseconds]
        return min(theirs) / self.ours if theirs and self.ours else None

    def floor(self, setting: Setting) -> tuple[float, str]:
        """The least microseconds that the card allows, and what sets them."""
        math_us = self.flops / setting.fp8_tflops / 1e6 * (1 if self.shape.multiplies_in_fp8() else 2)
        least, bound = max((self.bytes / setting.read_gb_per_s / 1e3, "memory"), (math_us, "math"))
        return least, bound if least > _LAUNCH_US else "launch" if least else ""


@dataclass(frozen=True)
class Run:
    setting: Setting
    results: list[Result]

    def suites(self) -> dict[str, list[Result]]:
        suites: dict[str, list[Result]] = {}
        for result in self.results:
            suites.setdefault(result.shape.suite, []).append(result)
        return suites

    def steps(self) -> dict[int, tuple[int, float]]:
        """By a model's tokens: its calls in one step, and their microseconds. A step with a failure is left out."""
        counted = [result for result in self.results if result.shape.calls]
        steps = {m: [each for each in counted if each.shape.m == m] for m in sorted({each.shape.m for each in counted})}
        return {
            m: (sum(each.shape.calls for each in step), sum(each.shape.calls * (each.ours or 0) for each in step))
            for m, step in steps.items()
            if all(each.ours for each in step)
        }

    def figures(self, result: Result) -> dict[str, float | None]:
        """What follows from a result's times."""
        per_us = 1 / result.ours if result.ours else None
        floor = result.floor(self.setting)[0]
        amounts = {"tflops": result.flops / 1e6, "gb_per_s": result.bytes / 1e3, "floor_share": floor}
        rates = {name: per_us and amount * per_us for name, amount in amounts.items()}
        return rates | {f"over_{rival}": result.ratio(rival) for rival in RIVALS}

    def to_csv(self) -> str:
        rows = [self._row(result) for result in self.results]
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        return text.getvalue()

    def _row(self, result: Result) -> dict[str, object]:
        times = {f"{entrant}_us": result.microseconds.get(entrant) for entrant in ("ferrogemm", *RIVALS)}
        plan = {"bound": result.floor(self.setting)[1], "slow": int(result.slow), "path": result.path}
        rest = {
            "kernel": result.kernel,
            "notes": result.notes,
            "flops": result.flops or None,
            "bytes": result.bytes or None,
        }
        first = {"format_version": FORMAT_VERSION}
        return {
            **first,
            **result.shape.cells(),
            **times,
            **self.figures(result),
            **plan,
            **rest,
            **dataclasses.asdict(self.setting),
        }

    @staticmethod
    def read(path: Path) -> "Run":
        rows, results, settings = csv.DictReader(io.StringIO(read_text(path, _MOST_MEBIBYTES)), restval=""), [], set()
        try:
            for row in rows:
                setting, result = _parse({name: str(cell).removeprefix("'") for name, cell in row.items()})
                settings.add(setting)
                results.append(result)
        except KeyError as error:
            raise BenchError(f"{path} is no result file: it has no column {error}") from None
        except (BenchError, ValueError, csv.Error) as error:
            raise BenchError(f"{path}, line {rows.line_num}: {error}") from None
        if len(settings) != 1:
            raise BenchError(f"{path} holds {len(settings)} runs, but must hold one")
        return Run(settings.pop(), results)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"'{value}" if isinstance(value, str) and value.startswith(_ESCAPED) else value


def _parse(row: dict[str, str]) -> tuple[Setting, Result]:
    if row["format_version"] not in map(str, range(1, FORMAT_VERSION + 1)):
        raise BenchError(f"format_version is {row['format_version']!r}, but this release reads up to {FORMAT_VERSION}")

    def number(name: str) -> float:
        if not 0 < (value := float(row[name])) < math.inf:
            raise BenchError(f"{name} is {row[name]!r}, but must be above 0")
        return value

    card, driver, versions, date, mode = (row[name] for name in ("card", "driver", "versions", "date", "mode"))
    setting = Setting(card, driver, versions, date, mode, number("read_gb_per_s"), number("fp8_tflops"))
    m, n, k, groups = (int(row[name]) for name in ("m", "n", "k", "groups"))
    top_k, calls = (int(row.get(name) or 0) for name in ("top_k", "calls"))
    shape = Shape(m, n, k, row["op"], groups, row["suite"], row["name"], row.get("format", ""), top_k, calls)
    times = {entrant: number(f"{entrant}_us") for entrant in ("ferrogemm", *RIVALS) if row[f"{entrant}_us"]}
    plan = row["path"], row["kernel"], row["slow"] == "1"
    flops, size = (int(number(name)) if row[name] else 0 for name in ("flops", "bytes"))
    return setting, Result(shape, flops, size, *plan, row["notes"], times)
