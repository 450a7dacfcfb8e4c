"""The engines' own code on our back ends. FERROGEMM_TEST_ENGINES names the folders in which they are installed."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import PYTHON_PATH, ROOT, run

import ferrogemm
from ferrogemm import CPU

INSIDE = ROOT / "tests/integrations/inside"
ENGINES = [Path(each) for each in os.environ.get("FERROGEMM_TEST_ENGINES", "").split()]
VLLMS = [each for each in ENGINES if (each / "vllm").is_dir()]
NEWEST = [each for each in ENGINES if each not in VLLMS[:-1]]
each_engine, each_vllm = (
    pytest.mark.parametrize("engine", of, ids=[each.name for each in of]) for of in (ENGINES, VLLMS)
)


@pytest.fixture(scope="module")
def plug_ins(tmp_path_factory):
    """What installing bindings/deep_gemm leaves, without the network that its build would need."""
    folder, source = tmp_path_factory.mktemp("plug_ins"), ROOT / "bindings/deep_gemm"
    groups = pytest.importorskip("tomllib").loads((source / "pyproject.toml").read_text())["project"]["entry-points"]
    shutil.copytree(source / "deep_gemm", folder / "deep_gemm")
    (metadata := folder / "ferrogemm_deep_gemm-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: ferrogemm-deep-gemm\n")
    sections = (f"[{group}]\nferrogemm = {points['ferrogemm']}\n" for group, points in groups.items())
    (metadata / "entry_points.txt").write_text("".join(sections))
    return folder


@pytest.fixture
def environment(engine, plug_ins, tmp_path):
    paths = [engine, plug_ins, PYTHON_PATH, INSIDE, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONDONTWRITEBYTECODE": "",
        "CUDA_HOME": str(tmp_path / "no toolkit"),
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "OMP_NUM_THREADS"), "1"),
        **dict.fromkeys(("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_FLASHINFER_SAMPLER"), "0"),
    }


ON_THE_CPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "FERROGEMM_ENGINES": "force"}


def run_inside(arguments, ranks, folder, environment):
    def one_rank(rank):
        command = [
            "-m",
            "pytest",
            "--noconftest",
            "-pno:cacheprovider",
            "-q",
            "--tb=short",
            "-rP",
            "--show-capture=stdout",
        ]
        meeting = {"RANK": str(rank), "RANKS": str(ranks), "MEETING": f"file://{folder}/meeting"}
        return run(
            sys.executable,
            *command,
            f"--basetemp={folder / str(rank)}",
            *arguments,
            **environment,
            **meeting,
        )

    with ThreadPoolExecutor(ranks) as pool:
        for output in pool.map(one_rank, range(ranks)):
            print(output)
            assert " passed" in output


def layers_of(engine):
    if engine not in VLLMS:
        return [INSIDE / "sglang_layers.py"]
    return ["-pvllm_setup", *(INSIDE / f"vllm_{name}.py" for name in ("layers", "formats", "mega_moe"))]


@each_engine
def test_the_layers_of_one_rank(engine, device, environment, tmp_path):
    run_inside(layers_of(engine), 1, tmp_path, environment | (ON_THE_CPU if device == CPU else {}))


@pytest.mark.parametrize("engine", NEWEST, ids=[each.name for each in NEWEST])
def test_the_layers_of_two_ranks_on_the_cpu(engine, environment, tmp_path):
    run_inside(layers_of(engine), 2, tmp_path, environment | ON_THE_CPU)


@each_vllm
@pytest.mark.usefixtures("gpu")
def test_a_checkpoint_on_disk(environment, tmp_path):
    run_inside([INSIDE / "vllm_checkpoint.py"], 1, tmp_path, environment)


@pytest.mark.parametrize("engine", VLLMS[-1:], ids=[each.name for each in VLLMS[-1:]])
def test_when_vllms_plug_in_stands_aside_on_the_cpu(environment, tmp_path):
    run_inside([INSIDE / "vllm_plug_in.py"], 1, tmp_path, environment | ON_THE_CPU | {"FERROGEMM_ENGINES": ""})


@pytest.mark.parametrize(
    ("form", "sizes", "activation"),
    [
        ("BLOCK_FP8", (256, 8, 7168, 256), {}),
        ("SIXTEEN_BIT", (128, 8, 2048, 96), {}),
        ("MXFP4", (256, 6, 4096, 2048), {"limit": 10}),
        ("MXFP4", (32, 4, 2880, 2880), {"interleave": 1, "limit": 7, "alpha": 1.702, "beta": 1}),
    ],
)
@pytest.mark.parametrize("is_invariant", [False, True])
def test_an_h100_takes_served_models_in_the_workspace_of_their_largest_batch(
    form, sizes, activation, is_invariant, monkeypatch
):
    layers, torch = pytest.importorskip("ferrogemm.engines._layers"), pytest.importorskip("torch")
    formats = pytest.importorskip("ferrogemm.engines._formats")
    monkeypatch.setitem(ferrogemm._context.shared_contexts, 99, ferrogemm.Context.model("h100", path="hopper"))
    experts = layers.ExpertSizes(
        getattr(formats, form), torch.bfloat16, 99, *sizes, ferrogemm.Swiglu(**activation), is_invariant
    )
    needed = [experts.workspace_bytes(tokens) for tokens in (*range(1, 130), 1000, 4096, 16384)]
    assert (experts.why_not(), needed) == (None, sorted(needed))
    assert layers.why_not_linear(formats.BLOCK_FP8, 2112, 7168, torch.bfloat16, 99) is None
    assert "16" in layers.why_not_linear(formats.BLOCK_FP8, 128, 360, torch.bfloat16, 99)


@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (384, 8, 7168, 256), (128, 8, 4096, 704)])
def test_an_h100_takes_every_format_in_the_workspace_of_its_largest_batch(sizes, monkeypatch):
    layers, formats = (pytest.importorskip(f"ferrogemm.engines.{name}") for name in ("_layers", "_formats"))
    monkeypatch.setitem(ferrogemm._context.shared_contexts, 99, ferrogemm.Context.model("h100", path="hopper"))
    integers = [formats.integers(*each) for each in [(4, 32, False), (4, 64, True), (8, None, False)]]
    floats = (
        formats.CHANNEL_FP8,
        formats.fp8((32, 32)),
        formats.MXFP8,
        formats.NVFP4,
        formats.weight_only(formats.MXFP4),
    )
    for weights in (*floats, *integers):
        experts = layers.ExpertSizes(weights, layers.torch.bfloat16, 99, *sizes, ferrogemm.Swiglu(), False)
        needed = [experts.workspace_bytes(tokens) for tokens in (*range(1, 130), 1000, 4096, 16384)]
        assert (experts.why_not(), needed) == (None, sorted(needed)), weights
        assert layers.why_not_linear(weights, 5120, sizes[2], experts.dtype, 99) is None, weights
