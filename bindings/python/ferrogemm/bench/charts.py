"""Bar charts as SVG: a row for each shape, and a panel for each figure."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

_ROW, _TOP, _PANEL, _BAR, _LETTER = 18, 30, 165, 105, 7.6
_LONGEST_LABEL = 56
_AHEAD, _BEHIND = "#2b6cb0", "#dd6b20"


@dataclass(frozen=True)
class Panel:
    """`form` formats a value. A bar that falls short of `mark` stands out."""

    title: str
    values: list[float | None]
    form: str
    mark: float = 0


def plain(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def bar_chart(labels: list[str], panels: list[Panel]) -> str:
    labels = [label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…" for label in labels]
    panels = [panel for panel in panels if any(panel.values)]
    left = round(max(map(len, labels)) * _LETTER) + 20
    width, height = left + _PANEL * len(panels), _TOP + _ROW * len(labels) + 8
    parts = [_text(left - 10, _TOP + _ROW * row + 13, label, 'text-anchor="end"') for row, label in enumerate(labels)]
    for index, panel in enumerate(panels):
        parts += _draw(panel, left + _PANEL * index)
    frame = f'width="{width}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="12">'
    return "\n".join([start, f'<rect {frame} fill="white"/>', *parts, "</svg>\n"])


def _draw(panel: Panel, left: int) -> Iterator[str]:
    scale = _BAR / max(panel.mark, *filter(None, panel.values))
    yield _text(left, _TOP - 10, panel.title, 'font-weight="bold"')
    for row, value in enumerate(panel.values):
        top = _TOP + _ROW * row
        if value:
            colour = _BEHIND if value < panel.mark else _AHEAD
            yield f'<rect x="{left}" y="{top + 3}" width="{value * scale:.1f}" height="{_ROW - 5}" fill="{colour}"/>'
            yield _text(left + max(value, panel.mark) * scale + 4, top + 13, panel.form.format(value))
    if panel.mark:
        yield f'<path d="M{left + panel.mark * scale:.1f} {_TOP}v{_ROW * len(panel.values)}" stroke="#333"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(plain(text))}</text>'
