"""The activation and its quantiser as a call of their own."""

import numpy as np
import pytest
from support.experts import ACTIVATIONS, GPT_OSS, RELU2, Hidden, swiglu
from support.groups import integers
from support.layers import blank, floats, rounded
from support.memory import column_major, row_major

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, Swiglu


@pytest.mark.parametrize("source", [DType.BF16, DType.F16, DType.F32])
@pytest.mark.parametrize("block_k", [0, 32, 128])
@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (33, 200), (5, 3), (0, 8)])
@pytest.mark.parametrize("layout", [row_major, column_major])
def test_any_type_and_layout(device, source, block_k, rows, width, layout):
    both = rounded(3 * np.random.default_rng(width).normal(size=(rows, 2 * width)), source)
    given, hidden = floats(device, both, source, layout), Hidden(device, rows, width, block_k)
    for activation in (Swiglu(), GPT_OSS):
        ferrogemm.activate(given.tensor, hidden.operand, activation=activation)
        hidden.verify(swiglu(both, activation), np.full(rows, True))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("width", [130, 256])
def test_every_activation_from_tiny_values_to_huge_ones(device, activation, width):
    values = (
        np.random.default_rng(0).normal(size=(9, width << (activation != RELU2))) * 10.0 ** np.arange(-4, 5)[:, None]
    )
    both, hidden = rounded(values, DType.F32), Hidden(device, 9, width, 0)
    given = floats(device, both)
    ferrogemm.activate(given.tensor, hidden.operand, activation=activation)
    expected = swiglu(both, activation)
    assert (
        np.abs(hidden.data.values() - expected) <= 2**-8 * np.abs(expected) + 1e-6 * np.abs(expected).max(1)[:, None]
    ).all()


def test_offsets_weights_and_power_of_two_scales(device):
    random = np.random.default_rng(0)
    both, shares = rounded(random.normal(size=(9, 512)), DType.BF16), rounded(random.random(9), DType.BF16)
    given, hidden = floats(device, both, DType.BF16), Hidden(device, 9, 256, 128)
    offsets, weights = integers(device, [1, 4, 7]), floats(device, shares)
    keywords = {"offsets": offsets.tensor, "row_weights": weights.tensor, "power_of_two_scales": True}
    ferrogemm.activate(given.tensor, hidden.operand, **keywords)
    hidden.verify(swiglu(both, Swiglu()) * shares[:, None], np.isin(np.arange(9), range(1, 7)), power_of_two=True)


def test_bad_arguments():
    given, hidden, no_offsets = floats(CPU, np.ones((4, 12))), blank(CPU, (4, 6), DType.BF16), integers(CPU, [])
    narrow = floats(CPU, np.ones((4, 6)))
    for gate_up, keywords, message in [
        (narrow, {}, r"\[R, 2I\]"),
        (given, {"activation": Swiglu(interleave=4)}, "must divide I = 6"),
        (given, {"offsets": no_offsets.tensor}, "offsets is empty"),
        (given, {"row_weights": narrow.tensor}, "row_weights"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.activate(gate_up.tensor, hidden.tensor, **keywords)
    assert hidden.is_untouched()
