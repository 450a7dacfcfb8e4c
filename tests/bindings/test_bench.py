"""ferrogemm.bench's runs, its result files and its reports."""

import csv
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from support.processes import ROOT, bench, run

from ferrogemm import CPU, deep_gemm
from ferrogemm.bench.report import escape, render
from ferrogemm.bench.results import Result, Run, Setting
from ferrogemm.bench.shapes import OPERATIONS, BenchError, Shape

SETTING = Setting("Card", "580.1", "ferrogemm 0.1.0", "2026-12-25", "chained", 4000.0, 1000.0)
SMALL = [Shape(5, 136, 128, op, 1 if op in OPERATIONS[:3] else 16) for op in OPERATIONS]
VERSION_1 = """\
format_version,suite,name,op,groups,m,n,k,ferrogemm_us,deep_gemm_us,cublaslt_us,tflops,gb_per_s,floor_share,\
over_deep_gemm,over_cublaslt,bound,slow,path,kernel,notes,flops,bytes,card,driver,versions,date,mode,read_gb_per_s,\
fp8_tflops
1,shapes,'=1+1,dense,1,1,8,16,10,5,,100,2000,0.5,0.5,,memory,1,portable,"a,b",why,1000000000,20000000,Card,580.1,\
ferrogemm 0.1.0,2026-12-25,chained,4000,1000
"""


def result(name, ours, theirs=None, **fields):
    times = {entrant: time for entrant, time in (("ferrogemm", ours), ("deep_gemm", theirs)) if time}
    return Result(Shape(1, 8, 16, name=name), 10**9, 2 * 10**7, microseconds=times, **fields)


def test_each_version_of_the_result_file_is_read_whole(tmp_path):
    stored = Run(SETTING, [result("=1+1", 10.0, 5.0, path="portable", kernel="a,b", slow=True, notes="why")])
    version_2 = (
        VERSION_1.replace(",n,k,", ",n,k,format,top_k,calls,").replace("\n1,", "\n2,").replace(",16,", ",16,,,,")
    )
    assert stored.to_csv() == version_2
    for text in (VERSION_1, version_2):
        (tmp_path / "old.csv").write_text(text)
        assert Run.read(tmp_path / "old.csv") == stored
    (tmp_path / "new.csv").write_text(VERSION_1.replace("\n1,", "\n3,"))
    with pytest.raises(BenchError, match="line 2: format_version is '3'"):
        Run.read(tmp_path / "new.csv")


@pytest.mark.parametrize("name", ["'tis", "@SUM(A1)", '<img src="x">|[a](http://b)\n# *c*\x07', "www.example.com"])
def test_a_name_stays_plain_text(name, tmp_path):
    named = Run(SETTING, [replace(result("", 10.0), shape=Shape(1, 8, 16, suite=name, name=name))])
    (tmp_path / "run.csv").write_text(named.to_csv())
    assert Run.read(tmp_path / "run.csv") == named
    assert not next(csv.DictReader(named.to_csv().splitlines(keepends=True)))["name"].startswith("@")
    files, ordinary = render(named, "r"), render(Run(SETTING, [result("x", 10.0)]), "r")["r.md"]
    assert all(files["r.md"].count(mark) == ordinary.count(mark) for mark in ("<", "|", "[", "*", "\n", "@", "www."))
    assert name[:4] in "".join(ElementTree.fromstring(files["r-1.svg"]).itertext())


def test_the_report_puts_the_slowest_first_and_marks_a_slower_path():
    results = [result("alone", 9), result("ahead", 10, 20), result("behind", 10, 5, slow=True), result("none", None)]
    files = render(Run(SETTING, results), "r")
    rows = [line for line in files["r.md"].splitlines() if "1x8x16" in line]
    assert [row.split("|")[2].split("&")[0].strip() for row in rows] == ["none", "behind", "ahead", "alone"]
    assert ["(slower)" in row for row in rows] == [False, True, False, False]
    assert "| 10.0 | 100.0 | 2,000 | 50% | 2.00x | memory |" in rows[2]
    assert "| shapes | 4 | 1.00x | 0.50x | 2 | 1 | 1 |" in files["r.md"]
    assert "(slower path) behind" in files["r-1.svg"]


def test_only_an_underscore_inside_a_word_is_left_as_it_is():
    assert escape("q_proj _a_ b__c") == "q_proj &#95;a&#95; b&#95;&#95;c"


def publish(checkout):
    run(sys.executable, ROOT / "tools/publish_results.py", checkout)
    return {path.relative_to(checkout): path.read_text() for path in checkout.glob("*/*")}


@pytest.fixture
def checkout(tmp_path):
    for path in (ROOT / "docs/performance.md", *ROOT.glob("results/*")):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.parent.name)
    return tmp_path


def test_what_is_published_follows_from_the_result_files(checkout):
    published = publish(checkout)
    assert published == {path: (ROOT / path).read_text() for path in published}


def test_a_new_result_file_is_published_unless_it_is_partial(checkout):
    (checkout / "results").mkdir(exist_ok=True)
    for name in ("card.csv", "card-partial.csv"):
        (checkout / "results" / name).write_text(VERSION_1)
    published = publish(checkout)
    page = published[Path("docs/performance.md")]
    assert (page.count("### Card"), page.count("| shapes | 1 | 0.50x | 0.50x | 1 | 1 |")) == (1, 1)
    assert "(../results/card.md)" in page
    assert "(card-1.svg)" in published[Path("results/card.md")]
    assert publish(checkout) == published


def test_a_run_of_every_operation_and_its_report_made_again(device, tmp_path):
    pytest.importorskip("torch")
    rows = [f"{shape.op},{shape.groups},{shape.m},{shape.n},{shape.k}" for shape in (*SMALL, Shape(4, 8, 360))]
    (tmp_path / "shapes.csv").write_text("\n".join(["op,groups,m,n,k", *rows]))
    first, second, place = tmp_path / "first", tmp_path / "second", "cpu" if device == CPU else device
    assert "[8/8] dense 4x8x360: ferrogemm" in bench(
        "--shapes", tmp_path / "shapes.csv", "--device", place, "--out", first
    )
    (stored,) = first.glob("*.csv")
    assert [each.slow for each in Run.read(stored).results] == [False] * 7 + [device != CPU]
    bench("--results", stored, "--out", second)
    assert {path.name for path in second.iterdir()} == {path.name for path in first.iterdir()} - {stored.name}


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_a_rival_is_timed_only_if_it_is_right(shape):
    pytest.importorskip("torch")
    from ferrogemm.bench.race import Race  # noqa: PLC0415

    class Idle:
        def __getattr__(self, _):
            return lambda *arguments, **keywords: None

    race = Race(CPU, "isolated", print)
    race.deep_gemm = deep_gemm
    try:
        assert set(race.run(shape).microseconds) == {"ferrogemm", "deep_gemm"}
    finally:
        deep_gemm.set_pdl(False)
    race.deep_gemm = Idle()
    found = race.run(shape)
    assert (set(found.microseconds), "deep_gemm failed: it was wrong by" in found.notes) == ({"ferrogemm"}, True)


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_a_rival_with_only_the_names_of_deep_gemm_2_9_races_in_every_operation(shape):
    pytest.importorskip("torch")
    from ferrogemm.bench.race import Race  # noqa: PLC0415

    folders = map(Path, os.environ.get("FERROGEMM_TEST_ENGINES", "").split())
    sources = [source for folder in folders for source in folder.glob("vllm/third_party/deep_gemm/__init__.py")]
    names = set(re.findall(r"\w+", (sources or pytest.skip("no vLLM"))[-1].read_text())) - {"set_pdl"}
    race = Race(CPU, "chained", print)
    race.deep_gemm = SimpleNamespace(**{name: each for name, each in vars(deep_gemm).items() if name in names})
    assert set(race.run(shape).microseconds) == {"ferrogemm", "deep_gemm"}


def test_a_rival_without_dependent_launch_that_fails_while_it_is_recorded_gets_a_note():
    pytest.importorskip("torch")
    from ferrogemm.bench.race import Race  # noqa: PLC0415

    race = Race(CPU, "chained", print)
    race.deep_gemm = SimpleNamespace(fp8_gemm_nt=deep_gemm.fp8_gemm_nt)
    assert set(race.run(SMALL[0]).microseconds) == {"ferrogemm", "deep_gemm"}
    race.clock.record = Mock(side_effect=[lambda: None, RuntimeError("not in a graph")])
    found = race.run(SMALL[0])
    assert (set(found.microseconds), found.notes) == ({"ferrogemm"}, "deep_gemm failed: not in a graph.")


def test_a_run_that_is_killed_keeps_its_times_apart_from_a_whole_run(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "cpu.csv").write_text("whole")
    arguments = "--device", "cpu", "--out", tmp_path, "--sweep", "128", "128", "--m", *["1"] * 500
    with subprocess.Popen([sys.executable, "-m", "ferrogemm.bench", *arguments], stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"[2/"))
        process.kill()
    assert len(Run.read(tmp_path / "cpu-partial.csv").results) >= 2
    assert (tmp_path / "cpu.csv").read_text() == "whole"


def test_a_shape_that_could_not_run_has_no_figures(tmp_path):
    failed = Run(SETTING, [Result(Shape(1, 8, 16), notes="why")])
    (tmp_path / "run.csv").write_text(failed.to_csv())
    assert Run.read(tmp_path / "run.csv") == failed
    assert "| shapes | dense 1x8x16 | **failed** | why |" in render(failed, "r")["r.md"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--sweep", 4096000, 7168000), "dense 1x4096000x7168000 needs"),
        (("--suites", "decod"), "the suites are decode, "),
        (("--sweep", 8, 16, "--m", "1,128"), "--m takes counts without commas"),
        (("--tp", 2), "--tp goes with --model"),
        (("--shapes", "/no/such.csv"), "No such file"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, message, tmp_path):
    if "needs" in message:
        pytest.importorskip("torch")
    assert message in bench(*arguments, "--device", "cpu", "--out", tmp_path / "out", expect=2)
    assert not (tmp_path / "out").exists()


def test_a_list_runs_nothing_and_is_read_back_as_it_is(tmp_path):
    listed = bench("--suites", "masked", "indexer", "--list", "--out", tmp_path / "report")
    (tmp_path / "shapes.csv").write_text(listed)
    assert {row["suite"] for row in csv.DictReader(listed.splitlines())} == {"masked", "indexer"}
    assert bench("--shapes", tmp_path / "shapes.csv", "--list", "--device", "cpu") == listed
    assert not (tmp_path / "report").exists()


def test_the_cpu_keeps_to_small_shapes_unless_they_are_named():
    *rows, said = bench("--sweep", 16384, 16384, "--list", "--device", "cpu").splitlines()
    assert f"The CPU takes {len(rows) - 1} of the 17 shapes" in said
    assert rows[1].endswith(",1,16384,16384")
    assert bench("--sweep", 16384, 16384, "--m", 4096, "--list", "--device", "cpu").endswith(",4096,16384,16384\n")
