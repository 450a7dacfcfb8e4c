"""A layer's other activations, gate and up as two tensors, shared experts and identities."""

from dataclasses import replace

import numpy as np
import pytest
from support.experts import ACTIVATIONS, GPT_OSS, RELU2, Layer
from support.groups import integers
from support.layers import WEIGHT_FORMATS, WEIGHTS_OF_KERNELS, Weights, floats
from support.memory import column_major, padded, row_major, transposed
from support.products import format_of

import ferrogemm
from ferrogemm import CPU, Activation, Context, DType, InvalidArgumentError, Options, Swiglu

GATED = [name for name in ferrogemm.kernel_names() if name.startswith("gated")]
WIDE = [name for name in GATED if name.startswith("gated_128x")]
RAGGED = np.random.default_rng(0).permutation(np.repeat(range(7), [200, 129, 64, 65, 17, 5, 0])).reshape(-1, 4)
H100 = Context.model("h100", path="hopper")


def form_for(activation):
    return "ungated" if activation == RELU2 else "joined"


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", ["fp8", "bf16", "fp4", "fp8_32"])
@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_every_activation(device, activation, name, tokens):
    layer = Layer(device, name, tokens, model_width=256, width=384, form=form_for(activation))
    layer.check(activation=activation, biased=tokens == 9)


@pytest.mark.parametrize("kernel", GATED)
@pytest.mark.parametrize("activation", [ACTIVATIONS[1], RELU2])
@pytest.mark.parametrize("width", [192, 320])
def test_every_gated_kernel_has_them(gpu, kernel, activation, width):
    name, block_k = WEIGHTS_OF_KERNELS[format_of(kernel)]
    layer = Layer(gpu, name, 120, 4, 7, 400, width, form=form_for(activation))
    layer.ids[:] = RAGGED
    layer.check({"kernel": kernel, "sm_budget": 3}, block_k=block_k, activation=activation, biased=True)


@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, "ggufq4"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (9, 96), (150, 352)])
def test_gate_and_up_as_two_tensors(device, name, tokens, width):
    Layer(device, name, tokens, model_width=256, width=width, form="apart").check(biased=tokens > 1)


@pytest.mark.parametrize("kernel", [name for name in GATED if "_fp4" not in name])
@pytest.mark.parametrize("width", [48, 272])
def test_the_gated_kernels_take_two_tensors(gpu, kernel, width):
    layer = Layer(gpu, WEIGHTS_OF_KERNELS[format_of(kernel)][0], 120, 4, 7, 400, width, form="apart")
    layer.ids[:] = RAGGED
    layer.check({"kernel": kernel}, biased=True)


def test_gate_and_up_may_differ_in_format_and_the_query_says_what_that_costs(device):
    layer = Layer(device, model_width=256, width=64, form="apart")
    assert not ferrogemm.explain_moe(**layer.arguments(), context=H100).slow
    layer.up = Weights(device, "fp4", layer.up.values.shape)
    layer.check()
    plan = ferrogemm.explain_moe(**layer.arguments(), context=H100)
    assert plan.slow
    assert "as two tensors" in plan.text


@pytest.mark.parametrize("kernel", WIDE)
@pytest.mark.parametrize("share", ["none", "either"])
@pytest.mark.parametrize(("scale_type", "layout"), [(DType.F32, row_major), (DType.UE8M0X4, column_major)])
def test_the_wide_gated_kernels_give_the_others_bits(gpu, kernel, share, scale_type, layout):
    name = WEIGHTS_OF_KERNELS[format_of(kernel)][0]
    layouts = transposed if (name, layout) == ("bf16", column_major) else padded(16), layout
    layer = Layer(gpu, name, 120, 4, 7, 1104, 384, layouts=layouts, scale_type=scale_type)
    layer.ids[:] = RAGGED
    other = Options(kernel=kernel.replace("128x", "144x"))
    for keywords in (
        {},
        {"biased": True, "activation": replace(GPT_OSS, interleave=128)},
        {"weights_before_down": True},
    ):
        found = layer.run(options=Options(kernel=f"{kernel},share={share}", sm_budget=6), **keywords)
        layer.verify(**keywords)
        assert np.array_equal(found, layer.run(options=other, **keywords))


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_fp32_tokens_are_rounded_for_16_bit_experts(device, name, tokens):
    layer = Layer(device, name, tokens, model_width=256, width=128)
    layer.x = layer.x * (1 + 2**-13)
    layer.placed["tokens"] = floats(device, layer.x)
    layer.check()


@pytest.mark.parametrize(
    ("name", "shared"), [("fp8", "fp8"), ("bf16", "bf16"), ("fp4", "fp8"), ("fp8", "bf16"), ("fp16", "fp16")]
)
@pytest.mark.parametrize("tokens", [1, 3, 9, 150])
@pytest.mark.parametrize(("width", "has_gate"), [(128, False), (640, True), (72, True)])
def test_shared_experts(device, name, shared, tokens, width, has_gate):
    Layer(device, name, tokens, model_width=384, width=128).share(shared, width, has_gate).check()


@pytest.mark.parametrize("tokens", [1, 20])
def test_shared_experts_take_the_layers_activation_and_forms(device, tokens):
    sizes = {"tokens": tokens, "model_width": 256, "width": 128}
    Layer(device, **sizes, form="ungated").share("fp8", 256, form="ungated").check(activation=RELU2)
    Layer(device, **sizes).share("fp8", 256, form="apart").check(weights_before_down=True, power_of_two_scales=True)
    Layer(device, **sizes, top_k=0).share("fp8", 128).check()


@pytest.mark.parametrize("name", ["fp8", "bf16", "fp16"])
@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("weights_before_down", [False, True])
def test_identity_experts(device, name, tokens, weights_before_down):
    layer = Layer(device, name, tokens, top_k=6, model_width=256, width=128)
    layer.ids[0], layer.identities = [5, 1, 6, 7, -1, 2**32 + 5], 2
    layer.check(weights_before_down=weights_before_down)


@pytest.mark.parametrize("tokens", [1, 4])
def test_identities_follow_the_ids_of_a_map(device, tokens):
    layer, expert_map = Layer(device, tokens=tokens, model_width=128, width=128), integers(device, [-1, 3])
    layer.ids[:], layer.identities = [0, 1, 2], 1
    layer.run(expert_map=expert_map.tensor)
    layer.ids[:] = [-1, 3, 5]
    layer.verify()


def test_bad_arguments():
    layer, other = Layer(CPU, width=64).share("fp8", 32, has_gate=True), Layer(CPU, model_width=96).share("fp8", 32)
    given = layer.arguments()
    quantized = Weights(CPU, "fp8_rows", layer.x.shape)
    for changes, message in [
        ({"shared_down": None}, "need both shared_gate_up and shared_down"),
        ({"shared_down": given["down"]}, "shared_down.data has shape .* but must have 2 axes"),
        (other.shared.operands("shared_"), r"must be \[H, S\], where H = 160"),
        ({"shared_gate": given["weights"]}, r"shared_gate has shape \[9, 3\], but must be \[H\]"),
        ({"tokens": quantized.operand}, "shared_gate is given, but that needs tokens that are not quantised"),
        ({"up": given["gate_up"]}, r"gate_up.data has shape \[5, 128, 160\], but must be \[E, I, H\]"),
        ({"up": given["gate_up"], "activation": GPT_OSS}, "needs an activation with a gate and no interleave"),
        ({"activation": RELU2}, r"must be \[E, I, H\]"),
        ({"activation": Swiglu(kind=Activation.GELU, alpha=2)}, "GELU has no alpha"),
        ({"activation": Swiglu(kind=Activation.SITU, limit=7)}, "situ has no limit"),
        ({"activation": Swiglu(kind=Activation.SITU, beta=-1)}, "situ's alpha, and any beta"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.moe(**given | changes)
    assert layer.output.is_untouched()
