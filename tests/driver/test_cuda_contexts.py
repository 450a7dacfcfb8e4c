"""Other CUDA contexts than the primary one, and other memory than the card's."""

import contextlib
import ctypes
from ctypes import byref, c_size_t, c_uint, c_void_p
from dataclasses import replace

import numpy as np
import pytest
from support import cuda, prenorm
from support.experts import Layer
from support.products import Product

import ferrogemm
from ferrogemm import CPU, InvalidArgumentError, UnsupportedError

SM_RESOURCE, IGNORE_SM_COSCHEDULING, NON_BLOCKING = 1, 1, 1


@contextlib.contextmanager
def current(context):
    cuda.call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        cuda.call("cuCtxPopCurrent_v2", byref(c_void_p()))


@pytest.fixture(params=[(8, IGNORE_SM_COSCHEDULING), (16, 0)], ids=["small clusters", "whole clusters"])
def green(gpu, request):
    (sms, flags), whole, part, rest = request.param, *((ctypes.c_char * 512)() for _ in range(3))
    cuda.call("cuDeviceGetDevResource", 0, whole, SM_RESOURCE)
    cuda.call("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, rest, flags, sms)
    context = cuda.create("cuGreenCtxCreate", cuda.create("cuDevResourceGenerateDesc", part, 1), 0, 1)
    yield context
    cuda.synchronize()
    cuda.call("cuGreenCtxDestroy", context)


def test_a_context_from_cuctxcreate_is_refused(gpu):
    product, own = Product(gpu, 33, 72, 256), cuda.create("cuCtxCreate_v2", 0, 0)
    try:
        stream = cuda.new_stream()
        for where in (0, 1, 2, stream):
            with pytest.raises(UnsupportedError, match="not the primary context"):
                ferrogemm.gemm(**product.arguments(), stream=where)
    finally:
        cuda.call("cuCtxPopCurrent_v2", byref(c_void_p()))
    with pytest.raises(UnsupportedError, match="not the primary context"):
        ferrogemm.gemm(**product.arguments(), stream=stream)
    cuda.call("cuCtxDestroy_v2", own)
    product.check()


@pytest.mark.parametrize("size", [(1, 576, 7168), (16, 128, 16384), (300, 2112, 1024), (2048, 1024, 512)])
def test_a_product_on_the_stream_of_a_green_context(gpu, green, size):
    product, stream = Product(gpu, *size), cuda.create("cuGreenCtxStreamCreate", green, NON_BLOCKING, 0).value
    product.check()  # its launch is remembered, but must not serve the other stream
    for captures in (False, True):
        product.placed["d"].poison()
        with cuda.capture(stream) if captures else contextlib.nullcontext(lambda: None) as replay:
            ferrogemm.gemm(**product.arguments(), stream=stream)
        replay()
        cuda.call("cuStreamSynchronize", c_void_p(stream))
        np.testing.assert_array_equal(product.placed["d"].values(), product.expected())


@pytest.mark.parametrize("tokens", [1, 40])
def test_other_operations_on_the_default_stream_of_a_green_context(gpu, green, tokens):
    layer = Layer(gpu, tokens=tokens, model_width=4096, width=128)
    with current(cuda.create("cuCtxFromGreenCtx", green)):
        layer.check()
        prenorm.check(gpu, tokens, 24, 16384, ())


@pytest.mark.parametrize("kernel", [None, "portable_128x128"])
def test_pinned_memory_is_read_and_written(gpu, kernel):
    product = Product(CPU, 33, 136, 384)
    for placed in product.placed.values():
        pinned = cuda.create("cuMemAllocHost_v2", c_size_t(placed.host.size)).value
        before, placed.host = (
            placed.host,
            np.ctypeslib.as_array((ctypes.c_uint8 * placed.host.size).from_address(pinned)),
        )
        placed.host[:] = before
        placed.tensor = replace(placed.tensor, address=pinned + placed.start, device=gpu)
    ferrogemm.gemm(**product.arguments(), options=ferrogemm.Options(kernel=kernel))
    cuda.synchronize()
    np.testing.assert_array_equal(product.placed["d"].values(), product.expected())


def test_pinned_torch_weights(gpu):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("ferrogemm.torch")
    x, weights = torch.randn(5, 256, device="cuda"), ops.quantize(torch.randn(72, 256, device="cuda"), (128, 128))
    on_host = [each.cpu() for each in weights[:2]]
    assert torch.equal(ops.linear(x, [each.pin_memory() for each in on_host]), ops.linear(x, weights))
    with pytest.raises(InvalidArgumentError, match="is on the CPU"):
        ops.linear(x, on_host)
    pageable = weights.data, on_host[1].numpy()
    with pytest.raises(InvalidArgumentError, match=r"b\.scales is in host memory"):
        ferrogemm.linear(x, pageable, x.new_empty(5, 72), options=ferrogemm.Options(trust_pointers=True))


def test_a_tensor_that_outreaches_its_allocation_is_refused(gpu):
    product = Product(gpu, 33, 72, 256)
    arguments = product.arguments()
    with pytest.raises(InvalidArgumentError, match=r"d reaches from .* but its allocation only"):
        ferrogemm.gemm(**arguments | {"d": replace(arguments["d"], address=arguments["d"].address + 2048)})
    product.check()
