"""Support, workspace and explain, for a card that need not be there."""

import copy
import pickle

import pytest
from support.products import Product, cdiv

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError

H100 = Context.model("H100", path="hopper")


def explain(m, n, k, a_address=0, context=H100, **options):
    a = Tensor(a_address, DType.E4M3, (m, k)), Tensor(0, DType.F32, (m, cdiv(k, 128)))
    b = Tensor(0, DType.E4M3, (n, k)), Tensor(0, DType.F32, (cdiv(n, 128), cdiv(k, 128)))
    return ferrogemm.explain_gemm(a, b, Tensor(0, DType.BF16, (m, n)), options=Options(**options), context=context)


def test_few_tokens_and_few_weights_split_k_without_workspace():
    plan = explain(1, 576, 7168)
    assert (plan.path, plan.slow, plan.workspace_bytes) == ("hopper", False, 0)
    assert plan.kernel.startswith("narrow_8x")
    assert "split K" in plan.text


def test_batch_invariance_forbids_the_split():
    assert ",split=1," in explain(1, 576, 7168, batch_invariant=True).kernel


def test_many_tokens_take_a_wide_kernel():
    plan = explain(4096, 7168, 7168)
    assert plan.kernel.startswith("wide_128x")
    assert 200 < plan.estimated_microseconds < 500


@pytest.mark.parametrize(("card", "tflops"), [("h100", 1979), ("h100pcie", 1513), ("h20", 296)])
def test_an_estimate_follows_the_cards_tensor_rate(card, tflops):
    plan = explain(8192, 7168, 7168, context=Context.model(card, path="hopper"))
    assert 0.7 < 2 * 8192 * 7168**2 / tflops / 1e6 / plan.estimated_microseconds < 1


@pytest.mark.parametrize(
    ("k", "address", "reason"), [(360, 0, "stride of a"), (256, 4097, "address of a"), (0, 0, "K is 0")]
)
def test_the_slow_path_is_named_with_its_reason(k, address, reason):
    plan = explain(8, 64, k, address)
    assert (plan.path, plan.slow) == ("portable", True)
    assert reason in plan.text


def test_an_empty_output_launches_nothing():
    assert explain(0, 64, 128).path == "none"


def test_the_cpu_context_says_what_it_is():
    assert Product(CPU, 1, 1, 1).explain().path == Context.cpu().info().path == "cpu"


@pytest.mark.parametrize("size", [(1, 576, 7168), (128, 2112, 7168), (4096, 4096, 7168), (8, 64, 360)])
def test_the_explained_kernel_forces_the_same_plan(size):
    assert explain(*size, kernel=explain(*size).kernel) == explain(*size)


@pytest.mark.parametrize(
    ("kernel", "k", "error", "message"),
    [
        ("wide_1x1", 256, InvalidArgumentError, "not in the catalogue"),
        ("wide_128x128,split=9", 256, InvalidArgumentError, "split must be from 1 to 8"),
        ("wide_128x128,colour=red", 256, InvalidArgumentError, "its settings are"),
        ("wide_128x128,stages=16", 256, UnsupportedError, "fit shared memory"),
        ("wide_128x128,split=2", 256, UnsupportedError, "enough K"),
        ("wide_128x128", 360, UnsupportedError, "stride of a"),
    ],
)
def test_a_kernel_that_cannot_be_forced(kernel, k, error, message):
    with pytest.raises(error, match=message):
        explain(8, 64, k, kernel=kernel)


def test_options_survive_copying():
    options = Options(kernel="cpu", sm_budget=3)
    copies = [pickle.loads(pickle.dumps(options)), copy.deepcopy(options)]
    del options
    for each in copies:
        assert ferrogemm.explain_gemm(**Product(CPU, 1, 1, 1).arguments(), options=each).kernel == "cpu"
