"""Experts that train, and gradients through frozen weights. The reference is FP32 autograd."""

import copy
import pickle
import re
import sys

import pytest
from support.processes import ROOT, run

import ferrogemm
from ferrogemm import CPU, Activation, DType, InvalidArgumentError, Operand, Swiglu, Tensor, UnsupportedError

torch = pytest.importorskip("torch")
ops = pytest.importorskip("ferrogemm.torch")
functional = torch.nn.functional

E, H, WIDTH = 5, 160, 96
ACTIVATIONS = {
    Swiglu(): lambda g, u: functional.silu(g) * u,
    Swiglu(interleave=1, limit=9, alpha=1.702, beta=1): lambda g, u: g * (1.702 * g).sigmoid() * (u + 1),
    Swiglu(kind=Activation.SILU_THEN_CLAMP, limit=9): lambda g, u: functional.silu(g) * u,
    Swiglu(kind=Activation.GELU, interleave=8): lambda g, u: functional.gelu(g) * u,
    Swiglu(kind=Activation.GELU_TANH): lambda g, u: functional.gelu(g, approximate="tanh") * u,
    Swiglu(kind=Activation.SITU, alpha=1.5, beta=2): lambda g, u: 3 * (g / 1.5).tanh() * g.sigmoid() * (u / 2).tanh(),
    Swiglu(kind=Activation.RELU2): lambda _, u: u.relu() ** 2,
}
CLAMPED = Swiglu(limit=0.5)
FUNCTIONS = ACTIVATIONS | {CLAMPED: lambda g, u: functional.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)}


@pytest.fixture
def place(device):
    torch.manual_seed(0), torch.compiler.reset()
    with torch.device("cpu" if device == CPU else "cuda") as default:
        yield default.type


def error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def routed(tokens, top_k=3, ids=E):
    """Expert 1 gets no tokens, and some choices are no expert."""
    chosen = torch.randint(-1, ids + 1, (tokens, top_k))
    return (
        torch.randn(tokens, H).requires_grad_(),
        chosen.where(chosen != 1, -1),
        torch.rand(tokens, top_k).requires_grad_(),
    )


def plain_mlp(x, first, down, activation=Swiglu(), biases=(0, 0)):  # noqa: B008
    sums = x @ first.T + biases[0]
    is_up = torch.arange(len(first)) // (activation.interleave or down.shape[1]) % 2 == 1
    gate, up = (sums[:, ~is_up], sums[:, is_up]) if activation.has_gate else (None, sums)
    return FUNCTIONS[activation](gate, up) @ down.T + biases[1]


def plain_moe(x, ids, shares, first, down, activation=Swiglu(), biases=([0] * E, [0] * E)):  # noqa: B008
    results = (plain_mlp(x, a, b, activation, own) for a, b, *own in zip(first, down, *biases, strict=True))
    return sum((shares * (ids == expert)).sum(1, keepdim=True) * y for expert, y in enumerate(results))


def errors_of(found, expected, inputs, size=1.0):
    """Of the output, and of each input's gradient."""
    gradient = torch.randn_like(expected) * size
    ours, theirs = ((y, *torch.autograd.grad(y, inputs, gradient.to(y.dtype))) for y in (found, expected))
    return [error(*pair) for pair in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.kind.name)
@pytest.mark.parametrize(("fp8", "least", "most"), [(True, 0.02, 0.09), (False, 0, 0.008)])
def test_experts_and_their_gradients(place, activation, fp8, least, most):
    layer, (x, ids, shares) = ops.Experts(E, H, WIDTH, activation=activation, fp8=fp8), routed(300)
    expected = plain_moe(x, ids, shares, *layer.parameters(), activation)
    errors = errors_of(layer(x, ids, shares), expected, (x, shares, *layer.parameters()))
    assert all(least < each < most for each in errors), errors


def test_many_rows_for_each_expert_take_fp8_for_the_tokens_gradient_too(place, monkeypatch):
    layer, (x, ids, shares) = ops.Experts(E, H, WIDTH), routed(300)

    def error_from(least_rows):
        monkeypatch.setattr("ferrogemm.torch._experts_backward._LEAST_FP8_ROWS", least_rows)
        torch.manual_seed(0)
        return errors_of(layer(x, ids, shares), plain_moe(x, ids, shares, *layer.parameters()), (x,))[-1]

    assert error_from(181) < 0.8 * error_from(180) < 0.08


def test_wide_tokens_are_gathered_by_halves(place):
    layer, (_, ids, shares), x = ops.Experts(E, 600, WIDTH, fp8=False), routed(40), torch.randn(40, 600)
    assert (
        max(errors_of(layer(x, ids, shares), plain_moe(x, ids, shares, *layer.parameters()), [*layer.parameters()]))
        < 0.008
    )


def test_a_clamp_stops_the_gradient(place):
    layer, (x, ids, shares) = ops.Experts(E, H, WIDTH, activation=CLAMPED, fp8=False), routed(300)
    expected = plain_moe(x, ids, shares, *layer.parameters(), CLAMPED)
    # A value that rounds across the limit has a wholly different gradient.
    assert max(errors_of(layer(x, ids, shares), expected, (x, shares, *layer.parameters()))) < 0.08


@pytest.mark.parametrize("size", [1e-11, 1e-24])
def test_tiny_losses(place, size):
    layer, (x, ids, shares) = ops.Experts(E, H, WIDTH), routed(100)
    expected = plain_moe(x, ids, shares, *layer.parameters())
    assert max(errors_of(layer(x, ids, shares), expected, (x, shares, *layer.parameters()), size)) < 0.09


def results_of(layer, x, ids, shares):
    y = layer(x, ids, shares)
    return y, *torch.autograd.grad(y, (x, shares, *layer.parameters()), x.detach().to(y.dtype))


@pytest.mark.parametrize("fp8", [True, False])
def test_what_gets_no_tokens_gets_zeros(place, fp8):
    layer, (x, ids, shares) = ops.Experts(E, H, WIDTH, fp8=fp8), routed(40)
    ids[0], is_dead = -1, (ids < 0) | (ids >= E)
    y, of_x, of_shares, *of_weights = results_of(layer, x, ids, shares)
    assert not any(each.any() for each in (y[0], of_x[0], of_shares[is_dead], of_weights[0][1], of_weights[1][1]))
    assert not any(each.any() for each in results_of(layer, *routed(0)))


def test_it_saves_the_tokens_and_the_first_product_and_repeats_its_bits(place):
    layer, given, saved = ops.Experts(E, H, WIDTH), routed(200), []
    known = {each.data_ptr() for each in (*given, *layer.parameters())}
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(*given)
    assert [(each.shape, each.dtype) for each in saved if each.data_ptr() not in known] == [
        ((600, 192), torch.bfloat16)
    ]
    assert all(map(torch.equal, results_of(layer, *given), results_of(pickle.loads(pickle.dumps(layer)), *given)))


def test_experts_compile_for_any_number_of_tokens_and_follow_autocast(place):
    layer = ops.Experts(E, H, WIDTH)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    for tokens in (9, 40, 131):
        given = routed(tokens)
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 40 else "default"):
            pairs = zip(results_of(compiled, *given), results_of(layer, *given), strict=True)
        assert max(error(*pair) for pair in pairs) < 0.01
    with torch.autocast(place, torch.bfloat16):
        y, of_x, *_ = results_of(layer, *(each.unflatten(0, (1, -1)) for each in given))
    assert (y.shape, y.dtype, of_x.dtype) == ((1, 131, H), torch.bfloat16, torch.float32)


def test_compiled_experts_can_be_checkpointed(place):
    layer, given = ops.Experts(E, H, WIDTH), routed(20)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    y = torch.utils.checkpoint.checkpoint(compiled, *given, use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        expected = results_of(layer, *given)[1]
    assert error(torch.autograd.grad(y, given[0], given[0].detach())[0], expected) < 0.01


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.kind.name)
def test_the_derivative_of_each_activation_up_to_and_past_its_limits(activation):
    from ferrogemm.torch._activation import applied, through_activation  # noqa: PLC0415

    gate, up = (torch.randn(50, 8).mul(8).requires_grad_() for _ in range(2))
    sums, of_hidden = [gate, up] if activation.has_gate else [up], torch.randn(50, 8)
    expected = torch.autograd.grad(applied(activation, gate, up), sums, 3 * of_hidden)
    torch.testing.assert_close(through_activation(activation, sums, of_hidden, 3)[1], expected, rtol=1e-4, atol=1e-4)


def test_an_exported_layer_keeps_its_gradient(place):
    layer, x = ops.Linear(H, 8), torch.randn(3, H, requires_grad=True)
    exported = torch.export.export(layer, (x,), strict=True).module()
    assert torch.equal(*(torch.autograd.grad(each(x).sum() + x.sum(), x)[0] for each in (exported, layer)))


def test_experts_never_wait_for_the_device(gpu):
    with torch.device("cuda"):
        layer, given = ops.Experts(E, H, WIDTH), routed(70)
    expected, graph = results_of(layer, *given), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results_of(copy.deepcopy(layer), *(each.detach().requires_grad_(each.requires_grad) for each in given))
    graph.replay()
    assert all(map(torch.equal, found, expected))


def test_mistakes_are_refused(place):
    layer, (x, ids, shares) = ops.Experts(E, H, WIDTH), routed(4)
    for call, words in [
        (lambda: layer(x[:, :8], ids, shares), r"must be \[\.\.\., 160\]"),
        (lambda: layer(x, ids[:3], shares[:3]), "twice"),
        (lambda: layer(x, shares, shares), "int32 or int64"),
        (lambda: ops.Experts(0, H, WIDTH), "must be positive"),
        (lambda: ops.Experts(E, H, WIDTH, activation=Swiglu(interleave=64)), "interleave"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    with pytest.raises(UnsupportedError, match="no second derivative"):
        torch.autograd.grad(layer(x, ids, shares).sum(), shares, create_graph=True)


def frozen(name, *shape):
    """Weights in a format, and their values."""
    values = torch.randn(shape) / shape[-1] ** 0.5
    if name in ("bfloat16", "float16"):
        weights = values.to(getattr(torch, name))
        return weights, weights.float()
    if name == "gguf":
        gguf = pytest.importorskip("gguf")
        stored = gguf.quantize(values.cpu().numpy(), gguf.GGMLQuantizationType.Q5_1)
        weights = Tensor.of(torch.tensor(stored), DType.GGUF_Q5_1)
    elif name in ("fp4", "repacked"):
        room = torch.empty(*shape[:-1], shape[-1] // 2, dtype=torch.int8), torch.empty(*shape[:-1], shape[-1] // 32)
        weights = ferrogemm.quantize(values, room)
    else:
        weights = ops.quantize(values, name)
    ferrogemm.dequantize(weights, values)
    if name == "repacked":
        return ferrogemm.repack_fp4(weights, weights[0]), values
    # A plain pair has the default blocks.
    return weights[:2] if name == (128, 128) else weights, values


@pytest.fixture(
    params=[(128, 128), (32, 32), (1, 128), (1, 32), "fp4", "bfloat16", "float16", "repacked", "gguf"], ids=str
)
def weights_in(request, place):
    if place == "cuda" and request.param in ("repacked", "gguf"):
        pytest.skip("only the CPU context dequantises it")
    return lambda *shape: frozen(request.param, *shape)


def test_through_a_frozen_linear_layer(weights_in):
    (weights, values), (x, c, bias) = weights_in(200, H), (torch.randn(shape) for shape in [(2, 9, H), (9, 200), 200])
    inputs = [each.requires_grad_() for each in (x, c, bias)]
    of_output, *others = errors_of(ops.linear(x, weights, c=c, bias=bias, alpha=3), 3 * x @ values.T + c + bias, inputs)
    assert (of_output < 0.04, max(others) < 0.004) == (True, True)


def test_through_frozen_experts(weights_in, monkeypatch):
    monkeypatch.setattr(ops._stages, "_MOST_DEQUANTIZED", 4 * WIDTH * H)
    (first, firsts), (down, downs), (x, ids, shares) = weights_in(E, 2 * WIDTH, H), weights_in(E, H, WIDTH), routed(70)
    of_output, *others = errors_of(
        ops.moe(x, ids, shares, first, down), plain_moe(x, ids, shares, firsts, downs), (x, shares)
    )
    assert (of_output < 0.07, max(others) < 0.008) == (True, True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_through_a_whole_frozen_block(place, is_compiled):
    shapes = [(E, WIDTH, H), (E, WIDTH, H), (E, H, WIDTH), (128, H), (H, 64)]
    (gate, up, down, shared_first, shared_down), values = zip(
        *(frozen((128, 128), *each) for each in shapes), strict=True
    )
    (x, ids, shares), gelu = routed(70, ids=E + 2), Swiglu(kind=Activation.GELU_TANH)
    biases, vector, expert_map = (
        [torch.randn(E, n) for n in (2 * WIDTH, H)],
        torch.randn(H) / 8,
        torch.tensor([4, 3, 2, -1, 0, 1]),
    )

    def block(x, shares):
        layer = {"gate_up_bias": biases[0], "down_bias": biases[1], "expert_map": expert_map, "identity_experts": 1}
        shared = {"shared_gate_up": shared_first, "shared_down": shared_down, "shared_gate": vector}
        y = ops.moe(x, ids, shares, gate, down, up=up, activation=gelu, **layer, **shared)
        return y + ops.mlp(x, shared_first, shared_down, gate_up_bias=biases[0][0, :128])

    here = torch.cat([expert_map, torch.tensor([-1, -1])])[ids]
    expected = plain_moe(x, here, shares, torch.cat(values[:2], 1), values[2], gelu, biases)
    expected += (shares * (ids == 6)).sum(1, keepdim=True) * x + (x @ vector).sigmoid()[:, None] * plain_mlp(
        x, *values[3:], gelu
    )
    expected += plain_mlp(x, *values[3:], biases=(biases[0][0, :128], 0))
    found = (torch.compile(block, fullgraph=True, backend="aot_eager") if is_compiled else block)(x, shares)
    of_output, *others = errors_of(found, expected, (x, shares))
    assert (of_output < 0.05, max(others) < 0.008) == (True, True)


def test_weights_that_were_made_in_inference_mode(place):
    with torch.inference_mode():
        weights, values = frozen((128, 128), 8, H)
    x = torch.randn(3, H, requires_grad=True)
    assert error(torch.autograd.grad(ops.linear(x, weights).sum(), x)[0][0], values.sum(0)) < 0.004


def test_ids_of_inference_mode_may_change_before_the_backward_pass(place):
    (first, firsts), (down, downs) = frozen("bfloat16", E, 2 * WIDTH, H), frozen("bfloat16", E, H, WIDTH)
    x, ids, shares = routed(9)
    with torch.inference_mode():
        buffer = ids.clone()
    found = ops.moe(x, buffer, shares, first, down)
    with torch.inference_mode():
        buffer.zero_()
    assert max(errors_of(found, plain_moe(x, ids, shares, firsts, downs), (x, shares))) < 0.01


def test_frozen_weights_get_no_gradient(place):
    x, (weights, _) = torch.randn(3, H), frozen((1, 128), 8, H)
    for operand in (Operand(weights.data, weights.scales.requires_grad_(), 1), x.bfloat16().requires_grad_()):
        with pytest.raises(UnsupportedError, match="no gradient for this input"):
            ops.linear(x, operand).sum().backward()
    with pytest.raises(InvalidArgumentError, match=r"only as Tensor\.of makes it"):
        ops.linear(x, Tensor(x.data_ptr(), DType.BF16, (3, H)))


def test_a_small_model_trains_as_well_as_in_bf16(place):
    script, steps = ROOT / "examples/python/train.py", 600 if place == "cuda" else 25
    output = run(sys.executable, script, "--device", place, "--steps", steps)
    first, bf16, fp8 = (float(re.search(rf"{name}: +(\S+)", output)[1]) for name in ("untrained", "BF16", "FP8"))
    print(output)
    assert bf16 < 0.6 * first
    assert fp8 == pytest.approx(bf16, rel=0.01)
