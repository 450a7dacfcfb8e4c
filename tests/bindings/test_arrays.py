"""Arrays of other libraries, and DeepGEMM's names on torch tensors."""

import numpy as np
import pytest
from support.products import Product

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, Tensor, deep_gemm

SIZE = (33, 264, 384)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    deep_gemm.set_pdl(False), deep_gemm.set_num_sms(0), deep_gemm.set_constant_weights(False)


def torch_tensors(torch, device, product):
    types = {
        DType.F32: torch.float32,
        DType.BF16: torch.bfloat16,
        DType.F16: torch.float16,
        DType.E4M3: torch.float8_e4m3fn,
    }
    types |= {DType.UE8M0: torch.float8_e8m0fnu, DType.UE8M0X4: torch.int32}
    found = {
        name: torch.from_numpy(placed.bits().view(np.uint8))
        .to("cpu" if device == CPU else device)
        .view(types[product.types[name]])
        for name, placed in product.placed.items()
    }
    return (found["a"], found["a_scales"]), (found["b"], found["b_scales"]), found["d"], found.get("c")


def assert_right(d, product):
    assert np.array_equal(d.float().cpu().numpy(), product.expected())


class OnlyDLPack:
    def __init__(self, array):
        self.dtype, self.__dlpack__, self.__dlpack_device__ = array.dtype, array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_numpy_and_dlpack(wrap):
    product = Product(CPU, *SIZE, types={"d": DType.F16})
    a, b = (
        (
            Tensor.of(wrap(product.placed[side].bits()), DType.E4M3),
            wrap(np.asfortranarray(product.values[f"{side}_scales"], np.float32)),
        )
        for side in "ab"
    )
    d = np.full((SIZE[0], 2 * SIZE[1]), np.nan, np.float16)
    ferrogemm.gemm(a, b, d[:, 1::2])
    assert np.array_equal(d[:, 1::2], product.expected())
    assert np.isnan(d[:, ::2]).all()


def test_numpy_arrays_that_cannot_be_used():
    arguments, frozen = Product(CPU, 2, 2, 128).arguments(), np.zeros((2, 2), np.float32)
    frozen.flags.writeable = False
    for d, message in [
        (frozen, "read-only"),
        (OnlyDLPack(frozen), "read-only"),
        (np.zeros((2, 2)), "d has type float64"),
        (np.zeros((2, 2), ">f4"), "byte order"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ferrogemm.gemm(**arguments | {"d": d})
    with pytest.raises(InvalidArgumentError, match="cannot be read as E4M3"):
        Tensor.of(frozen, DType.E4M3)


@pytest.mark.parametrize(
    "types",
    [{}, {"d": DType.F16, "a_scales": DType.UE8M0X4, "b_scales": DType.UE8M0}, {"d": DType.F32, "c": DType.F32}],
)
def test_fp8_gemm_nt(torch, device, types):
    product = Product(CPU, *SIZE, types=types)
    a, b, d, c = torch_tensors(torch, device, product)
    assert deep_gemm.fp8_gemm_nt(a, b, d, c, compiled_dims="nk") is None
    assert_right(d, product)


@pytest.mark.parametrize(
    ("blocks", "arguments", "keywords"),
    [
        ((1, 128), (None, (1, 128, 128)), {"disable_ue8m0_cast": True}),
        ((1, 128), (None, None, "nk", True), {}),
        ((1, 1), (), {"recipe": (1, 1, 128)}),
        ((1, 1), (), {"recipe_a": [1, 128], "recipe_b": [1, 128]}),
    ],
)
def test_recipes_and_dialects(torch, device, blocks, arguments, keywords):
    product = Product(CPU, *SIZE, blocks=blocks)
    a, b, d, _ = torch_tensors(torch, device, product)
    deep_gemm.fp8_gemm_nt(a, b, d, *arguments, **keywords)
    assert_right(d, product)


def test_both_forms_of_recipe_at_once_are_refused():
    with pytest.raises(InvalidArgumentError, match="either a recipe"):
        deep_gemm.fp8_gemm_nt(**Product(CPU, *SIZE).arguments(), recipe=(1, 128, 128), recipe_a=(1, 128))


def test_settings(torch, device):
    assert deep_gemm.get_pdl() is False
    assert deep_gemm.get_num_sms() >= 1
    deep_gemm.set_pdl(True), deep_gemm.set_num_sms(29), deep_gemm.set_constant_weights(True)
    with pytest.raises(InvalidArgumentError):
        deep_gemm.set_num_sms(-2)
    assert (deep_gemm.get_pdl(), deep_gemm.get_num_sms()) == (True, 29)
    product = Product(CPU, *SIZE)
    a, b, d, _ = torch_tensors(torch, device, product)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert_right(d, product)


def test_torch_tensors_whose_bits_are_not_their_values(torch):
    a, b, d, _ = torch_tensors(torch, CPU, Product(CPU, *SIZE))
    with pytest.raises(InvalidArgumentError, match="bias is a lazily negated view"):
        ferrogemm.gemm(a, b, d, bias=torch.ones(SIZE[1], dtype=torch.complex64).conj().imag)
    assert not ferrogemm.supports_gemm((a[0].view(torch.float8_e5m2), a[1]), b, d)


def test_torch_tensors_on_mixed_devices(torch, gpu):
    a, b, d, _ = torch_tensors(torch, gpu, Product(CPU, *SIZE))
    with pytest.raises(InvalidArgumentError, match=r"b\.scales is on the CPU, but the output is on GPU 0"):
        deep_gemm.fp8_gemm_nt(a, (b[0], b[1].cpu()), d)


def test_a_call_goes_to_the_current_stream_of_torch(torch, gpu):
    product, graph = Product(CPU, *SIZE), torch.cuda.CUDAGraph()
    a, b, d, _ = torch_tensors(torch, gpu, product)
    with torch.cuda.graph(graph):
        made_in_capture = torch.empty_like(d)
        deep_gemm.fp8_gemm_nt(a, b, made_in_capture)
    made_in_capture.zero_()
    graph.replay()
    assert_right(made_in_capture, product)
