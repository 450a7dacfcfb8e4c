"""The Markdown report of a run, and its charts."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote

from .charts import Panel, bar_chart, plain
from .results import RIVALS, Result, Run, Setting

_RIVAL_NAMES = {"deep_gemm": "DeepGEMM", "cublaslt": "cuBLASLt"}
# By a figure's column in the CSV.
_FIGURES = {
    "tflops": ("TFLOP/s", "{:,.1f}"),
    "gb_per_s": ("GB/s", "{:,.0f}"),
    "floor_share": ("Of the floor", "{:.0%}"),
}
_FIGURES |= {f"over_{rival}": (f"Over {_RIVAL_NAMES[rival]}", "{:.2f}x") for rival in RIVALS}
# This includes what makes a link of an address. Inside a word, an underscore means nothing.
_MARKUP = re.compile(r"[\\`*{}\[\]<>()#|!&~$:@]|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


def render(run: Run, stem: str) -> dict[str, str]:
    """The report's files by name: `stem`.md, and the charts that it shows."""
    lines, files = [f"# ferrogemm on {escape(run.setting.card)}", "", *summary(run), ""], {}
    if leads := {suite: ratios for suite, results in run.suites().items() if (ratios := _ratios(results))}:
        files[chart := f"{stem}-summary.svg"] = _summary_chart(leads)
        lines += [f"![The lead of each suite]({quote(chart)})", ""]
    lines += _steps(run)
    lines += ["## Shapes, the slowest first", "", _floor(run.setting), "", *_shapes(run)]
    for number, (suite, results) in enumerate(run.suites().items(), 1):
        files[chart := f"{stem}-{number}.svg"] = _chart(run, results)
        lines += ["", f"## {escape(suite)}", "", f"![The figures of this suite]({quote(chart)})"]
    return files | {f"{stem}.md": "\n".join(lines) + "\n"}


def escape(text: str) -> str:
    return re.sub(_MARKUP, lambda found: f"&#{ord(found[0])};", plain(text))


def _floor(setting: Setting) -> str:
    return (
        f"The floor is a shape's bytes at {setting.read_gb_per_s:,.0f} GB/s, or its operations at "
        f"{setting.fp8_tflops:,.1f} TFLOP/s (half that in BF16), both measured in the same run. "
        "A ratio is the rival's time over ours."
    )


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Without the columns that are empty."""
    kept = [index for index in range(len(titles)) if any(row[index] for row in rows)]
    return ["| " + " | ".join(row[index] for index in kept) + " |" for row in (titles, ["---"] * len(titles), *rows)]


def summary(run: Run) -> list[str]:
    """Lines that give the run's setting, and a table of its suites."""

    def row(suite: str, results: list[Result]) -> list[str]:
        ratios = _ratios(results)
        lead = [f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"] if ratios else ["", ""]
        counts = len(ratios), sum(result.slow for result in results), sum(not result.ours for result in results)
        return [escape(suite), str(len(results)), *lead, *(str(count or "") for count in counts)]

    titles = "Suite", "Shapes", "Over the best rival", "Worst", "With a rival", "On a slower path", "Failed"
    setting = run.setting
    stated = escape(f"{setting.date}; driver {setting.driver}; {setting.versions}; mode {setting.mode}.")
    return [stated, "", *_table(titles, [row(*suite) for suite in run.suites().items()])]


def _steps(run: Run) -> list[str]:
    rows = [[f"{m:,}", f"{calls:,}", f"{time / 1e3:,.2f}"] for m, (calls, time) in run.steps().items()]
    meaning = (
        "This is the sum of its layers' times. It leaves out attention, norms, routers, the output layer and transfers."
    )
    return ["## One step of the model", "", meaning, "", *_table(("Tokens", "Calls", "ms"), rows), ""] if rows else []


def _ratios(results: list[Result]) -> list[float]:
    return list(filter(None, (result.ratio() for result in results)))


def _summary_chart(leads: dict[str, list[float]]) -> str:
    figures: dict[str, Callable[[list[float]], float]]
    figures = {"Over the best rival": statistics.geometric_mean, "Worst shape": min, "Best shape": max}
    panels = [
        Panel(title, [figure(each) for each in leads.values()], "{:.2f}x", 1) for title, figure in figures.items()
    ]
    return bar_chart(list(leads), panels)


def _label(result: Result) -> str:
    return f"{result.shape.name}: {result.shape}" if result.shape.name else str(result.shape)


def _shapes(run: Run) -> list[str]:
    def slowest_first(result: Result) -> tuple[bool, bool, float]:
        ratio = result.ratio()
        return bool(result.ours), ratio is None, ratio or run.figures(result)["floor_share"] or 0

    def row(result: Result) -> Iterator[str]:
        yield from (escape(result.shape.suite), escape(_label(result)))
        yield f"{result.ours:,.1f}" if result.ours else "**failed**"
        yield from (_FIGURES[name][1].format(value) if value else "" for name, value in run.figures(result).items())
        yield from (result.floor(run.setting)[1], escape(result.path) + " **(slower)**" * result.slow)
        yield from (escape(result.kernel.split(",")[0]), escape(result.notes))

    titles = "Suite", "Shape", "µs", *(title for title, _ in _FIGURES.values()), "Bound", "Path", "Kernel", "Notes"
    return _table(titles, [list(row(result)) for result in sorted(run.results, key=slowest_first)])


def _chart(run: Run, results: list[Result]) -> str:
    figures = [run.figures(result) for result in results]
    panels = [Panel("µs", [result.ours for result in results], "{:,.1f}")]
    for name, (title, form) in _FIGURES.items():
        panels.append(Panel(title, [each[name] for each in figures], form, mark=name.startswith("over")))
    marks = ["(slower path) " if result.slow else "" if result.ours else "(failed) " for result in results]
    return bar_chart([mark + _label(result) for mark, result in zip(marks, results, strict=True)], panels)
