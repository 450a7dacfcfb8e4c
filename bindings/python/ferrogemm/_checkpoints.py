"""Describes a layer's quantised weights as checkpoints store them. Nothing is copied."""

import math
from collections.abc import Mapping
from typing import Any

from ._arrays import Tensor, type_name_of
from ._errors import InvalidArgumentError, UnsupportedError
from ._tensors import WHOLE, DType, Operand, Packing

_WORDS = {4: DType.U4X8, 8: DType.U8X4}


def from_checkpoint(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Operand:
    """The weights of one layer, or of stacked experts, as `b` of a product.

    `tensors` are the layer's torch or NumPy arrays, by the last part of their names, such as "weight_scale". `config`
    is the `quantization_config` of config.json; with several `config_groups`, leave only the layer's own in it.
    """
    readers = {"fp8": _block_fp8, "mxfp4": _mxfp4, "awq": _awq, "gptq": _gptq}
    readers |= {"compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
    if (method := config.get("quant_method")) not in readers:
        raise UnsupportedError(f"quant_method is {method!r}, but the methods known are {', '.join(readers)}")
    try:
        return readers[method](tensors, config)
    except KeyError as error:
        raise InvalidArgumentError(
            f"{method} weights need {error}, which neither the tensors nor the config has"
        ) from None


def _refuse_unless(is_read: bool, layout: str) -> None:
    if not is_read:
        raise UnsupportedError(f"ferrogemm does not read {layout}")


def _check_order(groups: Any, size: int, may_be_reordered: bool) -> None:
    """`groups` has the group of each column, if that is stored."""
    columns = [] if groups is None or 0 in groups.shape else groups.reshape(-1, groups.shape[-1]).tolist()
    is_in_order = all(each == [column // size for column in range(len(each))] for each in columns)
    _refuse_unless(
        is_in_order if columns else not may_be_reordered, "reordered groups (desc_act, or actorder by group)"
    )


def _words(array: Any, bits: int) -> Any:
    _refuse_unless(bits in _WORDS, f"{bits}-bit integers")
    return None if array is None else Tensor.of(array, _WORDS[bits])


def _for_each_matrix(numbers: Any, data: Any, axes: int = 2) -> Any:
    """One number or one for each row, with that many axes after any of experts."""
    front, rows, shape = tuple(data.shape[:-2]), data.shape[-2], tuple(numbers.shape)
    if math.prod(shape) == 1:
        numbers = numbers.reshape(1)[[0] * math.prod(front)]
    elif shape not in [(*front, *each) for each in [(), (1,), (1, 1), (rows,), (rows, 1)]]:
        raise InvalidArgumentError(
            f"the scales are {list(shape)}, but the config has one for each matrix or row of {list(data.shape)}"
        )
    return numbers.reshape(*front, -1, *[1] * (axes - 1))


def _by_rows_or_whole(data: Any, scales: Any) -> Operand:
    scales = _for_each_matrix(scales, data)
    return Operand(data, scales, WHOLE if scales.shape[-2] == 1 else 1, WHOLE)


def _fp4(data: Any, scales: Any, global_scales: Any = None) -> Operand:
    factors = None if global_scales is None else _for_each_matrix(global_scales, data, 1)
    return Operand(Tensor.of(data, DType.E2M1), scales, global_scales=factors)


def _block_fp8(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Operand:
    data, scales = tensors["weight"], tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    if type_name_of(data) == "int8" or config.get("store_dtype") == "mxfp4":
        return _fp4(data, scales)
    block = config.get("weight_block_size")
    return Operand(data, scales, *block) if block else _by_rows_or_whole(data, scales)


def _mxfp4(tensors: Mapping[str, Any], _: Mapping[str, Any]) -> Operand:
    """gpt-oss has an axis for the 16 bytes that share a scale."""
    blocks = tensors["blocks"]
    return _fp4(blocks.reshape(*blocks.shape[:-2], -1), tensors["scales"])


def _transposed_words(tensors: Mapping[str, Any], config: Mapping[str, Any], packing: Packing) -> Operand:
    data, scales, zero_points = (tensors[name].swapaxes(-1, -2) for name in ("qweight", "scales", "qzeros"))
    bits, size = config["bits"], WHOLE if config["group_size"] == -1 else config["group_size"]
    _check_order(tensors.get("g_idx"), size, bool(config.get("desc_act")) and size != WHOLE)
    return Operand(_words(data, bits), scales, 1, size, packing, _words(zero_points, bits))


def _awq(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Operand:
    # AutoAWQ's own file of settings has other names.
    config = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size"), **config}
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    _refuse_unless(version == "gemm" and config["bits"] == 4, f"AWQ's {version} layout with {config['bits']} bits")
    return _transposed_words(tensors, config, Packing.AWQ)


def _gptq(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Operand:
    layout = (
        "marlin"
        if config.get("is_marlin_format")
        else config.get("checkpoint_format") or config.get("format") or "gptq"
    )
    _refuse_unless(layout in ("gptq", "gptq_v2"), f"GPTQ's {layout} layout")
    return _transposed_words(tensors, config, Packing.GPTQ if layout == "gptq" else Packing.PLAIN)


def _modelopt(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Operand:
    algorithm, data, scales = config["quant_algo"], tensors["weight"], tensors["weight_scale"]
    _refuse_unless("pre_quant_scale" not in tensors, "weights whose tokens need a pre_quant_scale")
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return _fp4(data, scales, tensors["weight_scale_2"])
    _refuse_unless(algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), f"ModelOpt's {algorithm}")
    return _by_rows_or_whole(data, scales)


def _compressed_tensors(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Operand:
    if len(groups := list(config["config_groups"].values())) != 1:
        raise InvalidArgumentError(f"config has {len(groups)} config_groups, but must have the layer's alone")
    _refuse_unless(not config.get("transform_config"), "weights whose tokens need a transform")
    scheme, scales, layout = groups[0]["weights"], tensors["weight_scale"], groups[0].get("format") or config["format"]
    if layout in ("nvfp4-pack-quantized", "mxfp4-pack-quantized"):
        # This one divides.
        factors = 1 / tensors["weight_global_scale"] if layout.startswith("nvfp4") else None
        return _fp4(tensors["weight_packed"], scales, factors)
    known = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"
    _refuse_unless(layout in known, f"compressed-tensors' {layout}")
    is_packed, is_integer = layout == "pack-quantized", scheme["type"] == "int"
    data = tensors["weight_packed" if is_packed else "weight"]
    _refuse_unless(is_packed or scheme.get("symmetric", True), "zero points of weights that are not packed")
    block = {"group": (1, scheme.get("group_size")), "block": scheme.get("block_structure")}.get(scheme["strategy"])
    sides = block.split("x") if isinstance(block, str) else block
    weights = Operand(data, scales, int(sides[0]), int(sides[1])) if sides else _by_rows_or_whole(data, scales)
    _check_order(
        tensors.get("weight_g_idx"),
        weights.block_k,
        str(scheme.get("actorder")).lower() in ("group", "dynamic", "true"),
    )
    if not is_packed:
        return weights._replace(data=Tensor.of(data, DType.I8)) if is_integer else weights
    zero_points = None if scheme.get("symmetric", True) else tensors["weight_zero_point"]
    return weights._replace(data=_words(data, scheme["num_bits"]), zero_points=_words(zero_points, scheme["num_bits"]))
