"""Each layout of weights against its makers' own code. FERROGEMM_TEST_MAKERS names the folder that has some of them."""

import importlib
import os
import sys
import types
from pathlib import Path

import pytest

import ferrogemm
from ferrogemm import InvalidArgumentError, UnsupportedError, from_checkpoint

torch = pytest.importorskip("torch")
N, K = 96, 384


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(N, K) * torch.logspace(-2, 0, N)[:, None] + 0.1 * torch.logspace(-2, 0, N)[:, None]


@pytest.fixture
def makers(monkeypatch):
    """Imports a module of theirs. The packages named go without their `__init__`, which imports whole models."""
    folder = Path(os.environ.get("FERROGEMM_TEST_MAKERS") or pytest.skip("FERROGEMM_TEST_MAKERS is not set"))
    monkeypatch.syspath_prepend(folder)

    def load(name, *bare):
        for package in bare:
            monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
            sys.modules[package].__path__ = [str(folder.joinpath(*package.split(".")))]
        return importlib.import_module(name)

    return load


def assert_reads(tensors, config, expected, original, rounding=1e-6):
    """Alone, and as the second of two experts. The makers' values may be rounded to 16 bits."""
    assert (expected - original).norm() < 0.2 * original.norm()
    operand = from_checkpoint(tensors, config)
    found = ferrogemm.dequantize(operand, torch.empty(expected.shape))
    torch.testing.assert_close(found, expected.float(), rtol=rounding, atol=0)

    stacked = {
        name: torch.stack([each if name.endswith("g_idx") else torch.zeros_like(each), each])
        for name, each in tensors.items()
    }
    x, y = torch.randn(3, found.shape[1]).bfloat16(), torch.empty(3, 1, len(found))
    ferrogemm.linear(x, from_checkpoint(stacked, config), y, ids=torch.ones(3, 1).long(), weight_only=True)
    torch.testing.assert_close(y[:, 0], x.float() @ found.T, rtol=1e-5, atol=1e-4)


def compressed(weight, layout, **settings):
    """By a preset of compressed-tensors, with changes to its weights: the tensors, the config and their values."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    helpers, compressors = map(
        importlib.import_module, ("compressed_tensors.quantization.utils", "compressed_tensors.compressors")
    )
    scheme = quantization.preset_name_to_scheme(settings.pop("preset"), ["Linear"])
    scheme.weights = arguments = quantization.QuantizationArgs(**scheme.weights.model_dump() | settings)
    block = arguments.block_structure or {"tensor": (N, K), "channel": (1, K)}.get(
        arguments.strategy, (1, arguments.group_size)
    )
    blocks = weight.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    low, high = (
        each.reshape(1) if arguments.strategy == "tensor" else each
        for each in (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
    scale, zero_point = helpers.calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    compressor = compressors.BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero_point}, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=layout).model_dump(mode="json")
    return tensors, config, compressor.decompress(tensors, scheme)["weight"]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("float-quantized", {"preset": "FP8"}),
        ("float-quantized", {"preset": "FP8_DYNAMIC"}),
        ("float-quantized", {"preset": "FP8_BLOCK", "block_structure": [32, 64]}),
        ("mxfp8-quantized", {"preset": "MXFP8"}),
        ("int-quantized", {"preset": "W8A8"}),
        ("pack-quantized", {"preset": "W8A16", "strategy": "channel", "group_size": None}),
        *(
            ("pack-quantized", {"preset": preset, "group_size": size})
            for preset in ("W4A16", "W4A16_ASYM")
            for size in (32, 64, 128)
        ),
        ("pack-quantized", {"preset": "W4A16_ASYM", "num_bits": 8}),
        ("nvfp4-pack-quantized", {"preset": "NVFP4A16"}),
        ("mxfp4-pack-quantized", {"preset": "MXFP4A16"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(map(str, each.values())),
)
def test_compressed_tensors(weight, layout, settings):
    assert_reads(*compressed(weight, layout, **settings), weight, 2**-7 if layout.startswith("nvfp4") else 1e-6)


def scales_and_zeros(weight, size, bits=4):
    groups = weight.unflatten(1, (-1, size))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 3)).half().float()
    return scales, (-groups.amin(2) / scales).round().clamp(0, 2**bits - 3) + 1


def as_layer(weight):
    layer = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = weight
    return layer


@pytest.mark.parametrize("size", [32, 64, 128])
def test_awq(weight, makers, size):
    gemm = makers("awq.modules.linear.gemm", "awq", "awq.modules.linear")
    scales, zeros = (each.T.contiguous() for each in scales_and_zeros(weight, size))
    layer = gemm.WQLinear_GEMM.from_linear(as_layer(weight), 4, size, scales=scales, zeros=zeros)
    expected = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).T
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm", "zero_point": True}
    assert_reads(layer.state_dict(), config, expected, weight)


@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, 128), (4, -1), (8, 64)])
def test_gptq(weight, makers, bits, size):
    kind = makers("auto_gptq.nn_modules.qlinear.qlinear_cuda_old", "auto_gptq", "auto_gptq.nn_modules").QuantLinear
    layer = kind(bits, size, K, N, bias=False, weight_dtype=torch.float32)
    layer.pack(as_layer(weight), *scales_and_zeros(weight, layer.group_size, bits), None)
    config, tensors = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": False}, layer.state_dict()
    assert_reads(tensors, config, layer(torch.eye(K)).T, weight)
    # GPTQModel converts to its second format by this sum.
    second = tensors | {"qzeros": tensors["qzeros"] + {4: 0x11111111, 8: 0x01010101}[bits]}
    assert_reads(second, config | {"checkpoint_format": "gptq_v2"}, layer(torch.eye(K)).T, weight)


def test_modelopt(weight, makers):
    kinds = makers("modelopt.torch.quantization.qtensor")
    codes, scales, whole = kinds.NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    expected = codes.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
    assert_reads(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, expected, weight, 0)
    codes, scale = kinds.FP8QTensor.quantize(weight)
    tensors = {"weight": codes._quantized_data, "weight_scale": scale}
    assert_reads(tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}, codes.dequantize(scale=scale), weight, 0)


def test_gpt_oss_as_transformers_reads_it():
    theirs = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = (
        torch.randint(256, (2, N, 90, 16), dtype=torch.uint8),
        torch.randint(120, 130, (2, N, 90), dtype=torch.uint8),
    )
    operand = from_checkpoint({"blocks": blocks.numpy(), "scales": scales.numpy()}, {"quant_method": "mxfp4"})
    found = ferrogemm.dequantize(operand, torch.empty(2, N, 2880))
    assert torch.equal(found, theirs.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)


def test_block_fp8_as_transformers_writes_it(weight):
    theirs, transformers = map(pytest.importorskip, ("transformers.integrations.finegrained_fp8", "transformers"))
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantizer = types.SimpleNamespace(quantization_config=config)
    saved = theirs.Fp8Quantize(quantizer).convert({"layer.weight": [weight]})
    tensors = {name.removeprefix("layer."): each for name, each in saved.items()}
    expected = tensors["weight"].float() * torch.kron(tensors["weight_scale_inv"], torch.ones(32, 64))
    assert_reads(tensors, config.to_dict(), expected, weight)


def test_a_layout_that_is_not_read_is_named():
    words, gptq = torch.zeros(8, 8, dtype=torch.int32), {"quant_method": "gptq", "bits": 4, "group_size": 32}
    tensors = {"qweight": words, "qzeros": words[:2, :1], "scales": torch.ones(2, 8), "g_idx": torch.arange(64) // 32}
    scheme = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    reordered = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"": {"weights": scheme}},
    }
    assert from_checkpoint(tensors | {"g_idx": torch.empty(0)}, gptq).block_k == 32
    assert from_checkpoint(tensors, {"quant_method": "awq", "w_bit": 4, "q_group_size": 32}).block_k == 32
    assert from_checkpoint(tensors, gptq | {"desc_act": True}).block_k == 32
    for changed, config, message in [
        ({"g_idx": torch.arange(64) % 2}, gptq, "reordered groups"),
        ({"g_idx": None}, gptq | {"desc_act": True}, "reordered groups"),
        ({"weight_packed": words, "weight_scale": words}, reordered, "reordered groups"),
        ({}, gptq | {"bits": 3}, "3-bit integers"),
        ({}, gptq | {"checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        ({}, gptq | {"quant_method": "awq", "version": "GEMV"}, "AWQ's gemv layout"),
        ({}, {"quant_method": "bitsandbytes"}, "'bitsandbytes', but the methods known"),
        ({"weight": 0, "weight_scale": 0}, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            from_checkpoint(tensors | changed, config)
    with pytest.raises(InvalidArgumentError, match="need 'qweight'"):
        from_checkpoint({}, gptq)


def test_scales_are_not_taken_for_others_of_the_same_count():
    data = torch.ones(2, 256, 16384).to(torch.float8_e4m3fn)
    with pytest.raises(InvalidArgumentError, match="one for each matrix or row"):
        from_checkpoint({"weight": data[0], "weight_scale": torch.ones(2, 128)}, {"quant_method": "fp8"})
    shared = from_checkpoint({"weight": data[..., :32], "weight_scale": torch.tensor(3.0)}, {"quant_method": "fp8"})
    assert (ferrogemm.dequantize(shared, torch.empty(2, 256, 32)) == 3).all()
