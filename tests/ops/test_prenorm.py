"""The thin TF32 product and its sums of squares."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.memory import column_major
from support.prenorm import check, place, run

import ferrogemm
from ferrogemm import CPU, Context, InvalidArgumentError, Options


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 24, 7168), (137, 24, 1000), (300, 40, 192), (70, 3, 101), (5, 8, 0), (9000, 8, 128)]
)
@pytest.mark.parametrize("splits", [(), (1,), (5,), (40,)])
@pytest.mark.parametrize("options", [{}, {"sm_budget": 3}, {"batch_invariant": True, "dependent_launch": True}])
def test_each_split_has_its_own_run_of_k(device, m, n, k, splits, options):
    check(device, m, n, k, splits, **options)


def test_b_is_rounded_to_the_nearest_tf32(device):
    b = np.zeros((3, 8))
    b[:, 0] = [1 + 2**-11, 1 + 2**-11 + 2**-20, 1 + 3 * 2**-11]
    assert run(place(device, np.ones((1, 8)), b))[0].tolist() == [[1, 1 + 2**-10, 1 + 2**-9]]


def test_other_strides_take_the_slow_kernel(device):
    a, b = np.arange(70 * 128).reshape(70, 128) % 5, np.arange(24 * 128).reshape(24, 128) % 7
    placed = place(device, a, b, layout=column_major)
    assert np.array_equal(run(placed)[0], a @ b.T)
    assert ferrogemm.explain_prenorm_gemm(*(each.tensor for each in placed)).slow == (device != CPU)


def test_bad_arguments(device):
    placed = place(device, np.ones((4, 64)), np.ones((8, 64)), (2,))
    a, b, d, squares = (each.tensor for each in placed)
    for arguments, message in [
        ((a, replace(b, shape=(8, 32)), d, squares), r"b has shape \[8, 32\], but must be \[N, K\], here \[8, 64\]"),
        ((a, b, d, replace(squares, shape=(4,), strides=(1,))), r"square_sums .* here \[2, 4\]"),
        ((b, b, d, squares), "a has type F32"),
        ((a, b, d, replace(squares, address=d.address)), "d overlaps square_sums"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.prenorm_gemm(*arguments)
    assert placed[2].is_untouched()


@pytest.mark.parametrize("late", [0, 1])
def test_a_dependent_launch_waits_for_a_late_writer(gpu, late):
    a, b = np.ones((13, 512)), np.ones((24, 512))
    placed, source, stream = place(gpu, a, b), place(gpu, a, b)[late], cuda.new_stream()
    run(placed)
    placed[late].write(0)
    cuda.late_copy(stream, placed[late].base, source.base, source.host.size, milliseconds=2)
    tensors, options = (each.tensor for each in placed), Options(dependent_launch=True)
    ferrogemm.prenorm_gemm(*tensors, options=options, stream=stream, context=Context.cuda(gpu))
    assert (placed[2].values() == 512).all()
    assert (placed[3].values() == 512).all()
