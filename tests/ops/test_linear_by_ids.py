"""A linear layer in which each choice meets its own expert."""

from dataclasses import replace

import numpy as np
import pytest
from support.layers import GGUF_FORMATS, WEIGHT_FORMATS, Weights, blank, floats, relative_error, rounded
from support.memory import Placed, batch_in_the_middle, padded, row_major, with_workspace

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Tensor, UnsupportedError

EXPERTS, N, K = 5, 72, 288


def check(device, name, shape, top_k, source=DType.F32, layouts=(row_major, row_major), n=N):
    random = np.random.default_rng(shape)
    b, bias = Weights(device, name, (EXPERTS, n, shape[-1])), random.normal(size=(EXPERTS, n))
    x, ids = rounded(random.normal(size=shape), source), random.integers(-1, EXPERTS + 1, (shape[0], top_k))
    a, placed_bias, d = floats(device, x, source, layouts[0]), floats(device, bias), blank(device, (*ids.shape, n))
    placed_ids = Placed(device, ids.astype(np.int32).view(np.uint32), DType.I32, layouts[1])
    keywords = {"ids": placed_ids.tensor, "bias": placed_bias.tensor, "alpha": 0.5}
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, a.tensor, b.operand, d.tensor, **keywords)
    inputs, chosen = b.inputs(x if x.ndim == 3 else x[:, None]), ids % EXPERTS
    expected = 0.5 * (b.values[chosen] @ inputs[..., None])[..., 0] + bias[chosen]
    is_live = ids == chosen
    assert not d.values()[~is_live].any()
    assert relative_error(d.values()[is_live], expected[is_live]) < (3e-4 if b.block_k else 2e-6)


@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, *GGUF_FORMATS, "fp16"])
@pytest.mark.parametrize("shape", [(1, K), (1, 3, K), (7, 1, K), (70, K), (70, 3, K)])
def test_each_choice_meets_its_expert(device, name, shape):
    check(device, name, shape, 3)


@pytest.mark.parametrize(("name", "source"), [("fp8", DType.F32), ("bf16", DType.BF16), ("ggufq8", DType.F16)])
def test_tokens_in_any_layout(device, name, source):
    check(device, name, (9, 3, K), 3, source, (batch_in_the_middle, row_major))


@pytest.mark.parametrize("shape", [(9, K), (9, 3, K), (200, 3, K)])
def test_ids_that_are_a_view_of_longer_rows(device, shape):
    check(device, "ggufq4", shape, 3, layouts=(row_major, padded(8)))


@pytest.mark.parametrize(
    ("shape", "top_k", "n"), [((0, K), 3, N), ((4, 0, K), 0, N), ((4, 3, 0), 3, N), ((4, K), 2, 0)]
)
def test_empty_extents(device, shape, top_k, n):
    check(device, "bf16", shape, top_k, n=n)


def test_bad_arguments():
    a, b, d = floats(CPU, np.ones((4, K))), Weights(CPU, "bf16", (EXPERTS, N, K)), blank(CPU, (4, 2, N))
    good = {"a": a.tensor, "b": b.operand, "d": d.tensor, "ids": np.zeros((4, 2), np.int64)}
    for change, error, words in [
        ({"a": np.ones((4, 3, K), np.float32)}, InvalidArgumentError, r"\[T, K\] or \[T, top_k, K\]"),
        ({"b": Weights(CPU, "bf16", (N, K)).operand}, InvalidArgumentError, "must have 3 axes"),
        ({"ids": np.zeros((4, 3), np.int64)}, InvalidArgumentError, r"\[T, top_k, N\]"),
        ({"ids": np.zeros((4, 2), np.float32)}, InvalidArgumentError, "ids has type F32"),
        ({"bias": np.zeros(N, np.float32)}, InvalidArgumentError, "bias has shape"),
        ({"c": d.tensor}, UnsupportedError, "takes none"),
        ({"d": replace(d.tensor, strides=(N, 4 * N, 1))}, UnsupportedError, "top_k times the second"),
    ]:
        with pytest.raises(error, match=words):
            ferrogemm.linear(**good | change)
    assert d.is_untouched()


def test_what_a_gpu_makes_of_it():
    a, b, h100 = Tensor(0, DType.F32, (9, 2, 256)), Tensor(0, DType.BF16, (8, 256, 256)), Context.model("h100")
    plan = ferrogemm.explain_linear(a, b, a, ids=Tensor(0, DType.I32, (9, 2)), context=h100)
    assert (plan.path, plan.workspace_bytes > 0) == (h100.info().path, True)
