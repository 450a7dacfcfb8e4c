"""Times ferrogemm beside whichever rivals are installed, and writes a CSV and a Markdown report."""

import argparse
import csv
import os
import sys
from pathlib import Path

import ferrogemm

from .charts import plain
from .gguf_models import read_gguf
from .models import read_model
from .report import render
from .results import Run
from .shapes import COLUMNS, LAYERS, OF_LAYERS, BenchError, Shape, for_the_cpu
from .tables import read_shapes, read_size

_CPU_SECONDS = 45
_MODEL_TOKENS = [1, 16, 128, 1024, 4096]
_SWEEP_TOKENS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ferrogemm.bench", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--suites", nargs="+", metavar="NAME", help="built-in suites; all of them by default")
    source.add_argument(
        "--shapes", type=Path, metavar="CSV", help="columns m, n, k, and optionally op, groups, suite, name"
    )
    source.add_argument("--model", type=Path, metavar="FILE", help="a model's config.json, or its GGUF file")
    source.add_argument("--sweep", nargs=2, metavar=("N", "K"), help="one shape of weights, for many M")
    source.add_argument("--results", type=Path, metavar="CSV", help="only write the report of an earlier run")
    parser.add_argument("--tp", metavar="RANKS", help="with --model: the degree of tensor parallelism")
    parser.add_argument("--m", nargs="+", help="with --model or --sweep: the counts of tokens")
    parser.add_argument("--list", action="store_true", help="only print the shapes, in the form that --shapes reads")
    parser.add_argument("--mode", choices=("chained", "isolated", "constant-weights", "unsplit"), default="chained")
    parser.add_argument("--device", default="0", help="a GPU's ordinal, or cpu")
    parser.add_argument("--out", type=Path, default=Path("ferrogemm-report"), metavar="FOLDER")
    return parser


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def _shapes(args: argparse.Namespace) -> list[Shape]:
    if (args.tp and not args.model) or (args.m and not (args.model or args.sweep)):
        raise BenchError("--tp goes with --model, and --m with --model or --sweep")
    if any("," in text for text in args.m or ()):
        raise BenchError("--m takes counts without commas, such as --m 1 128 4096")
    tokens = [read_size("--m", text) for text in args.m or ()]
    if args.model:
        if not (ranks := read_size("--tp", args.tp or "1")):
            raise BenchError("--tp is 0, but must be 1 or more")
        if args.model.suffix.lower() == ".gguf":
            if ranks > 1:
                raise BenchError("--tp goes with a config.json, and not with a GGUF file")
            return read_gguf(args.model, tokens or _MODEL_TOKENS, _say)
        return read_model(args.model, ranks, tokens or _MODEL_TOKENS, _say)
    if args.sweep:
        n, k = (read_size("--sweep", text) for text in args.sweep)
        return [Shape(m, n, k, suite="sweep") for m in tokens or _SWEEP_TOKENS]
    shapes = read_shapes(args.shapes or Path(__file__).with_name("suites.csv"), _say)
    known = dict.fromkeys(shape.suite for shape in shapes)
    if unknown := [suite for suite in args.suites or () if suite not in known]:
        raise BenchError(f"there is no suite {unknown[0]!r}; the suites are {', '.join(known)}")
    return [shape for shape in shapes if shape.suite in (args.suites or known)]


def _shapes_to_run(args: argparse.Namespace) -> list[Shape]:
    shapes = _shapes(args)
    if args.device != "cpu" and not args.device.isdecimal():
        raise BenchError(f"--device is {args.device!r}, but must be a GPU's ordinal, or cpu")
    if args.device != "cpu" or args.shapes or args.m:
        return shapes
    if len(kept := for_the_cpu(shapes, _CPU_SECONDS)) < len(shapes):
        _say(f"The CPU takes {len(kept)} of the {len(shapes)} shapes, to end in a minute. --shapes or --m takes any.")
    return kept


def _list(args: argparse.Namespace) -> None:
    if args.results:
        raise BenchError("--list goes with shapes to time, and not with --results")
    shapes = _shapes_to_run(args)
    columns = [name for name in COLUMNS if name not in OF_LAYERS or any(shape.op in LAYERS for shape in shapes)]
    writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: plain(str(value)) for column, value in shape.cells().items()} for shape in shapes)


def _measure(args: argparse.Namespace) -> Run:
    shapes = _shapes_to_run(args)
    try:
        from .race import Race  # noqa: PLC0415 (reading and reporting need no torch)
    except ImportError as error:
        raise BenchError(f"timing needs torch: {error}") from None
    race = Race(ferrogemm.CPU if args.device == "cpu" else int(args.device), args.mode, _say)
    race.check_room(shapes)
    _make_folder(args.out)
    run = Run(race.measure_setting(), [])
    # However the run ends, what was measured is kept, but does not replace a whole run.
    partial = f"{_stem(run)}-partial.csv"
    for number, shape in enumerate(shapes, 1):
        run.results.append(result := race.run(shape))
        _write(args.out, {partial: run.to_csv()})
        times = ", ".join(f"{name} {time:.1f} µs" for name, time in result.microseconds.items())
        _say(f"[{number}/{len(shapes)}] {shape}: {times} {result.notes}".rstrip())
    (args.out / partial).replace(args.out / f"{_stem(run)}.csv")
    return run


def _stem(run: Run) -> str:
    words = f"{run.setting.card} {run.setting.mode}".removesuffix(" chained").lower()
    return "-".join("".join(letter if letter.isalnum() else " " for letter in words).split())


def _make_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise BenchError(f"{folder} cannot be written")


def _write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        partial = folder / f".{name}.{os.getpid()}"
        partial.write_text(text, encoding="utf-8")
        partial.replace(folder / name)


def main() -> int:
    args = _parser().parse_args()
    try:
        if args.list:
            _list(args)
            return 0
        run = Run.read(args.results) if args.results else _measure(args)
        _make_folder(args.out)
        _write(args.out, render(run, _stem(run)))
    except (BenchError, ferrogemm.Error, OSError) as error:
        hint = "; --device cpu times the CPU context" if isinstance(error, ferrogemm.NoDeviceError) else ""
        _say(f"ferrogemm.bench: {error}{hint}")
        return 2
    except KeyboardInterrupt:
        return 130
    for tokens, (calls, microseconds) in run.steps().items():
        _say(f"A step of {tokens} tokens has {calls} calls, which take {microseconds / 1e3:.2f} ms.")
    print(args.out / f"{_stem(run)}.md")
    return int(not all(result.ours for result in run.results))


if __name__ == "__main__":
    sys.exit(main())
