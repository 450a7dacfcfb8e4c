"""Compiles and runs programs against the library under test."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ferrogemm

ROOT = Path(__file__).parents[2]
LIBRARY = Path(ferrogemm.__file__).with_name("libferrogemm.so")
PYTHON_PATH = os.pathsep.join([str(LIBRARY.parents[1]), str(ROOT / "tests")])
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*command, expect=0, timeout=300, **environment):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == expect, (done.stdout + done.stderr)[-20_000:]
    return done.stdout + done.stderr


def run_python(code, **environment):
    return run(sys.executable, "-c", textwrap.dedent(code), PYTHONPATH=PYTHON_PATH, **environment)


def bench(*arguments, **keywords):
    return run(sys.executable, "-m", "ferrogemm.bench", *arguments, **keywords)


def compile_program(source, folder, *flags, name="program"):
    compiler, standard = ("cc", "-std=c99") if source.endswith(".c") else ("c++", "-std=c++17")
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    run(compiler, standard, "-O1", *WARNINGS, ROOT / source, "-o", folder / name, *flags)
    return folder / name


def link_program(source, folder, headers="include", *flags):
    (folder / "libferrogemm.so.1").symlink_to(LIBRARY)
    return compile_program(source, folder, f"-I{ROOT / headers}", LIBRARY, f"-Wl,-rpath,{folder}", "-ldl", *flags)
