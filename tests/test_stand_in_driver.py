"""What the library asks of the driver, and what it makes of the answers. This needs no GPU."""

import re
import textwrap

import pytest
from support.processes import compile_program, run_python

PRELUDE = """
import ctypes, os, pytest
import ferrogemm
from ferrogemm import Context, DType, Options, Tensor

driver = ctypes.CDLL("libcuda.so.1")

def arguments(gpu, m=200, n=4096, k=1024, memory=None):
    addresses = iter(range((gpu if memory is None else memory) + 1 << 40, 1 << 50, 1 << 32))
    tensor = lambda dtype, *shape: Tensor(next(addresses), dtype, shape, device=gpu)
    a = tensor(DType.E4M3, m, k), tensor(DType.F32, m, -(-k // 128))
    b = tensor(DType.E4M3, n, k), tensor(DType.F32, -(-n // 128), -(-k // 128))
    return a, b, tensor(DType.BF16, m, n)
"""


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """Runs code on the stand-in, and returns its launches."""
    folder = tmp_path_factory.mktemp("driver")
    compile_program(
        "tests/native/stand_in_driver.c", folder, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", name="libcuda.so.1"
    )

    def run(code, **environment):
        output = run_python(PRELUDE + textwrap.dedent(code), LD_LIBRARY_PATH=str(folder), **environment)
        return [{key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", line)} for line in output.splitlines()]

    return run


def test_each_gpu_gets_its_own_kernels_and_the_current_context_stays(launches):
    found = launches("""
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(1))
        for gpu in (0, 1, 0):
            ferrogemm.gemm(*arguments(gpu))
            assert driver.stand_in_depth() == 1
    """)
    assert [launch["gpu"] for launch in found] == [0, 1, 0]


def test_counting_sms_makes_no_context(launches):
    found = launches("""
        from ferrogemm import deep_gemm
        deep_gemm.set_num_sms(1000)
        assert (deep_gemm.get_num_sms(), driver.stand_in_held()) == (132, 0)
    """)
    assert found == []


def test_options_reach_the_launch(launches):
    plain, tuned = launches("""
        ferrogemm.gemm(*arguments(0))
        ferrogemm.gemm(*arguments(0), stream=77, options=Options(dependent_launch=True, sm_budget=7))
    """)
    assert (plain["dependent"], plain["stream"], tuned["dependent"], tuned["stream"]) == (0, 0, 1, 77)
    assert tuned["blocks"] <= 7 < plain["blocks"]


def test_every_kernel_loads_and_launches_within_the_rules(launches):
    found = launches("""
        for kernel in ferrogemm.kernel_names():
            for size in [(1, 8, 16), (1000, 1000, 1008)]:
                ferrogemm.gemm(*arguments(1, *size), options=Options(kernel=kernel))
    """)
    assert len(found) > 40


def test_grouped_products_and_casts_launch_within_the_rules(launches):
    found = launches("""
        from dataclasses import replace
        (a, a_scales), b, d = arguments(0)
        b = [replace(tensor, shape=(3, *tensor.shape)) for tensor in b]
        ids = replace(a_scales, address=a_scales.address + (1 << 30), dtype=DType.I32, shape=(200,))
        for kernel in ferrogemm.kernel_names():
            ferrogemm.grouped_gemm((a, a_scales), b, d, ids=ids, options=Options(kernel=kernel, sm_budget=9))
        ferrogemm.quantize(replace(d, shape=a.shape), (a, a_scales), options=Options(sm_budget=9))
    """)
    assert len(found) > 30
    assert all(launch["blocks"] <= 9 for launch in found)


def test_foreign_pointers_are_refused_unless_trusted(launches):
    found = launches("""
        for memory, words in [(1, "d is on GPU 1, but the context is for GPU 0"), (5, "d is in host memory")]:
            with pytest.raises(ferrogemm.InvalidArgumentError, match=words):
                ferrogemm.gemm(*arguments(0, memory=memory))
        with pytest.raises(ferrogemm.InvalidArgumentError, match="the context is for the CPU"):
            ferrogemm.gemm(*arguments(0), context=Context.cpu())
        ferrogemm.gemm(*arguments(0, memory=1), options=Options(trust_pointers=True))
    """)
    assert len(found) == 1


@pytest.mark.parametrize("capability", ["75", "80", "86", "89", "100", "120", "121"])
def test_other_cards_say_no_up_front(launches, capability):
    code = """
        assert Context.cuda().info().path == "none"
        assert not ferrogemm.supports_gemm(*arguments(0))
        with pytest.raises(ferrogemm.UnsupportedError, match="compute capability"):
            ferrogemm.gemm(*arguments(0))
    """
    assert launches(code, STAND_IN_CAPABILITY=capability) == []


@pytest.mark.parametrize("function", ["cuModuleLoadData", "cuFuncSetAttribute", "cuLaunchKernelEx"])
def test_a_driver_error_is_reported_leaks_nothing_and_passes(launches, function):
    found = launches(f"""
        context = Context.cuda(1)
        os.environ["STAND_IN_FAIL"] = "{function}"
        with pytest.raises(ferrogemm.DriverError, match=r"{function} failed with an unknown error \\(4242\\)"):
            ferrogemm.gemm(*arguments(1), context=context)
        del os.environ["STAND_IN_FAIL"]
        ferrogemm.gemm(*arguments(1), context=context)
        context.preload()
        ferrogemm._library.library.fg_context_destroy(context._handle)
        assert (driver.stand_in_depth(), driver.stand_in_held()) == (0, 0)
    """)
    assert len(found) == 1


def test_a_driver_that_does_not_start_and_a_gpu_that_is_not_there(launches):
    found = launches("""
        with pytest.raises(ferrogemm.InvalidArgumentError, match="device is 2, but there are only 2 GPUs"):
            Context.cuda(2)
        os.environ["STAND_IN_FAIL"] = "cuInit"
        with pytest.raises(ferrogemm.NoDeviceError, match="no usable GPU: cuInit failed"):
            ferrogemm.gemm(*arguments(0))
    """)
    assert found == []
