"""The activation's gradients, and the copy of each row's token."""

import numpy as np
import pytest
from support.backward import check_activation, check_gather
from support.experts import ACTIVATIONS, GPT_OSS
from support.groups import INT_MAX, INT_MIN, integers
from support.layers import blank, floats
from support.memory import column_major, padded, row_major

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, Swiglu


@pytest.mark.parametrize("activation", [Swiglu(), Swiglu(interleave=8), GPT_OSS, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
def test_the_gradients_of_every_activation(device, activation, dtype):
    check_activation(device, 9, 264, activation, dtype)


@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (300, 768), (5, 3), (0, 8)])
@pytest.mark.parametrize("layout", [row_major, column_major])
@pytest.mark.parametrize("in_place", [False, True])
def test_any_size_and_layout(device, rows, width, layout, in_place):
    check_activation(device, rows, width, Swiglu(), DType.F16, layout, in_place)


def test_rows_outside_the_groups_are_left(device):
    check_activation(device, 9, 128, Swiglu(), live=slice(2, 7))


@pytest.mark.parametrize("block_k", [0, 32, 128])
@pytest.mark.parametrize("width", [2048, 200, 3])
@pytest.mark.parametrize("layout", [row_major, padded(16, 16)])
def test_each_row_gets_its_token_or_zeros(device, block_k, width, layout):
    check_gather(device, 7, width, np.array([6, 0, -1, 0, 7, INT_MAX, 3, INT_MIN]), block_k, layout)


def test_bad_arguments():
    both, narrow, sources = (
        floats(CPU, np.ones((4, 12)), DType.BF16),
        floats(CPU, np.ones((4, 5))),
        integers(CPU, [0] * 4),
    )
    output = blank(CPU, (4, 12))
    with pytest.raises(InvalidArgumentError, match=r"\[4, 12\]|\[4, 5\]"):
        ferrogemm.activate_backward(both.tensor, narrow.tensor, output.tensor)
    with pytest.raises(ferrogemm.UnsupportedError, match="type F32"):
        ferrogemm.moe_gather(both.tensor, sources.tensor, output.tensor)
    assert output.is_untouched()
