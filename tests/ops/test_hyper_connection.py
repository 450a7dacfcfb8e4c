"""The boundary between layers whose residual is four streams."""

import numpy as np
import pytest
from support.layers import blank
from support.memory import every_other, row_major
from support.quantized import Quantized
from support.streams import Boundary

from ferrogemm import CPU, DType, InvalidArgumentError


@pytest.mark.parametrize(("tokens", "width"), [(1, 7168), (137, 1024), (5, 37), (0, 64)])
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("layout", [row_major, every_other])
def test_any_size_and_layout(device, tokens, width, shifted, layout):
    Boundary(device, tokens, width, shifted=shifted, layout=layout).check()


def test_the_streams_and_the_mixes_may_be_updated_in_place(device):
    boundary = Boundary(device, 70, 512, shifted=True)
    boundary.outputs |= {
        f"new_{name}": boundary.placed[name] for name in ("residual", "pre_mix", "post_mix", "comb_mix")
    }
    boundary.check(dependent_launch=True, sm_budget=3)


@pytest.mark.parametrize("keeps_y", [False, True])
def test_the_next_input_is_quantised_as_its_bf16_values_would_be(device, keeps_y):
    (boundary := Boundary(device, 9, 416)).check()
    quantized = Quantized(device, boundary.outputs["y"].values(), (1, 32), scale_type=DType.UE8M0X4)
    boundary.launch(quantized=quantized.operand, **{} if keeps_y else {"y": None})
    quantized.verify()


def test_a_token_has_the_same_bits_in_any_batch_when_that_is_asked_for(device):
    many, one = (Boundary(device, tokens, 2048) for tokens in (300, 1))
    for name, placed in one.placed.items():
        placed.write(many.placed[name].bits()[: placed.shape[0]])
    many.launch({"batch_invariant": True}), one.launch({"batch_invariant": True})
    assert all(np.array_equal(placed.bits(), many.outputs[name].bits()[:1]) for name, placed in one.outputs.items())


def test_bad_arguments():
    boundary, three = Boundary(CPU, 2, 64), blank(CPU, (2, 3))
    for changes, message in [
        ({"post_mix": three.tensor}, "post_mix has shape"),
        ({"y": None}, "y"),
        ({"y": boundary.placed["x"].tensor}, "overlaps"),
        ({"sinkhorn_iterations": 0}, "sinkhorn_iterations"),
        ({"norm_epsilon": -1}, "the epsilons are"),
        ({"y_scale": 0}, "y_scale"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            boundary.launch(**changes)
    assert all(placed.is_untouched() for placed in boundary.outputs.values())
