"""Random layers as checkpoints store them: a `quantization_config`, and each matrix's tensors with its exact values."""

from typing import NamedTuple

import reference
import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Stored(NamedTuple):
    tensors: dict
    exact: torch.Tensor


def compressed(layout, tokens=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": tokens, "format": layout}
    return {"quant_method": "compressed-tensors", "format": layout, "ignore": [], "config_groups": {"group_0": group}}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": []}


def spread(scales, n, k):
    return scales.float().repeat_interleave(n // len(scales), 0).repeat_interleave(k // scales.shape[1], 1)


def fp8(n, k, rows, width, name="weight_scale", is_static=False):
    """With one scale, it is the same for every matrix of that K, since engines requantise any others that they join."""
    codes, scales = (torch.randn(n, k) * 64).to(torch.float8_e4m3fn), torch.ones(n // rows, k // width).float()
    scales = (scales if rows == n else scales.uniform_(0.3, 1.7)) / 32 / k**0.5
    tensors = {"weight": codes, name: scales.squeeze() if rows == n else scales}
    tensors |= {"input_scale": torch.tensor(0.02).float()} if is_static else {}
    return Stored(tensors, codes.float() * spread(scales, n, k))


def mxfp8(n, k):
    codes, exponents = (torch.randn(n, k) * 64).to(torch.float8_e4m3fn), torch.randint(-10, -7, (n, k // 32))
    tensors = {"weight": codes, "weight_scale": (exponents + 127).byte()}
    return Stored(tensors, codes.float() * spread(exponents.float().exp2(), n, k))


def mxfp4(n, k):
    codes, scales, exact = reference.matrix("mxfp4", n, k)
    return Stored({"weight_packed": codes, "weight_scale": scales}, exact)


def nvfp4(n, k, names, is_divisor):
    """The global scale is the same for gate and up, as quantisers make it."""
    codes, scales = torch.randint(256, (n, k // 2)).byte(), (torch.rand(n, k // 16) * 99 + 30).to(torch.float8_e4m3fn)
    factor = torch.tensor(0.008 / k**0.5).float()
    tensors = dict(zip(names, (codes, 1 / factor if is_divisor else factor, torch.tensor(1.0).float()), strict=False))
    return Stored(tensors | {"weight_scale": scales}, reference.e2m1(codes) * spread(scales, n, k) * factor)


def words(codes, bits, axis, order=slice(None)):
    grouped = codes.movedim(axis, -1).unflatten(-1, (-1, 32 // bits))[..., order]
    return (grouped << torch.arange(0, 32, bits)).sum(-1).int().movedim(-1, axis).contiguous()


def integers(n, k, layout, bits, size, has_zero_points=False):
    codes, middle = torch.randint(1 << bits, (n, k)), 1 << bits - 1
    scales = ((0.3 + torch.rand(n, k // size)) * 4 / middle / k**0.5).bfloat16()
    zeros = middle + torch.randint(-3, 4, scales.shape) * has_zero_points
    if layout == "awq":
        packed = {"qweight": words(codes.T, 4, 1, AWQ_ORDER), "qzeros": words(zeros.T, 4, 1, AWQ_ORDER)}
    elif layout == "gptq":
        packed = {"qweight": words(codes.T, bits, 0), "qzeros": words(zeros.T - 1, bits, 1)}
    else:
        packed = {"weight_packed": words(codes, bits, 1)}
        packed |= {"weight_zero_point": words(zeros, bits, 0)} if has_zero_points else {}
    packed |= {"weight_scale": scales} if "weight_packed" in packed else {"scales": scales.T.contiguous()}
    return Stored(packed, (codes - spread(zeros, n, k)) * spread(scales, n, k))


_FP8, _FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_GPTQ = {"quant_method": "gptq", "desc_act": False, "sym": True, "modules_in_block_to_quantize": ["proj", "experts"]}


def _packed(bits, size, has_zero_points=False):
    settings = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    config = compressed("pack-quantized", type="int", num_bits=bits, symmetric=not has_zero_points, **settings)
    return config, lambda n, k: integers(n, k, "packed", bits, size or k, has_zero_points), f"INT{bits}", "bf16"


#: The config, what makes a matrix, the format's name in the log, and the form whose limit of error holds.
FORMATS = {
    "channel": (
        compressed("float-quantized", _FP8 | {"strategy": "token", "dynamic": True}, **_FP8, strategy="channel"),
        lambda n, k: fp8(n, k, 1, k),
        "FP8",
        "fp8",
    ),
    "channel-a16": (
        compressed("float-quantized", **_FP8, strategy="channel"),
        lambda n, k: fp8(n, k, 1, k),
        "FP8",
        "bf16",
    ),
    "tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda n, k: fp8(n, k, n, k, is_static=True),
        "FP8",
        "fp8",
    ),
    "32x32": (
        reference.FP8_CONFIG | {"weight_block_size": [32, 32]},
        lambda n, k: fp8(n, k, 32, 32, "weight_scale_inv"),
        "block-FP8",
        "bf16",
    ),
    "mxfp8": (compressed("mxfp8-quantized", _FP8 | _MX | {"dynamic": True}, **_FP8, **_MX), mxfp8, "MXFP8", "bf16"),
    "mxfp4": (compressed("mxfp4-pack-quantized", **_FP4, **_MX), mxfp4, "MXFP4", "bf16"),
    "int4": _packed(4, 32),
    "int4-zero-points": _packed(4, 128, True),
    "int8": _packed(8, 64),
    "int8-channel": _packed(8, None),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", **_NVFP4),
        lambda n, k: nvfp4(n, k, ("weight_packed", "weight_global_scale"), True),
        "NVFP4",
        "bf16",
    ),
    "modelopt-nvfp4": (
        modelopt("NVFP4"),
        lambda n, k: nvfp4(n, k, ("weight", "weight_scale_2", "input_scale"), False),
        "NVFP4",
        "bf16",
    ),
    "gptq": (_GPTQ | {"bits": 4, "group_size": 64}, lambda n, k: integers(n, k, "gptq", 4, 64), "INT4", "bf16"),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True},
        lambda n, k: integers(n, k, "awq", 4, 64, True),
        "INT4",
        "bf16",
    ),
}


def new_expert(form, width=reference.WIDTH, inner=reference.INNER):
    shapes = {"w1": (inner, width), "w2": (width, inner), "w3": (inner, width)}
    with torch.device("cpu"):
        return {name: FORMATS[form][1](*shape) for name, shape in shapes.items()}
