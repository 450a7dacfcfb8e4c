"""The torch operators, eager and compiled, and the layer that trains."""

import pytest

import ferrogemm
from ferrogemm import CPU, Activation, InvalidArgumentError, Operand, Options, Router, Swiglu, UnsupportedError

torch = pytest.importorskip("torch")
ops = pytest.importorskip("ferrogemm.torch")
INVARIANT = Options(batch_invariant=True, dependent_launch=True)
CLAMPED = Swiglu(limit=2)


@pytest.fixture
def place(device):
    torch.manual_seed(0), torch.compiler.reset()
    return "cpu" if device == CPU else "cuda"


def values_of(operand):
    return ferrogemm.dequantize(operand, torch.empty_like(operand.data, dtype=torch.float32))


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def every_operator(x, w, gate_up, down, ids, shares, counts):
    a = ops.quantize(x * 2)
    masked = ops.quantize(x.expand(3, -1, -1))
    return (
        ops.gemm(a, w, c=x[:, :1].expand(-1, 72), dtype=torch.float32, options=INVARIANT),
        ops.linear(x[None] + 1, w, bias=x[0, :72]),
        ops.grouped_gemm(a, gate_up, sizes=counts),
        ops.masked_gemm(masked, gate_up, counts),
        ops.moe(x, ids, shares, gate_up, down, activation=CLAMPED),
    )


def inputs(place, tokens):
    def randn(*shape):
        return torch.randn(shape, device=place, dtype=torch.bfloat16)

    weights = (ops.quantize(randn(*shape) / 8, (128, 128)) for shape in ((72, 256), (3, 256, 256), (3, 256, 128)))
    ids, counts = torch.randint(3, (tokens, 2), device=place), torch.tensor([2, 0, 3], dtype=torch.int32, device=place)
    return randn(tokens, 256), *weights, ids, randn(tokens, 2), counts


def test_the_operators_match_torch(place):
    x, w, gate_up, down, ids, shares, _ = given = inputs(place, 9)
    product, layer, grouped, masked, mixed = every_operator(*given)
    a, (w, gate_up, down) = values_of(ops.quantize(x * 2)), map(values_of, (w, gate_up, down))
    assert error(product, a @ w.T + x[:, :1]) < 1e-3
    assert error(layer[0], values_of(ops.quantize(x + 1)) @ w.T + x[0, :72]) < 4e-3
    assert error(grouped[:5], torch.cat([a[:2] @ gate_up[0].T, a[2:5] @ gate_up[2].T])) < 4e-3
    assert error(masked[2, :3], a[:3] @ gate_up[2].T / 2) < 4e-3
    assert (grouped[5:].any(), masked[1].any(), masked[2, 3:].any()) == (False, False, False)
    gate, up = torch.einsum("tkih,th->tki", gate_up[ids], x.float()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate.clamp(max=2)) * up.clamp(-2, 2) * shares[..., None]
    assert error(mixed, torch.einsum("tkhi,tki->th", down[ids], hidden)) < 0.06


def test_a_whole_block_compiles_and_matches_torch(place):
    x, _, gate_up, down, *_ = inputs(place, 9)
    matrix, gelu = x[:4] / 16, Swiglu(kind=Activation.GELU)
    gate, up, second = (
        (each.data[0, rows], each.scales[0, blocks])
        for each, rows, blocks in [
            (gate_up, slice(128), slice(1)),
            (gate_up, slice(128, 256), slice(1, 2)),
            (down, slice(256), slice(2)),
        ]
    )

    def block(x):
        ids, shares = ops.choose_experts(x, Router(weights=matrix, renormalize=True), 2)
        shared = {"shared_gate_up": gate, "shared_up": up, "shared_down": second, "shared_gate": matrix[0]}
        layer = ops.moe(x, ids, shares, gate_up, down, identity_experts=1, activation=gelu, **shared)
        return layer, ops.mlp(x[None], gate, second, up=up, activation=gelu)[0], ops.gemm(x, matrix, alpha=-2)

    layer, dense, scaled = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    gates, ups = (x.float() @ values_of(gate_up).mT).chunk(2, -1)
    results = torch.cat([torch.nn.functional.gelu(gates) * ups @ values_of(down).mT, x[None]])
    logits = x.float() @ matrix.float().T
    best = logits.topk(2)
    routed = torch.einsum("tk,tkh->th", best.values.softmax(1), results[best.indices, torch.arange(9)[:, None]])
    assert error(layer, routed + logits[:, :1].sigmoid() * results[0]) < 0.06
    assert error(dense, results[0]) < 0.06
    assert error(scaled, -2 * logits) < 0.004


def test_one_compiled_graph_serves_any_number_of_tokens(place):
    compiled = torch.compile(every_operator, fullgraph=True)
    for tokens in (9, 40, 131):
        given = inputs(place, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 40 else "default"):
            assert all(map(torch.equal, compiled(*given), every_operator(*given)))


def test_compiled_operators_replay_in_cuda_graphs(gpu):
    compiled = torch.compile(every_operator, fullgraph=True, mode="reduce-overhead", dynamic=False)
    for _ in range(4):
        given = inputs("cuda", 9)
        assert all(map(torch.equal, compiled(*given), every_operator(*given)))


def packed_weights(form, place, *shape):
    """With zero points, with them in AWQ's words, or with global scales; and their values."""
    *front, n, k = shape

    def words(*sizes):
        return torch.randint(-(2**31), 2**31, (*front, *sizes), dtype=torch.int32)

    if form == "nvfp4":
        scales, factors = (torch.rand(*front, n, k // 16) + 1).to(torch.float8_e4m3fn), torch.rand(*front, 1) / 40
        tensors = {"weight": words(n, k // 8).view(torch.uint8), "weight_scale": scales, "weight_scale_2": factors}
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    else:
        tensors = {"qweight": words(k, n // 8) if form == "awq" else words(k // 8, n), "qzeros": words(k // 64, n // 8)}
        tensors["scales"] = (torch.rand(*front, k // 64, n) / 50).bfloat16()
        config = {"quant_method": form, "bits": 4, "group_size": 64}
    values = ferrogemm.dequantize(ferrogemm.from_checkpoint(tensors, config), torch.empty(shape)).to(place)
    return ferrogemm.from_checkpoint({name: each.to(place) for name, each in tensors.items()}, config), values


@pytest.mark.parametrize("form", ["gptq", "awq", "nvfp4"])
def test_weights_with_zero_points_or_global_scales_compile_and_pass_gradients(place, form):
    x, *_, ids, shares, counts = inputs(place, 9)
    shapes = (128, 256), (256, 64), (3, 128, 256), (3, 256, 64)
    (first, second, gate_up, down), values = zip(*(packed_weights(form, place, *each) for each in shapes), strict=True)

    def layers(x):
        return ops.linear(x, first), ops.mlp(x, first, second), ops.moe(x, ids, shares, gate_up, down)

    def plain_mlp(first, second):
        gates, ups = (x.float() @ first.mT).chunk(2, -1)
        return torch.nn.functional.silu(gates) * ups @ second.mT

    found = torch.compile(layers, fullgraph=True, backend="aot_eager")(x.requires_grad_())
    chosen = plain_mlp(*values[2:])[ids, torch.arange(9)[:, None]]
    expected = x.float() @ values[0].T, plain_mlp(*values[:2]), (chosen * shares[..., None]).sum(1)
    assert max(map(error, found, expected)) < 0.01
    assert error(ops.grouped_gemm(x.detach(), gate_up, sizes=counts)[2:5], x[2:5].float() @ values[2][2].T) < 0.01
    gradients = (torch.autograd.grad(sum(y.square().sum() for y in each), x)[0] for each in (found, expected))
    assert error(*gradients) < 0.02


def test_weight_only_keeps_the_tokens(place):
    x, w, gate_up, down, ids, shares, _ = inputs(place, 9)
    first, second = (Operand(each.data[0], each.scales[0]) for each in (gate_up, down))
    gates, ups = (x.float() @ values_of(gate_up).mT).chunk(2, -1)
    results = torch.nn.functional.silu(gates) * ups @ values_of(down).mT
    routed = (results[ids, torch.arange(9)[:, None]] * shares[..., None]).sum(1)
    assert error(ops.linear(x, w, weight_only=True), x.float() @ values_of(w).T) < 0.01
    assert error(ops.mlp(x, first, second, weight_only=True), results[0]) < 0.01
    assert error(ops.moe(x, ids, shares, gate_up, down, weight_only=True), routed) < 0.01


def test_mistakes_are_refused(place):
    x, w, *_ = inputs(place, 4)
    for call, message in [
        (lambda: ops.linear(x[:, :128], w), "K"),
        (lambda: ops.gemm(x[0], w), "a must be a torch tensor of 2 or 3 axes"),
        (lambda: ops.quantize(x, (0, 128)), "block is"),
        (lambda: ops.linear(x, Operand(w.data, w.scales, 1, 128)), "b.scales has shape"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    with pytest.raises(InvalidArgumentError, match="and meta, but need one device"):
        ops.linear(x, w, bias=torch.empty(72, device="meta"))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_forward_pass_runs_where_a_backward_one_is_refused(place, is_compiled):
    x, w, *_ = inputs(place, 4)
    for function in (
        lambda x: ops.linear(x, (w.data, w.scales + (x - x.detach())[0, 0])),
        lambda x: ops.gemm(ops.quantize(x), w),
    ):
        y = (torch.compile(function, fullgraph=True) if is_compiled else function)(x.requires_grad_())
        assert error(y, x.float() @ values_of(w).T) < 0.04
        with pytest.raises(UnsupportedError, match="no gradient"):
            y.sum().backward()
    with pytest.raises(UnsupportedError, match="no second derivative"):
        torch.autograd.grad(ops.Linear(256, 8, device=place)(x).sum(), x, create_graph=True)


def test_the_output_has_the_type_of_unquantised_inputs(place):
    x, w, *_ = inputs(place, 4)
    outputs = ops.gemm(x.half(), x.half()), ops.gemm(ops.quantize(x.half()), w), ops.linear(x, w, dtype=torch.float32)
    assert [each.dtype for each in outputs] == [torch.float16, torch.bfloat16, torch.float32]
    assert torch.equal(ops.linear(x.view(2, 2, -1) * 0, w, c=outputs[1].view(2, 2, -1)).flatten(0, 1), outputs[1])
    assert ops.Linear(8, 4, device="meta")(input=torch.empty(3, 8, device="meta")).shape == (3, 4)


def results_of(layer, x, gradient):
    y = layer(x)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), gradient)


@pytest.mark.parametrize(("dtype", "is_compiled"), [("bfloat16", False), ("float32", False), ("bfloat16", True)])
def test_the_layer_and_its_gradients(place, dtype, is_compiled):
    settings = {"device": place, "dtype": getattr(torch, dtype)}
    ours, plain = ops.Linear(200, 136, **settings), torch.nn.Linear(200, 136, **settings)
    plain.load_state_dict(ours.state_dict())
    x, gradient = torch.randn(3, 50, 200, **settings, requires_grad=True), torch.randn(3, 50, 136, **settings)
    layer = torch.compile(ours, fullgraph=True) if is_compiled else ours
    pairs = list(zip(results_of(layer, x, gradient), results_of(plain, x, gradient), strict=True))
    assert all(found.dtype == expected.dtype for found, expected in pairs)
    # The lower bound shows that all three products are FP8.
    assert [0.02 < error(*pair) < 0.05 for pair in pairs[:3]] == [True] * 3
    assert error(*pairs[3]) < 0.01


def test_the_layer_under_autocast_frozen_and_with_no_tokens(place):
    layer, x = ops.Linear(64, 32, bias=False, device=place), torch.randn(5, 64, device=place, requires_grad=True)
    with torch.autocast(place, torch.bfloat16):
        y = layer(x)
    y.relu_().sum().backward()
    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert not torch.autograd.grad(layer(x[:0]).sum(), layer.weight)[0].any()
    layer.requires_grad_(False)
    assert error(torch.autograd.grad(layer(x).sum(), x)[0][0], layer.weight.sum(0)) < 0.05


def test_repacked_weights_are_not_taken_for_plain_ones(place):
    x = torch.ones(4, 128, device=place)
    plain = torch.randint(-128, 128, (8, 64), dtype=torch.int8, device=x.device), x.new_ones(8, 4)
    codes, expected = plain[0].clone(), ops.linear(x, plain)
    assert torch.equal(ops.linear(x, ferrogemm.repack_fp4(plain, plain[0])), expected)
    for call in (lambda: ops.linear(x, plain), lambda: ferrogemm.repack_fp4(plain, plain[0])):
        with pytest.raises(InvalidArgumentError, match="has been repacked"):
            call()
    plain[0].copy_(codes)
    assert torch.equal(ops.linear(x, plain), expected)
