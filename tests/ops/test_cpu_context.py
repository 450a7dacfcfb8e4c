"""What the CPU context promises of its bits, on values whose sums round."""

import numpy as np
import pytest
from support.formats import E4M3_VALUES
from support.layers import relative_error

import ferrogemm
from ferrogemm import Context, DType, Options, Tensor

RANDOM = np.random.default_rng(0)
X, WEIGHTS = (RANDOM.normal(size=(rows, 2500)).astype(np.float16) for rows in (530, 600))


def product_of(a, b, shape, **keywords):
    return ferrogemm.gemm(a, b, np.empty(shape, np.float32), **keywords)


def product(x, weights=WEIGHTS, **keywords):
    return product_of(x, weights, (len(x), len(weights)), **keywords)


@pytest.mark.parametrize("rows", [1, 16, 17, 530])
def test_the_bits_do_not_depend_on_the_threads(rows):
    first, *others = (product(X[:rows], context=Context.cpu(threads)) for threads in (1, 2, 7))
    assert all(np.array_equal(first, other) for other in others)
    assert relative_error(first, X[:rows].astype(np.float64) @ WEIGHTS.T.astype(np.float64)) < 5e-7


@pytest.mark.parametrize("option", ["batch_invariant", "unsplit_k"])
def test_with_k_unsplit_a_row_has_the_same_bits_anywhere(option):
    invariant = {"options": Options(**{option: True})}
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


@pytest.mark.parametrize("rows", [1, 17])
def test_values_past_fp32s_range_may_have_products_within_it(rows):
    def largest(dtype, code, scales):
        data = np.full((len(scales), 32 * dtype.bits // 8), code, np.uint8)
        return ferrogemm.Operand(Tensor.of(data, dtype), np.array(scales, np.float32)[:, None], 1, 32)

    tokens = largest(DType.E4M3, 0x7E, [2.0**-126] * rows)
    for dtype, code, value in (DType.E4M3, 0x7E, 448), (DType.E2M1, 0x77, 6):
        found = product_of(tokens, largest(dtype, code, [2.0**127, 2.0**100]), (rows, 2))
        assert (found == [32 * 448 * value * 2, 32 * 448 * value * 2.0**-26]).all()
        assert (
            product_of(largest(DType.E4M3, 0x7E, [2.0**127] * rows), largest(dtype, code, [2.0**-126]), (rows, 1))
            == found[0, 0]
        ).all()
