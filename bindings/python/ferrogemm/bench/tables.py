"""Reads shapes from a table, as people and spreadsheets save one."""

import csv
import io
import itertools
import re
from pathlib import Path

from .shapes import BenchError, Shape

_SIZES, _WORDS = ("groups", "m", "n", "k"), ("op", "suite", "name")
_REQUIRED = {"m", "n", "k"}
_COMMA_HINT = 'write 4,096 as 4096 or "4,096"'
_PLAIN = re.compile(r"\+?([1-9]\d*|0)(?:[.,]0{1,2})?", re.ASCII)
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:[,'_ \xa0\u202f\u2019]\d{3})+)(?:\.0{1,2})?", re.ASCII)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BenchError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise BenchError(f"{path} is not UTF-8 text; save it as that, or as CSV UTF-8") from None


def read_shapes(path: Path) -> list[Shape]:
    """The header is the first line that names m, n and k. Other columns are ignored."""
    lines = list(io.StringIO(read_text(path)))
    first, delimiter, header = _find_header(path, lines)
    rows, shapes = csv.reader(lines[first + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True), []
    try:
        for row in rows:
            if any(map(str.strip, row)) and _names(row) != header:
                shapes.append(_shape_of(header, row, delimiter))
    except (BenchError, csv.Error) as error:
        raise BenchError(f"{path}, line {first + 1 + rows.line_num}: {error}") from None
    if not shapes:
        raise BenchError(f"{path} has a header, but no shapes")
    return shapes


def read_size(name: str, text: str) -> int:
    if found := _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", found[1])[:20])
    raise BenchError(f"{name} is {text!r}, but must be a whole number such as 4096")


def _names(row: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in row]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            header = _names([cell.strip().strip('"') for cell in line.split(delimiter)])
            if not _REQUIRED.issubset(header):
                continue
            if twice := [name for name in _SIZES + _WORDS if header.count(name) > 1]:
                raise BenchError(f"{path}, line {index + 1}: the header names {twice[0]} twice")
            return index, delimiter, header
    raise BenchError(f"{path} has no line that names the columns m, n and k, parted by commas, semicolons or tabs")


def _may_be_shifted(header: list[str], row: list[str]) -> bool:
    """Whether a size such as 7,168 may have pushed a number into a column that was meant for text, or for nothing."""
    cells = [(name, cell.strip()) for name, cell in zip(header, row, strict=False) if cell.strip()]
    pairs = itertools.pairwise(cells)
    cut = any(name in _SIZES and _GROUPED.fullmatch(f"{left},{right}") for (name, left), (_, right) in pairs)
    return cut and cells[-1][0] in (*_WORDS, "") and cells[-1][1].isdecimal()


def _shape_of(header: list[str], row: list[str], delimiter: str) -> Shape:
    if any(map(str.strip, row[len(header) :])):
        raise BenchError(f"it has {len(row)} fields, but the header has {len(header)}; {_COMMA_HINT}")
    cells = {name: cell.strip() for name, cell in zip(header, row, strict=False) if cell.strip()}
    if delimiter == "," and _may_be_shifted(header, row):
        raise BenchError(f"its last field is a bare number, so a comma may have cut a size in two; {_COMMA_HINT}")
    m, n, k = (read_size(name, cells.get(name, "")) for name in "mnk")
    op, groups = cells.get("op", "dense").lower(), read_size("groups", cells.get("groups", "1"))
    return Shape(m, n, k, op, groups, cells.get("suite", "shapes"), cells.get("name", ""))
