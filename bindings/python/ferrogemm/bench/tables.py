"""Reads shapes from a table, as people and spreadsheets save one."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .shapes import LAYERS, OF_LAYERS, BenchError, Shape

_SIZES, _WORDS = ("groups", "m", "n", "k"), ("op", "suite", "name")
_MOST_MEBIBYTES, _MOST_LINES = 16, 20_000
_REQUIRED = {"m", "n", "k"}
_COMMA_HINT = 'write 4,096 as 4096 or "4,096"'
_PLAIN = re.compile(r"\+?([1-9]\d*|0)(?:[.,]0{1,2})?", re.ASCII)
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:[,'_ \xa0\u202f\u2019]\d{3})+)(?:\.0{1,2})?", re.ASCII)


def read_text(path: Path, most_mebibytes: int = _MOST_MEBIBYTES) -> str:
    try:
        with path.open("rb") as file:
            contents = file.read((most_mebibytes << 20) + 1)
        if len(contents) > most_mebibytes << 20:
            raise BenchError(f"{path} is larger than {most_mebibytes} MiB, which is the limit")
        return io.TextIOWrapper(io.BytesIO(contents), encoding="utf-8-sig").read()
    except OSError as error:
        raise BenchError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise BenchError(f"{path} is not UTF-8 text; save it as that, or as CSV UTF-8") from None


def read_shapes(path: Path, say: Callable[[str], None] = print) -> list[Shape]:
    """The header is the first line that names m, n and k. `say` hears of the other columns, which are ignored."""
    lines = list(io.StringIO(read_text(path)))
    if len(lines) > _MOST_LINES:
        raise BenchError(
            f"{path}, line {_MOST_LINES + 1}: the limit is {_MOST_LINES:,} lines, and it has {len(lines):,}"
        )
    first, delimiter, header = _find_header(path, lines)
    shapes: list[Shape] = []
    finished = 0

    def uncommented() -> Iterator[str]:
        # Within a quoted field, such a line is text.
        for index, line in enumerate(lines[first + 1 :]):
            yield "" if index == finished and _is_comment(line) else line

    rows = csv.reader(uncommented(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            finished = rows.line_num
            if any(map(str.strip, row)) and _names(row) != header:
                shapes.append(_shape_of(header, row, delimiter))
    except (BenchError, csv.Error) as error:
        raise BenchError(f"{path}, line {first + 1 + rows.line_num}: {error}") from None
    if not shapes:
        raise BenchError(f"{path} has a header, but no shapes")
    known = _SIZES + _WORDS + OF_LAYERS * any(shape.op in LAYERS for shape in shapes)
    if ignored := [name for name in header if name and name not in known]:
        say(f"{path}: these columns are ignored: {', '.join(ignored)}. The first shape is {shapes[0]}.")
    return shapes


def read_size(name: str, text: str) -> int:
    if found := _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", found[1])[:20])
    raise BenchError(f"{name} is {text!r}, but must be a whole number such as 4096")


def _names(row: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in row]


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            header = _names([cell.strip().strip('"') for cell in line.split(delimiter)])
            # A column of row numbers may be called "#".
            if not _REQUIRED.issubset(header) or (_is_comment(line) and header[0] != "#"):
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
    of_layer = cells if op in LAYERS else {}
    top_k, calls = (read_size(name, of_layer.get(name, "0")) for name in ("top_k", "calls"))
    names = cells.get("suite", "shapes"), cells.get("name", ""), of_layer.get("format", "").lower()
    return Shape(m, n, k, op, groups, *names, top_k, calls)
