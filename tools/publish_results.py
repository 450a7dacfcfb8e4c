"""Writes the report of each file in results/, and their summaries into docs/performance.md.

usage: publish_results.py [CHECKOUT]
"""

import sys
from pathlib import Path
from urllib.parse import quote

from ferrogemm.bench.report import escape, render, summary
from ferrogemm.bench.results import Run
from ferrogemm.bench.shapes import BenchError

START, END = "<!-- tools/publish_results.py writes from here -->", "<!-- to here -->"


def publish(checkout: Path) -> None:
    page = checkout / "docs/performance.md"
    before, rest = page.read_text(encoding="utf-8").split(START)
    _, after = rest.split(END)
    runs = {path: Run.read(path) for path in sorted(checkout.glob("results/*.csv")) if not path.match("*-partial.csv")}
    lines = []
    for path, run in runs.items():
        for name, text in render(run, path.stem).items():
            path.with_name(name).write_text(text, encoding="utf-8")
        link = f"[Every shape, with charts](../results/{quote(path.stem)}.md)"
        lines += [f"### {escape(run.setting.card)}", "", *summary(run), "", link, ""]
    section = [before + START, "", *(lines or ["No card has a result file yet.", ""]), END + after]
    page.write_text("\n".join(section), encoding="utf-8")


if __name__ == "__main__":
    try:
        publish(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])
    except BenchError as error:
        sys.exit(str(error))
