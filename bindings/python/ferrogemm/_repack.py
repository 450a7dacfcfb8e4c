"""The one-time repack of weights."""

from typing import Any

from ._arrays import Tensor
from ._call import run
from ._context import Context
from ._errors import InvalidArgumentError
from ._options import DEFAULT_OPTIONS, Options
from ._packing import check_not_repacked, note_repacked
from ._tensors import DType, Operand, Packing, as_operand


def repack(
    weights: Any,
    output: Any,
    *,
    weight_only: bool = False,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Operand:
    """Writes the data of quantised `weights` into `output`, in the layout that is fastest to multiply.

    `output` has contiguous rows, and is shaped as the data, or for AWQ as `[N, K / 8]` words. It may be the data
    itself if that fits. Use the operand that this returns: nothing in the bytes tells the layouts apart, so store its
    `packing` with them. `weight_only` is as the products will have it: MXFP4 is rewritten only for FP8 tokens.
    """
    stored = as_operand(weights)
    data, packing = Tensor.of(stored.data), Packing.AWQ_V1 if stored.packing == Packing.AWQ else stored.packing
    if is_mxfp4(stored) and not weight_only and packing == Packing.PLAIN and data.shape[-1] % 32 == 0:
        return repack_fp4(stored, output, options=options, stream=stream, context=context)
    if isinstance(stored.data, Tensor) and not isinstance(output, Tensor):
        output = Tensor.of(output, data.dtype)
    repacked = stored._replace(data=output, packing=packing)
    source, output = (Operand(each.data, None, packing=each.packing) for each in (stored, repacked))
    run("fg_repack", locals() | {"input": source})
    return repacked


def is_mxfp4(weights: Operand) -> bool:
    if weights.scales is None or weights.global_scales is not None or weights.block_k == 16:
        return False
    return Tensor.of(weights.data).dtype is DType.E2M1 and Tensor.of(weights.scales).dtype is not DType.E4M3


def repack_fp4(
    weights: Any,
    output: Any,
    *,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Operand:
    """Writes the data of `weights`, an FP4 (data, scales) pair, into `output` in a layout that is faster to multiply.

    `output` is shaped as the data, and may be the data itself. Use the operand that this returns: nothing in the bytes
    tells the layouts apart, so store its `packing` with them.
    """
    if not isinstance(weights, Operand):
        if not isinstance(weights, (tuple, list)) or len(weights) != 2:
            raise InvalidArgumentError("weights must be a (data, scales) pair or a ferrogemm.Operand")
        weights = Operand(*weights)
    if weights.packing != Packing.PLAIN:
        raise InvalidArgumentError(f"weights has the packing {weights.packing!r}, but only plain ones can be repacked")
    check_not_repacked("weights", weights.data)
    run("fg_repack_fp4", locals() | {"input": weights.data})
    note_repacked(output)
    return Operand(*weights)._replace(data=output, packing=Packing.FP4_V1)
