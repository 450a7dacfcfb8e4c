"""The dense gated MLP."""

from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.experts import ACTIVATIONS, GPT_OSS, RELU2, Mlp
from support.layers import GGUF_FORMATS, WEIGHT_FORMATS, WEIGHTS_OF_KERNELS, blank, floats, relative_error, rounded
from support.products import format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor


@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, *GGUF_FORMATS, "fp16"])
@pytest.mark.parametrize(("tokens", "model_width", "width"), [(1, 512, 384), (9, 160, 96), (300, 288, 352)])
@pytest.mark.parametrize("keywords", [{}, {"biased": True, "activation": GPT_OSS, "power_of_two_scales": True}])
def test_it_matches_the_reference(device, name, tokens, model_width, width, keywords):
    Mlp(device, name, tokens, model_width, width).check(**keywords)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [1, 200])
def test_other_activations_and_two_tensors(device, activation, tokens):
    Mlp(device, "fp8", tokens, 256, 384, form="ungated" if activation == RELU2 else "apart").check(
        activation=activation
    )


@pytest.mark.parametrize(
    "kernel", [name for name in ferrogemm.kernel_names() if name.startswith("gated") and "x32" not in name]
)
def test_every_gated_kernel(gpu, kernel):
    layer = Mlp(gpu, WEIGHTS_OF_KERNELS[format_of(kernel)][0], 300, 1168, 448, scale_type=DType.F32)
    settings = (
        ["share=weights", "share=none,early=2"]
        if "_128x" in kernel
        else ["split=4"] * kernel.startswith(("gated_16", "gated_32"))
    )
    for setting in ["split=1", *settings]:
        options = {"kernel": f"{kernel},{setting}", "sm_budget": 8, "dependent_launch": True, "constant_weights": True}
        layer.check(options, biased=True)


@pytest.mark.parametrize("name", ["fp8", "bf16"])
def test_batch_invariant_bits_do_not_depend_on_other_tokens(device, name):
    layer, options = Mlp(device, name, 700, 512, 2048), Options(batch_invariant=True)
    found, given = layer.run(options=options), layer.arguments()
    for rows in (1, 40):
        few = {key: replace(given[key], shape=(rows, 512)) for key in ("tokens", "output")}
        assert np.array_equal(found[:rows], layer.run(options=options, **few)[:rows])


def test_only_the_output_of_fp16_weights_can_overflow(device):
    layer = Mlp(device, "fp16")
    layer.x *= 2048
    layer.tokens = floats(device, layer.x, DType.F16)
    layer.down.inputs = lambda values, *_: values
    assert relative_error(layer.run(biased=True), layer.expected(biased=True)) < 1e-3


@pytest.mark.parametrize("empty", ["tokens", "model_width", "width"])
@pytest.mark.parametrize("name", ["fp8", "fp16"])
def test_any_size_may_be_zero(device, name, empty):
    layer = Mlp(device, name, **{empty: 0})
    np.testing.assert_allclose(layer.run(biased=True), np.broadcast_to(layer.biases[1], layer.x.shape), 1e-6)


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_follows_new_tokens(gpu, tokens):
    layer, stream = Mlp(gpu, "fp8", tokens, 512, 1024), cuda.new_stream()
    given = layer.arguments() | {"options": Options(dependent_launch=True, constant_weights=True)}
    workspace = blank(gpu, ferrogemm.explain_mlp(**given).workspace_bytes, DType.UE8M0)
    with cuda.capture(stream) as replay:
        for _ in range(3):
            ferrogemm.mlp(**given, workspace=workspace.tensor, stream=stream)
    for seed in range(3):
        layer.x = rounded(np.random.default_rng(seed).normal(size=layer.x.shape), DType.BF16)
        layer.tokens.write(floats(CPU, layer.x, DType.BF16).bits()), layer.output.poison(), replay()
        layer.verify()


@pytest.mark.parametrize(("tokens", "width", "is_gated"), [(4096, 12288, True), (128, 12288, True), (128, 256, False)])
def test_the_activation_is_fused_unless_that_leaves_the_card_idle(tokens, width, is_gated):
    def weights(n, k):
        return Tensor(0, DType.E4M3, (n, k)), Tensor(0, DType.F32, (n // 128, k // 128))

    x, context = Tensor(0, DType.BF16, (tokens, 7168)), Context.model("h100", path="hopper")
    plan = ferrogemm.explain_mlp(x, weights(2 * width, 7168), weights(7168, width), x, context=context)
    assert (plan.kernel.startswith("gated"), plan.slow) == (is_gated, False)


def test_bad_arguments():
    layer = Mlp(CPU)
    given = layer.arguments(biased=True)
    for changes, message in [
        ({"down": given["gate_up"]}, r"gate_up.data has shape \[160, 160\], but must be \[2I, H\]"),
        ({"gate_up_bias": replace(given["gate_up_bias"], shape=(80,))}, "a value for each row of the weights"),
        ({"tokens": replace(given["tokens"], shape=(8, 160))}, r"tokens.data has shape \[8, 160\]"),
        ({"tokens": given["output"]}, "output overlaps tokens.data"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.mlp(**given | changes)
    assert layer.output.is_untouched()
