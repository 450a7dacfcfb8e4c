"""The kernels' schedule headers, under a host compiler."""

import pytest
from support.processes import ROOT, compile_program, run


@pytest.mark.parametrize("schedule", ["dense", "grouped"])
def test_each_tile_comes_up_once(schedule, tmp_path):
    flags = f"-I{ROOT}/kernels", "-Wno-unknown-pragmas"
    assert run(compile_program(f"tests/native/{schedule}_schedule.cpp", tmp_path, *flags)) == "ok\n"
