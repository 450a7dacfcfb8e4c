"""The kernels' schedule headers, under a host compiler."""

from support.processes import ROOT, compile_program, run


def test_each_tile_comes_up_once(tmp_path):
    assert run(compile_program("tests/native/schedule.cpp", tmp_path, f"-I{ROOT}/kernels")) == "ok\n"
