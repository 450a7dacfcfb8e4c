"""Quantising, its inverse, and converting scales. The caller owns the outputs."""

from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._errors import InvalidArgumentError
from ._library import library
from ._options import DEFAULT_OPTIONS, Options
from ._packing import one_layout

_NO_LAYOUT = {"layout": None, "layout_kind": 0}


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
    groups = _NO_LAYOUT if sizes is ends is offsets is None else one_layout(None, ends, offsets, sizes)
    run("fg_quantize", locals() | groups)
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
    run("fg_dequantize", locals())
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
    run("fg_convert_scales", locals())
    return output


def tma_aligned_size(extent: int, element_bytes: int) -> int:
    """The smallest extent from `extent` up whose elements fill a multiple of 16 bytes."""
    size = library.fg_tma_aligned_size(extent, element_bytes) if abs(extent) < 2**63 and 0 < element_bytes <= 16 else -1
    if size < 0:
        raise InvalidArgumentError(f"there is no aligned size for {extent} elements of {element_bytes} bytes")
    return int(size)
