"""One token through experts or an MLP, for which Hopper has kernels of their own."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support import cuda
from support.experts import ACTIVATIONS, GPT_OSS, RELU2, Layer, Mlp
from support.groups import integers
from support.layers import Weights, blank, floats, relative_error
from support.memory import column_major, padded

import ferrogemm
from ferrogemm import Context, DType, Options, Swiglu, Tensor

H100 = Context.model("h100", path="hopper")
each_format = pytest.mark.parametrize("name", ["fp8", "bf16"])


def kernel_of(layer, biased=False, **keywords):
    explain = ferrogemm.explain_mlp if isinstance(layer, Mlp) else ferrogemm.explain_moe
    return explain(**(layer.arguments(True) if biased else layer.arguments()) | keywords, context=H100).kernel


def new_layer(device, name, model_width=400, width=208, top_k=6, **keywords):
    # Rows of 4-bit weights end on a multiple of 16 bytes too.
    model_width, width = (size + size % 32 * ("4" in name) for size in (model_width, width))
    layer = Layer(device, name, 1, top_k, 5, model_width, width, **keywords)
    layer.ids[0] = np.resize([4, 0, -1, 2, 5, 4], top_k)
    return layer


@pytest.mark.parametrize("name", ["fp8", "bf16", "fp8_channels", "int4", "fp4"])
@pytest.mark.parametrize(
    ("model_width", "width", "top_k"),
    [(16, 16, 1), (400, 208, 6), (2320, 48, 31), (7168, 144, 8), (144, 2576, 6), (9232, 16, 2)],
)
def test_any_size(device, name, model_width, width, top_k):
    layer = new_layer(device, name, model_width, width, top_k, layouts=(padded(16), column_major))
    assert kernel_of(layer).startswith("gemv_gate_up")
    layer.check(biased=True)


@each_format
@pytest.mark.parametrize("activation", [*ACTIVATIONS, GPT_OSS, Swiglu(interleave=8), Swiglu(interleave=104)])
def test_any_activation(device, name, activation):
    form = "ungated" if activation == RELU2 else "joined"
    for layer in (new_layer(device, name, form=form), Mlp(device, name, 1, 400, 208, form=form)):
        assert kernel_of(layer, activation=activation).startswith("gemv_gate_up")
        layer.check(activation=activation, biased=True)


@pytest.mark.parametrize("name", ["fp8_channels", "int4", "fp4", "repacked", "weight_only"])
@pytest.mark.parametrize(("form", "activation"), [("joined", GPT_OSS), ("apart", Swiglu()), ("ungated", RELU2)])
def test_weights_with_scales_for_each_row(device, name, form, activation):
    stored = name if name in ("fp8_channels", "int4") else "fp4"
    storage = {"form": form} | ({"scale_type": DType.F16} if name == "int4" else {})
    layer = new_layer(device, stored, 736, 352, **storage).share(stored, 160, True, **storage)
    for part in (layer, layer.shared):
        for weights in filter(None, (part.gate_up, part.up, part.down)):
            if name == "repacked":
                weights.operand = ferrogemm.repack(weights.operand, weights.operand.data)
            weights.block_k = None if name == "weight_only" else weights.block_k
    keywords = {"activation": activation, "biased": True}
    assert kernel_of(layer, weight_only=name == "weight_only", **keywords).startswith("gemv_gate_up")
    found = layer.run(weight_only=name == "weight_only", **keywords)
    assert relative_error(found, layer.expected(**keywords)) < 8e-3


@pytest.mark.parametrize("scale_type", [DType.F32, DType.BF16, DType.UE8M0X4])
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32])
def test_any_types(device, scale_type, dtype):
    layer = new_layer(device, "fp8", scale_type=scale_type, output=dtype, form="apart").share("fp8", 80, True)
    layer.placed["tokens"], layer.identities = floats(device, layer.x, dtype), 1
    assert kernel_of(layer) == "gemv_gate_up"
    for keywords in ({"biased": True}, {"power_of_two_scales": True, "weights_before_down": True}):
        assert relative_error(layer.run(**keywords), layer.expected(**keywords)) < 8e-3


def test_a_token_that_is_quantised_already(device):
    layer, token = new_layer(device, "fp8"), Weights(device, "fp8_rows", (1, 400))
    layer.x, layer.gate_up.inputs = token.values, lambda values, *_: values
    assert kernel_of(layer, tokens=token.operand) == "gemv_gate_up"
    layer.run(tokens=token.operand), layer.verify()


@each_format
def test_what_is_not_chosen_counts_for_nothing(device, name):
    layer, expert_map = new_layer(device, name), integers(device, [-1, 3, 9])
    layer.ids[0], layer.shares[0, 1:] = [1, 0, 2, 3, -1, 2**32 + 1], np.nan
    layer.placed["weights"] = floats(device, layer.shares)
    layer.run(expert_map=expert_map.tensor)
    layer.ids[0], layer.shares[0, 1:] = [3, *[-1] * 5], 0
    layer.verify()
    layer.ids[:], layer.placed["tokens"] = -1, floats(device, layer.x * np.nan, DType.BF16)
    assert not layer.run().any()


@pytest.mark.parametrize(("top_k", "is_streamed"), [(16, True), (17, False)])
def test_hidden_values_stay_within_the_workspace(device, top_k, is_streamed):
    layer = new_layer(device, "int4", 64, 2048, top_k, form="ungated")
    assert kernel_of(layer, activation=RELU2).startswith("gemv_gate_up") == is_streamed
    layer.check(activation=RELU2)


def test_a_chain_of_early_launches_in_a_graph(gpu):
    layer, stream = Mlp(gpu, "fp8", 1, 1024, 2048, DType.BF16), cuda.new_stream()
    options, between = (
        Options(dependent_launch=True, constant_weights=True),
        [blank(gpu, (1, 1024), DType.BF16) for _ in range(2)],
    )
    workspace = blank(gpu, ferrogemm.explain_mlp(**layer.arguments()).workspace_bytes, DType.UE8M0)
    chain = [layer.tokens, *between, layer.output]

    def run(**keywords):
        for tokens, output in pairwise(chain):
            ferrogemm.mlp(
                tokens.tensor, output=output.tensor, **layer.operands(), workspace=workspace.tensor, **keywords
            )

    run()
    expected = layer.output.bits()
    assert np.isfinite(layer.output.values()).all()
    with cuda.capture(stream) as replay:
        run(options=options, stream=stream)
    for _ in range(20):
        [each.poison() for each in chain[1:]], replay()
        assert np.array_equal(layer.output.bits(), expected)


@pytest.mark.parametrize("option", [{"batch_invariant": True}, {"unsplit_k": True}, {"sm_budget": 64}])
def test_options_that_rule_them_out(device, option):
    assert kernel_of(new_layer(device, "fp8"), options=Options(**option)).startswith("gated")


def test_one_token_needs_no_more_workspace_than_two():
    first, second = (
        (Tensor(0, DType.E4M3, (n, k)), Tensor(0, DType.F32, (n // 128, k // 128)))
        for n, k in ((28672, 1024), (1024, 14336))
    )
    one, two = (
        ferrogemm.explain_mlp(x, first, second, replace(x), context=H100)
        for x in (Tensor(0, DType.BF16, (count, 1024)) for count in (1, 2))
    )
    assert one.kernel == "gemv_gate_up"
    assert one.workspace_bytes <= two.workspace_bytes
