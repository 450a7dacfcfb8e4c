"""What the CPU context promises of its bits, on values whose sums round."""

import numpy as np
import pytest
from support.formats import E4M3_VALUES
from support.layers import relative_error

import ferrogemm
from ferrogemm import Context, DType, Options, Tensor

RANDOM = np.random.default_rng(0)
X, WEIGHTS = (RANDOM.normal(size=(rows, 2500)).astype(np.float16) for rows in (530, 600))


def product(x, weights=WEIGHTS, **keywords):
    return ferrogemm.gemm(x, weights, np.empty((len(x), len(weights)), np.float32), **keywords)


@pytest.mark.parametrize("rows", [1, 16, 17, 530])
def test_the_bits_do_not_depend_on_the_threads(rows):
    first, *others = (product(X[:rows], context=Context.cpu(threads)) for threads in (1, 2, 7))
    assert all(np.array_equal(first, other) for other in others)
    assert relative_error(first, X[:rows].astype(np.float64) @ WEIGHTS.T.astype(np.float64)) < 5e-7


def test_a_batch_invariant_row_has_the_same_bits_anywhere():
    invariant = {"options": Options(batch_invariant=True)}
    whole = product(X, **invariant)
    for rows in (slice(0, 1), slice(529, 530), slice(3, 8), slice(500, 517), slice(1, 530)):
        assert np.array_equal(product(X[rows], **invariant), whole[rows])
    assert np.array_equal(product(X[:9], WEIGHTS[5:8], **invariant), whole[:9, 5:8])


@pytest.mark.parametrize("copies", [1, 16, 17])
def test_every_code_is_read_exactly(copies):
    """Alone, and as a whole vector, which takes a shorter way if none is special."""
    one, halves = np.ones((1, 1), np.float32), np.arange(1 << 16, dtype=np.uint16).view(np.float16).repeat(copies)
    codes = np.arange(256, dtype=np.uint8).repeat(copies)[None]
    found = ferrogemm.dequantize(
        ferrogemm.Operand(Tensor.of(codes, DType.E4M3), one, 1, 9999), np.empty(codes.shape, "f")
    )
    np.testing.assert_array_equal(found, E4M3_VALUES[codes])
    assert (np.signbit(found) == (codes > 127))[~np.isnan(found)].all()

    rows = halves.reshape(-1, 16)
    found = product(rows, np.ones((1, 16), np.float16))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found[:, 0], rows.astype(np.float64).sum(1), rtol=1e-6)
