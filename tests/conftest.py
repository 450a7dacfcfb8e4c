"""One suite for every back end: `device` is the CPU, and then the GPU if there is one."""

import os
import shutil

import pytest
from support import cuda
from support.processes import compile_program
from support.products import tuned_for

import ferrogemm
from ferrogemm import deep_gemm


@pytest.fixture(scope="session")
def gpu_path():
    try:
        info = ferrogemm.Context.cuda().info()
        missing = f"{info.name} is not supported" if info.path == "none" else None
    except ferrogemm.NoDeviceError:
        missing = "no GPU"
    if missing:
        (pytest.fail if os.environ.get("FERROGEMM_TEST_NEEDS_GPU") else pytest.skip)(missing)
    cuda.start()
    return info.path


@pytest.fixture
def gpu(request, gpu_path):
    """FERROGEMM_PATH can rule out a test's `kernel`."""
    kernel = getattr(request.node, "callspec", None) and request.node.callspec.params.get("kernel")
    if kernel and tuned_for(kernel) not in (None, gpu_path):
        pytest.skip(f"the kernel needs the {tuned_for(kernel)} path")
    return 0


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return ferrogemm.CPU if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def command():
    return shutil.which("ferrogemm") or pytest.skip("the ferrogemm command is not on PATH")


@pytest.fixture(scope="session")
def stand_in_driver(tmp_path_factory):
    """The environment in which a new process gets tests/native/stand_in_driver.c for a driver."""
    folder = tmp_path_factory.mktemp("driver")
    compile_program(
        "tests/native/stand_in_driver.c", folder, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", name="libcuda.so.1"
    )
    return {"LD_LIBRARY_PATH": str(folder), "FERROGEMM_PATH": ""}


@pytest.fixture
def enabled_place(device, monkeypatch):
    """The device as torch names it, with transformers running on ferrogemm."""
    from support.hugging_face import integration, torch, transformers  # noqa: PLC0415 (it may skip the test)

    torch.manual_seed(0), integration.enable()
    if device == ferrogemm.CPU:  # there, transformers would dequantise what it loads
        quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    with torch.no_grad():
        yield "cpu" if device == ferrogemm.CPU else "cuda"
    integration.disable()


@pytest.fixture(autouse=True)
def _settings_of_deep_gemm():
    """They are the process's, and no call leads back to the first state."""
    before = dict(vars(deep_gemm._settings))
    yield
    vars(deep_gemm._settings).update(before)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_engine_layers.py", "test_distributed.py"))
