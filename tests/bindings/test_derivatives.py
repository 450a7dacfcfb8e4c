"""A derivative is right, or an error. It is never silently zero."""

import weakref

import pytest

import ferrogemm
from ferrogemm import CPU, UnsupportedError, deep_gemm

torch = pytest.importorskip("torch")
ops = pytest.importorskip("ferrogemm.torch")

CALLS = {
    "operator": ops.linear,
    "through the scales": lambda x, w: ops.gemm(ops.quantize(x), w),
    "bias": lambda x, w: ops.linear(torch.ones_like(x).detach(), w, bias=x[0]),
    "function": lambda x, w: ferrogemm.linear(x, w, torch.empty(4, 128, device=x.device)),
    "into a view": lambda x, w: ferrogemm.linear(x, w, torch.empty(8, 128, device=x.device)[2:6]),
    "deep_gemm": lambda x, _: deep_gemm.cast_back_from_fp8(*deep_gemm.per_token_cast_to_fp8(x, False)),
}


@pytest.fixture
def x(device):
    return torch.ones(4, 128, device="cpu" if device == CPU else "cuda")


@pytest.fixture
def w(x):
    return ops.quantize(x.new_ones(128, 128), (128, 128))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_forward_mode_is_refused(x, w, call):
    with pytest.raises((UnsupportedError, RuntimeError)):
        torch.func.jvp(lambda x: call(x, w), (x,), (x,))
    with pytest.raises((UnsupportedError, RuntimeError)):
        torch.func.jvp(torch.vmap(lambda x: call(x, w)), (x[None],), (x[None],))
    with torch.autograd.forward_ad.dual_level():
        with pytest.raises(UnsupportedError, match="no forward-mode derivative"):
            call(torch.autograd.forward_ad.make_dual(x, x), w)
        assert call(x, w).isfinite().all()


def test_forward_mode_is_refused_when_compiled_and_in_the_layer(x, w):
    torch.compiler.reset()
    for function in (
        torch.compile(lambda x: torch.func.jvp(lambda x: ops.linear(x, w), (x,), (x,)), backend="aot_eager"),
        lambda x: torch.func.jvp(ops.Linear(128, 8, device=x.device), (x,), (x,)),
    ):
        with pytest.raises(RuntimeError):
            function(x)


def test_forward_mode_is_refused_in_an_exported_program(x, w):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return ops.linear(x, w)

    with pytest.raises(UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(torch.export.export(Layer(), (x,)).module(), (x,), (x,))


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"operator", "bias"}))
def test_a_backward_pass_is_refused_though_another_way_leads_round(x, w, name):
    call = CALLS[name]
    loss = (call(x.requires_grad_(), w) + x).sum()
    with pytest.raises(UnsupportedError, match="no gradient"):
        loss.backward()
    with torch.no_grad():
        assert not call(x, w).requires_grad


def test_an_overwritten_tensor_is_noticed(x, w):
    saved, passed_on = x.clone(), x.clone().requires_grad_() * 2
    loss = (x.clone().requires_grad_() * saved).sum()
    ferrogemm.linear(x, w, saved), ferrogemm.linear(x, w, passed_on)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(UnsupportedError, match="no gradient"):
        passed_on.sum().backward()


def test_parameters_are_constants_to_a_plain_function(x):
    layer = torch.nn.Linear(128, 128, device=x.device, dtype=torch.bfloat16)
    for weight in (layer.weight, layer.weight.T):
        assert not ferrogemm.gemm(x.bfloat16(), weight, torch.empty_like(x), bias=layer.bias).requires_grad


def test_an_output_that_is_used_again_holds_on_to_one_input(x, w):
    output, earlier = torch.empty_like(x), []
    for _ in range(5):
        leaf = x.clone().requires_grad_()
        ferrogemm.linear(leaf * 2, w, output), earlier.append(weakref.ref(leaf))
    assert [each() is None for each in earlier] == [True] * 4 + [False]


def test_a_parameter_may_be_an_output(x, w):
    parameter = torch.nn.Parameter(x.clone())
    ferrogemm.linear(x, w, parameter).sum().backward()
    assert (parameter.round() == 128).all()
    assert (parameter.grad == 1).all()


@pytest.mark.parametrize("size", [1e-11, 1e-30])
def test_small_gradients_survive(x, size):
    layer, rows = ops.Linear(128, 128, device=x.device), x.new_ones(128, 128).requires_grad_()
    torch.nn.init.ones_(layer.weight)
    (layer(rows).sum() * size).backward()
    for gradient in (layer.weight.grad, rows.grad, layer.bias.grad):
        torch.testing.assert_close(gradient, torch.full_like(gradient, 128 * size), rtol=1e-4, atol=0)
