"""A linear layer that trains in FP8, with the scale blocks of DeepSeek-V3. Pickles of a `Linear` name this module."""

from typing import Any

import torch

import ferrogemm

from .._options import DEFAULT_OPTIONS, Options
from .._tensors import Operand
from ._functions import as_rows, autocast, gemm, quantize
from ._operator import Backward, operator
from ._pieces import option_pieces
from ._stages import BLOCK, data_gradient, new_codes


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters, whose forward, data-gradient and weight-gradient products are FP8.

    The parameters keep their type, and are quantised at each call. The output has the input's type, or autocast's.
    """

    def forward(self, input: Any) -> Any:
        rows, learns = as_rows(autocast(input)), torch.is_grad_enabled() and self.weight.requires_grad
        # In FP8, the tokens take half the memory until the backward pass.
        kept = _along_tokens(rows.detach()) if learns else (None, None)
        output = trained_linear(rows, self.weight, self.bias, *kept, *option_pieces(DEFAULT_OPTIONS))
        return output.view(*input.shape[:-1], self.out_features)


def _along_tokens(rows: Any) -> tuple[Any, Any]:
    """With a scale for each 128 tokens of a channel: the weight gradient sums over tokens."""
    return quantize(rows, (BLOCK, 1))[:2]


def _gradients(gradient: Any, given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    weights, found = given["weights"], {}
    if "rows" in wanted:
        found["rows"] = data_gradient(gradient.dtype, gradient, weights, given["options"], None)
    if "weights" in wanted and given["kept"] is not None:
        pairs = _along_tokens(gradient), (given["kept"], given["kept_scales"])
        found["weights"] = gemm(*(Operand(data.T, scales.T, 1, BLOCK) for data, scales in pairs), dtype=weights.dtype)
    if "bias" in wanted:
        found["bias"] = gradient.sum(0, dtype=torch.float32)
    return found


@operator(
    "Tensor rows, Tensor weights, Tensor? bias, Tensor? kept, Tensor? kept_scales",
    lambda rows, weights, *_: rows.new_empty((rows.shape[0], weights.shape[0])),
    backward=Backward(_gradients, unread=("rows", "bias")),
)
def trained_linear(d: Any, options: Options, rows: Any, weights: Any, bias: Any, *_kept: Any) -> None:
    codes = ferrogemm.quantize(weights, new_codes(weights, BLOCK, BLOCK), options=options)
    ferrogemm.linear(rows, codes, d, bias=bias, options=options)
