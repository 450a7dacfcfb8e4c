"""Draws the table of served models in docs/vllm-and-sglang.md, for the README.

usage: serving_chart.py > results/served.svg
"""

import re
from pathlib import Path

from ferrogemm.bench.charts import Panel, bar_chart

TITLES = "Decode, 1 request", "16 requests", "128 requests", "Prefill of 4,096"


def chart() -> str:
    page = (Path(__file__).parents[1] / "docs/vllm-and-sglang.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \|" + len(TITLES) * r" ([\d.]+)x \|" + "$", page, re.MULTILINE)
    panels = [
        Panel(title, [float(row[column]) for row in rows], "{:.2f}x", 1) for column, title in enumerate(TITLES, 1)
    ]
    return bar_chart([row[0] for row in rows], panels)


if __name__ == "__main__":
    print(chart(), end="")
