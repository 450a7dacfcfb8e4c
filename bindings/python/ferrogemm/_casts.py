"""Quantising, its inverse, and converting scales. The caller owns the outputs."""

import ctypes
from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._errors import InvalidArgumentError
from ._library import library
from ._options import DEFAULT_OPTIONS, Options
from ._packing import Call, operand_names, pack_counts, pack_layout, pack_operand, pack_tensor

_OUTPUT, _INPUT = operand_names("output"), operand_names("input")


def quantize(
    values: Any,
    output: Output,
    *,
    power_of_two_scales: bool = False,
    least_magnitude: float = 0.0,
    scale_by_reciprocal: bool = False,
    sizes: Any = None,
    ends: Any = None,
    offsets: Any = None,
    alignment: int = 0,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Quantises `values` [rows, K] into `output`, and returns that.

    `output` is a (data, scales) pair, or an `Operand` with any block. The data is E4M3, by default in 1x128 blocks, or
    int8 that holds two E2M1 codes a byte, in 1x32. UE8M0 scales are always powers of two. `least_magnitude` and
    `scale_by_reciprocal`, which ferrogemm.h describes, serve to match another quantiser's bits.

    With a layout as for `k_grouped_gemm`, each of the G groups gets 1x128 blocks of E4M3 of its own. The scales are
    then [rows, ceil(K / 128) + G].
    """
    if not isinstance(output, (tuple, list)) or len(output) < 2:
        raise InvalidArgumentError("output must be a (data, scales) pair or a ferrogemm.Operand")
    call = Call(stream, {"output.data": output[0], "output.scales": output[1]})
    has_groups = not (sizes is ends is offsets is None)
    fields = (
        pack_tensor("values", values, call) + pack_operand(_OUTPUT, output, call),
        pack_counts(power_of_two=bool(power_of_two_scales), reserved=0),
        bytes(ctypes.c_float(least_magnitude)) + pack_counts(scale_by_reciprocal=bool(scale_by_reciprocal)),
        pack_layout(call, None, ends, offsets, sizes) + pack_counts(alignment=alignment) if has_groups else b"",
    )
    run("fg_quantize", call, context, options, *fields)
    return output


explain_quantize = explaining(quantize)


def dequantize(
    input: Any,
    values: Output,
    *,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes codes times scales into `values`, and returns that. `input` is as the output of `quantize`."""
    call = Call(stream, {"values": values})
    run("fg_dequantize", call, context, options, pack_operand(_INPUT, input, call), pack_tensor("values", values, call))
    return values


def convert_scales(
    input: Any,
    output: Output,
    *,
    repeat_rows: int = 1,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Copies scales into the type and layout of `output`, each row `repeat_rows` times, and returns `output`.

    In UE8M0, a value that is neither zero nor a power of two becomes NaN.
    """
    call = Call(stream, {"output": output})
    tensors = pack_tensor("input", input, call) + pack_tensor("output", output, call)
    run("fg_convert_scales", call, context, options, tensors, pack_counts(repeat_rows=repeat_rows, reserved=0))
    return output


def tma_aligned_size(extent: int, element_bytes: int) -> int:
    """The smallest extent from `extent` up whose elements fill a multiple of 16 bytes."""
    size = library.fg_tma_aligned_size(extent, element_bytes) if abs(extent) < 2**63 and 0 < element_bytes <= 16 else -1
    if size < 0:
        raise InvalidArgumentError(f"there is no aligned size for {extent} elements of {element_bytes} bytes")
    return int(size)
