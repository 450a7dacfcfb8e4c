"""Memory that a call borrows lasts until its work is done, and is what its DLPack capsule says."""

import time
import weakref

import numpy as np
import pytest
from support import cuda

import ferrogemm
from ferrogemm import InvalidArgumentError, Tensor


class Producer:
    """It has only DLPack, and makes a new array for each export."""

    def __init__(self, make, device=(1, 0)):
        self.make, self.device, self.made = make, device, []

    def __dlpack__(self, **keywords):
        array = self.make()
        self.made.append(weakref.ref(array))
        return array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.device

    def is_released(self):
        deadline = time.monotonic() + 10
        while any(each() is not None for each in self.made) and time.monotonic() < deadline:
            time.sleep(0.01)
        return all(each() is None for each in self.made)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize("described_before", [False, True])
def test_a_new_array_for_each_export(kind, described_before):
    a, b = (kind(lambda value=value: np.full((64, 256), value, np.float16)) for value in (1, 3))
    operands = [Tensor.of(each) for each in (a, b)] if described_before else [a, b]
    assert (ferrogemm.gemm(*operands, np.empty((64, 64), np.float32)) == 768).all()
    operands.clear()
    assert a.is_released()


def test_the_capsule_gives_the_type():
    a = Producer(lambda: np.ones((4, 8), np.float16))
    a.dtype = np.dtype(np.float32)
    assert (ferrogemm.gemm(a, a, np.empty((4, 4), np.float32)) == 8).all()
    with pytest.raises(InvalidArgumentError, match=r"a\.data has type float64"):
        ferrogemm.gemm(Producer(lambda: np.ones((4, 8))), a, np.empty((4, 4), np.float32))


def test_the_capsule_says_whether_it_may_be_written():
    a, d = np.ones((4, 8), np.float16), np.zeros((4, 4), np.float32)

    class Copying(Producer):
        def __dlpack__(self, **keywords):
            return super().__dlpack__(**keywords, copy=True)

    for refused in (Producer(lambda: np.broadcast_to(d, d.shape)), Copying(lambda: d), OldProducer(lambda: d)):
        with pytest.raises(InvalidArgumentError, match="read-only"):
            ferrogemm.gemm(a, a, refused)
    assert not d.any()
    ferrogemm.gemm(Producer(lambda: np.broadcast_to(a, a.shape)), a, Producer(lambda: d))
    assert (d == 8).all()


def test_an_export_outlives_the_queued_work(gpu):
    cupy = pytest.importorskip("cupy")
    a, d = Producer(lambda: cupy.ones((64, 256), np.float16), (2, 0)), cupy.zeros((64, 64), np.float32)
    ferrogemm.gemm(a, a, d)  # loading a kernel could wait too
    assert a.is_released()
    stream = cuda.new_stream()
    cuda.late_copy(stream, milliseconds=100)
    ferrogemm.gemm(a, a, d, stream=stream)
    assert a.made[-1]() is not None
    spoilers = [cupy.full((64, 256), 7, np.float16) for _ in range(8)]
    cuda.synchronize()
    assert (d == 256).all(), len(spoilers)
    assert a.is_released()


def test_torch_tensors_outlive_the_work_on_another_stream(gpu):
    torch = pytest.importorskip("torch")
    a, d, other = torch.ones(64, 256, device="cuda").half(), torch.zeros(64, 64, device="cuda"), torch.cuda.Stream()
    ferrogemm.gemm(a, a, d), d.zero_(), torch.full_like(a, 7), torch.cuda.synchronize()
    cuda.late_copy(other.cuda_stream, milliseconds=100)
    ferrogemm.gemm(a, a, d, stream=other)
    del a
    spoilers = [torch.full((64, 256), 7, dtype=torch.half, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert (d == 256).all(), len(spoilers)


def test_a_cupy_output_waits_for_torchs_current_stream(gpu):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    a, d = torch.zeros(64, 256, device="cuda").half(), cupy.zeros((64, 64), np.float32)
    ferrogemm.gemm(a, a, d), a.clone().fill_(1), torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        cuda.late_copy(side.cuda_stream, milliseconds=50)
        ferrogemm.gemm(a.fill_(1), a, d)
    torch.cuda.synchronize()
    assert (d == 256).all()
