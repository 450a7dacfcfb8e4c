"""The library from C and C++, the examples, and the command."""

import os
import re
import sys

import pytest
from support.processes import LIBRARY, ROOT, link_program, run

import ferrogemm
from ferrogemm._abi import NAMED_FORMATS

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("source", ["tests/native/abi.c", "tests/native/wrapper.cpp"])
def test_native_checks(source, tmp_path):
    assert run(link_program(source, tmp_path)) == "ok\n"


def test_the_c_example_says_where_it_ran(device, tmp_path):
    on_cpu = device == ferrogemm.CPU
    output = run(link_program("examples/c/gemm.c", tmp_path), **NO_GPU if on_cpu else {})
    assert "4096 of 4096 outputs are exact" in output
    assert ("Running on the CPU context" in output) == ("kernel cpu" in output) == on_cpu


def test_the_decode_example_follows_new_routing(device, tmp_path):
    output = run(link_program("examples/c/decode.c", tmp_path), **NO_GPU if device == ferrogemm.CPU else {})
    steps = re.findall(r"experts ([ \d]+); mean .output. (\d+\.\d+)", output)
    assert [len(set(each)) for each in zip(*steps, strict=True)] == [5, 5]
    assert output.count("the graph differs by") == (0 if device == ferrogemm.CPU else 5)
    print(output)


def test_the_cpp_example(tmp_path):
    assert "D[0, 0] = 385" in run(link_program("examples/cpp/gemm.cpp", tmp_path))


def test_the_python_example():
    pytest.importorskip("torch")
    assert "D[0, 0] = 128.0" in run(sys.executable, ROOT / "examples/python/gemm.py")


def test_a_pretrained_model(device):
    pytest.importorskip("transformers")
    model = os.environ.get("FERROGEMM_TEST_MODEL") or pytest.skip("FERROGEMM_TEST_MODEL names no model")
    place, path = ("cpu", "cpu") if device == ferrogemm.CPU else ("cuda", ferrogemm.device_info().path)
    output = run(sys.executable, ROOT / "examples/python/real_model.py", model, "--device", place)
    assert set(re.findall(r" \d+x\d+x\d+ +(\w+)", output)) == {path}
    assert float(re.search(r"lowest cosine similarity.*: (\S+)", output)[1]) > 0.99


def test_the_library_is_small_and_exports_only_what_the_header_declares():
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", LIBRARY).splitlines()}
    assert exported == set(re.findall(r"^\w.*?(fg_\w+)\(", (ROOT / "include/ferrogemm.h").read_text(), re.MULTILINE))
    assert LIBRARY.stat().st_size < 40e6


def test_info_says_what_is_missing(command):
    output = run(command, "info", **NO_GPU)
    assert "only the CPU context works" in output
    assert " ".join(ferrogemm.kernel_names()) in output


def test_info_names_the_card(command, gpu_path):
    assert re.search(rf"GPU 0: .*compute capability \d+\.\d, \d+ SMs, path {gpu_path}\n", run(command, "info"))


def test_explain(command):
    assert "Kernel: narrow_8x" in run(command, "explain", 1, 576, 7168, "--gpu", "h100", FERROGEMM_PATH="")
    assert "slower portable kernel" in run(command, "explain", 8, 64, 360, "--gpu", "h200", FERROGEMM_PATH="")
    assert "Path: portable16\n" in run(command, "explain", 8, 64, 128, "--gpu", "a100", FERROGEMM_PATH="")
    assert "Path: portable\n" in run(command, "explain", 8, 64, 128, "--gpu", "h100", FERROGEMM_PATH="portable")
    assert "--gpu h100" in run(command, "explain", 1, 576, 7168, expect=1, **NO_GPU)


@pytest.mark.parametrize("size", [(3, 200, 360), (130, 256, 512), (2, 2, 0)])
def test_run_checks_and_times(command, device, size):
    on_cpu = device == ferrogemm.CPU
    output = run(command, "run", *size, **NO_GPU if on_cpu else {})
    assert re.search(r"Check: ok.*\nTime: \d", output)
    assert ("Using the CPU context" in output) == on_cpu


def test_explain_plans_a_layer_of_any_format_and_size(command):
    def plan(*arguments):
        return run(command, "explain", *arguments, "--gpu", "h100", FERROGEMM_PATH="")

    assert re.search(r"Kernel: mixed_\w+_int4,", plan(16, 4096, 7168, "--format", "INT4_32"))
    layer = plan(4096, 2048, 7168, "--experts", 256, "--top-k", 8)
    assert re.search(
        r"8 of 256 experts of 2048 in fp8 on H100.*gated_128x256.*combine.*Workspace: \d{9}", layer, re.DOTALL
    )
    assert "must be one of fp8, " in run(command, "explain", 1, 8, 8, "--format", "q4", expect=2)
    assert "--top-k" in run(command, "explain", 1, 8, 8, "--experts", 4, expect=2)
    assert "256" in run(command, "explain", 1, 8, 128, "--format", "gguf_q4_k", "--gpu", "h100", expect=1)


@pytest.mark.parametrize("name", NAMED_FORMATS)
def test_run_takes_a_layer_of_every_format(command, device, name):
    place = "cpu" if device == ferrogemm.CPU else device
    for layer in [(), ("--experts", 4, "--top-k", 2)]:
        output = run(command, "run", 20, 256, 512, "--format", name, *layer, "--device", place)
        assert re.search(r"Time: \d" if place == "cpu" else r"Check: ok.*\nTime: \d", output)


def test_run_takes_the_device_that_is_named_or_none(command):
    assert re.search(r"Path: cpu\n(.*\n)*Check: ok", run(command, "run", 3, 64, 128, "--device", "cpu"))
    assert "Check" not in run(command, "run", 3, 64, 128, "--device", 0, expect=1, **NO_GPU)
    assert "a GPU's ordinal, or cpu" in run(command, "run", 3, 64, 128, "--device", "cuda", expect=2)


def test_the_command_refuses_bad_sizes(command):
    assert "invalid value 'x'" in run(command, "run", 1, "x", 1, expect=2)
    assert "GB, but there is room for" in run(command, "run", 10**6, 10**6, 128, expect=1)
    assert "largest extent" in run(command, "explain", 2**31, 1, 1, "--gpu", "h100", expect=1)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ("1073741824 1 1", "room for|limit is 2"),
        ("60000 60000 1024", "room for|limit is 2"),
        ("50000000 1 1", "ulimit -v"),
        ("9 4096 4096 --experts 16000 --top-k 2", "room for"),
    ],
)
def test_run_refuses_at_once_what_is_past_its_limits(command, size, words):
    assert re.search(words, run("sh", "-c", f"ulimit -v 900000; exec {command} run {size} --device cpu", expect=1))


def test_the_package_runs_the_command_from_its_library(command):
    as_module = sys.executable, "-m", "ferrogemm"
    for arguments, status in [(("explain", 1, 576, 7168, "--gpu", "h100"), 0), (("run", "x"), 2), (("--version",), 0)]:
        assert run(*as_module, *arguments, expect=status) == run(command, *arguments, expect=status)
