"""The one-time repack of FP4 weights."""

from typing import Any

from ._call import run
from ._context import Context
from ._errors import InvalidArgumentError
from ._options import DEFAULT_OPTIONS, Options
from ._packing import check_not_repacked, note_repacked
from ._tensors import Operand, Packing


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
