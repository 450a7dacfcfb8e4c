"""Ways in which libraries of this kind have failed at run time: races, hangs, graphs, threads and forks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.memory import Placed
from support.processes import run_python
from support.products import FORMATS, Product

from ferrogemm import Context, DType, InvalidArgumentError

# A narrow split, a wide split, a wide kernel with several tiles for each block, and a portable kernel.
SIZES = [(16, 576, 7168), (128, 512, 4096), (1100, 4200, 640), (70, 136, 360)]


@pytest.fixture
def stream(gpu):
    return cuda.new_stream()


@pytest.mark.parametrize("operands", [name for name, keywords in FORMATS.items() if "data" not in keywords])
@pytest.mark.parametrize("size", SIZES)
def test_a_thousand_runs_beside_a_busy_stream(gpu, stream, size, operands):
    product = Product(gpu, *size, types={"d": DType.F32}, **FORMATS[operands])
    neighbour = Product(gpu, 512, 1024, 1024)
    other_stream = cuda.new_stream()
    product.d.write(0)
    # Adding and subtracting in turn is exact, and keeps the error of any one run.
    negated = Placed(gpu, product.placed["a"].bits() ^ 0x80, DType.E4M3)
    for run in range(1001):
        a = (negated if run % 2 else product.placed["a"]).tensor
        product.launch(stream=stream, replacing={"a": a, "c": product.d.tensor}, dependent_launch=True)
        neighbour.launch(stream=other_stream, dependent_launch=True, constant_weights=True)
    product.verify()
    neighbour.verify()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["a", "a_scales", "b", "b_scales", "bias", "c"])
def test_a_dependent_launch_waits_for_a_late_writer(gpu, stream, size, name):
    product = Product(gpu, *size, types={"bias": DType.BF16, "c": DType.BF16})
    product.check()
    target = product.placed[name]
    source = Placed(gpu, target.bits(), target.tensor.dtype)
    target.poison()
    product.d.poison()
    cuda.late_copy(stream, target.base, source.base, target.host.size, milliseconds=2)
    product.launch(stream=stream, dependent_launch=True, constant_weights=name != "b")
    product.verify()


@pytest.mark.parametrize("budget", [1, 2, 7, 129, 131, 1000])
@pytest.mark.parametrize("size", SIZES)
def test_any_sm_budget_while_another_stream_holds_sms(gpu, stream, budget, size):
    product = Product(gpu, *size)
    cuda.late_copy(cuda.new_stream(), milliseconds=10, blocks=100, shared_bytes=48 << 10)
    product.launch(stream=stream, sm_budget=budget)
    product.verify()


@pytest.mark.parametrize("size", SIZES)
def test_the_first_call_can_be_captured(gpu, stream, size):
    product, context = Product(gpu, *size), Context.cuda(gpu)
    with cuda.capture(stream) as replay:
        for _ in range(2):
            product.launch(stream=stream, context=context, dependent_launch=True)
    assert product.d.is_untouched()
    replay()
    product.verify()


def test_a_context_can_be_made_during_a_capture(gpu, stream):
    product = Product(gpu, *SIZES[0])
    with cuda.capture(stream) as replay:
        product.launch(stream=stream, context=Context.cuda(gpu))
    replay()
    product.verify()


def test_a_context_from_before_a_reset_is_refused(gpu):
    run_python("""
        import pytest
        from support import cuda
        from support.products import Product
        from ferrogemm import Context, InvalidArgumentError, _library

        cuda.start()
        old = Context.cuda()
        Product(0, 4, 8, 128).check(context=old)
        for step in (lambda: cuda.call("cuDevicePrimaryCtxReset_v2", 0), cuda.start):
            step()
            with pytest.raises(InvalidArgumentError, match="GPU 0 was reset"):
                old.preload()
        new = Context.cuda()
        _library.library.fg_context_destroy(old._handle)
        Product(0, 4, 8, 128).check(context=new)
    """)


def test_memory_that_the_graph_itself_allocates(gpu, stream):
    product, copy = Product(gpu, 4, 64, 256), Product(gpu, 4, 64, 0)
    with cuda.capture(stream) as replay, cuda.allocate_on_stream(4 * 64 * 2, stream) as address:
        scratch = replace(product.d.tensor, address=address)
        product.launch(stream=stream, replacing={"d": scratch})
        copy.launch(stream=stream, replacing={"c": scratch})
        with pytest.raises(InvalidArgumentError, match="c is in host memory"):
            copy.launch(stream=stream, replacing={"c": replace(scratch, address=copy.d.host.ctypes.data)})
    replay()
    assert np.array_equal(copy.d.values(), product.expected())


def test_a_graph_outlives_other_calls_and_freed_memory(gpu, stream):
    small = Product(gpu, 3, 512, 4096)
    with cuda.capture(stream) as replay:
        small.launch(stream=stream)
    Product(gpu, 700, 2048, 512).check()
    newcomer = Product(gpu, 700, 2048, 512)
    replay()
    small.verify()
    assert newcomer.d.is_untouched()


def test_the_first_calls_come_from_eight_new_threads_at_once(device):
    context = Context.cpu() if device < 0 else Context.cuda(device)
    products, start = [Product(device, 1 + 40 * (i // 2), 264, 1024) for i in range(8)], threading.Barrier(8)

    def first_call(product):
        start.wait()
        product.launch(context=context)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(first_call, products))
    for product in products:
        product.verify()


def test_a_child_can_use_the_gpu_after_the_parent_imported_and_set_options(gpu):
    run_python(f"""
        import os
        import ferrogemm.deep_gemm as deep_gemm
        from support import cuda
        from support.products import Product

        deep_gemm.set_pdl(True), deep_gemm.set_num_sms(100), deep_gemm.set_constant_weights(True)
        Product(-1, 4, 8, 128).check()
        assert "libcuda" not in open("/proc/self/maps").read()
        if (child := os.fork()) == 0:
            cuda.start()
            Product({gpu}, 4, 8, 128).check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_no_toolkit_compiler_or_torch_is_needed(device, tmp_path):
    code = f"""
        import sys
        from support import cuda
        from support.products import Product

        {device} < 0 or cuda.start()
        Product({device}, 200, 264, 256).check()
        loaded = open("/proc/self/maps").read()
        assert "torch" not in sys.modules and "nvrtc" not in loaded and "cudart" not in loaded
    """
    run_python(code, PATH="", CUDA_HOME="", HOME=str(tmp_path))
    assert not list(tmp_path.rglob("*ferrogemm*"))


def test_the_cpu_context_gives_the_same_bits_with_any_number_of_threads():
    product = Product(-1, 70, 100, 512, types={"d": DType.F32})
    product.placed["a"].write(np.random.default_rng(5).integers(0, 120, (70, 512)))
    assert np.array_equal(product.run(context=Context.cpu(1)), product.run(context=Context.cpu(5)))
