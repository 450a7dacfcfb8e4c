"""Bad input gets a typed error that names the cause, nothing is written, and the next call works."""

from dataclasses import replace

import pytest
from support.memory import padded
from support.products import Product

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Operand, Options, UnsupportedError

M, N, K = 20, 264, 384
ADDENDS = {"c": DType.BF16, "bias": DType.F32}
NAMES = {
    "a": "a.data",
    "a_scales": "a.scales",
    "b": "b.data",
    "b_scales": "b.scales",
    "d": "d",
    "c": "c",
    "bias": "bias",
}


@pytest.fixture
def product(device):
    return Product(device, M, N, K, types=ADDENDS)


def changed(product, name, **changes):
    return product.arguments({name: replace(product.placed[name].tensor, **changes)})


def assert_refused(product, arguments, error, message):
    product.d.poison()
    with pytest.raises(error, match=message):
        ferrogemm.gemm(**arguments)
    assert product.d.is_untouched()
    product.check()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("b", {"shape": (N, K - 16)}, r"a.data has shape \[20, 384\] and b.data \[264, 368\], .* same K"),
        (
            "b_scales",
            {"shape": (2, 3)},
            r"b.scales has shape \[2, 3\], but N = 264 and K = 384 in 128x128 blocks need \[3, 3\]",
        ),
        ("a_scales", {"shape": (3, M)}, r"a.scales has shape \[3, 20\], but M = 20 .* need \[20, 3\]"),
        ("a_scales", {"dtype": DType.UE8M0X4}, r"four to a word, need \[20, 1\]"),
        ("a_scales", {"dtype": DType.E4M3}, "a.scales has type E4M3"),
        ("d", {"shape": (N, M)}, r"d has shape \[264, 20\], but M = 20 and N = 264"),
        ("c", {"shape": (M, 1)}, r"c has shape \[20, 1\]"),
        ("bias", {"shape": (M,)}, r"bias has shape \[20\], but N = 264"),
        ("c", {"shape": (2, M, N), "strides": (0, N, 1)}, "c has a batch axis of 2, but d has 1"),
        ("a", {"shape": (K,), "strides": (1,)}, "a.data .* must have 2 axes"),
        ("a", {"shape": (-M, K)}, "a.data .* cannot be negative"),
        ("bias", {"shape": (), "strides": ()}, "bias has 0 axes"),
        ("d", {"dtype": DType.E4M3}, "d has type E4M3"),
        ("d", {"dtype": 0}, "d has dtype 0"),
        ("d", {"strides": (N - 1, 1)}, "d .* overlap each other"),
        ("d", {"strides": (0, 1)}, "d .* overlap each other"),
        ("d", {"writable": False}, "d is read-only"),
        ("a", {"strides": (2**62, 1)}, "a.data .* overflows"),
        ("a", {"strides": (-(2**52), 1)}, "a.data .* overflows"),
        ("a", {"shape": (2**40, 2**40)}, "a.data .* overflows"),
        ("a", {"shape": (2**64, K)}, "a.data .* 64-bit"),
        ("a", {"device": 3}, "a.data is on GPU 3, but the output is on"),
    ],
)
def test_invalid_tensors(product, name, changes, message):
    assert_refused(product, changed(product, name, **changes), InvalidArgumentError, message)


@pytest.mark.parametrize("name", NAMES)
def test_null_pointers(product, name):
    assert_refused(product, changed(product, name, address=0), InvalidArgumentError, f"{NAMES[name]} is a null pointer")


@pytest.mark.parametrize("name", ["a_scales", "d", "c", "bias"])
def test_misaligned_elements(product, name):
    arguments = changed(product, name, address=product.placed[name].tensor.address + 1)
    assert_refused(product, arguments, InvalidArgumentError, f"{NAMES[name]} is at .* aligned")


@pytest.mark.parametrize("name", [name for name in NAMES if name != "d"])
def test_the_output_overlaps_an_input(product, name):
    arguments = changed(product, name, address=product.d.tensor.address + 16)
    assert_refused(product, arguments, InvalidArgumentError, f"d overlaps {NAMES[name]}")


def test_c_at_the_address_of_d_with_other_strides(product):
    arguments = changed(product, "c", address=product.d.tensor.address, strides=(1, M))
    assert_refused(product, arguments, InvalidArgumentError, "d overlaps c")


def test_halves_of_one_buffer_do_not_overlap(device):
    product = Product(device, M, N, K, types={"c": DType.BF16}, layouts={"c": padded(2 * N)})
    whole = Product(device, M, 2 * N, 0, types={"c": DType.BF16}).placed["c"]
    bits = whole.bits()
    bits[:, :N] = product.placed["c"].bits()
    whole.write(bits)
    left, right = (replace(whole.tensor, shape=(M, N), address=whole.tensor.address + 2 * start) for start in (0, N))
    product.launch(replacing={"c": left, "d": right})
    assert (whole.values()[:, N:] == product.expected()).all()


@pytest.mark.parametrize("name", NAMES)
def test_a_pointer_to_the_other_kind_of_memory(gpu, name):
    on_gpu, on_cpu = (Product(device, M, N, K, types=ADDENDS) for device in (gpu, CPU))
    for product, other, place in [(on_gpu, on_cpu, "in host memory"), (on_cpu, on_gpu, "on GPU 0")]:
        arguments = changed(product, name, address=other.placed[name].tensor.address)
        assert_refused(product, arguments, InvalidArgumentError, f"{NAMES[name]} is {place}")


def test_invalid_operands(product):
    arguments = product.arguments()
    data, scales = arguments["a"][:2]
    for a, error, message in [
        ((data,), InvalidArgumentError, r"a must be an array, a \(data, scales\) pair"),
        ((data, None), InvalidArgumentError, "a.scales is absent"),
        ((None, scales), InvalidArgumentError, "a.data is absent"),
        (([1.0], scales), InvalidArgumentError, "a.data is a list"),
        (Operand(data, scales, -1), InvalidArgumentError, "block_rows is -1"),
        (Operand(data, scales, 1, 48), UnsupportedError, "a has scale blocks of 1x48"),
    ]:
        assert_refused(product, arguments | {"a": a}, error, message)


def test_an_extent_past_the_limit_is_unsupported(product):
    arguments = changed(product, "a", shape=(2**30 + 1, K), strides=(0, 1))
    assert not ferrogemm.supports_gemm(**arguments)
    assert_refused(product, arguments, UnsupportedError, "largest extent")


def test_a_model_context_runs_nothing(product):
    assert_refused(
        product,
        product.arguments() | {"context": Context.model("h100", path="hopper")},
        InvalidArgumentError,
        "only answers queries",
    )


def test_a_gpu_kernel_cannot_be_forced_on_the_cpu():
    product = Product(CPU, M, N, K)
    assert_refused(
        product,
        product.arguments() | {"options": Options(kernel="wide_128x128")},
        UnsupportedError,
        "context is for the CPU",
    )


def test_invalid_settings():
    with pytest.raises(InvalidArgumentError, match="sm_budget is -1"):
        Options(sm_budget=-1)
    with pytest.raises(InvalidArgumentError, match="device is -1"):
        Context.cuda(-1)
    with pytest.raises(InvalidArgumentError, match=r"models known are a100, .*h100, .*h200"):
        Context.model("h900")
