"""A linear layer that trains in FP8, with the scale blocks of DeepSeek-V3."""

from typing import Any

import torch

from .._options import DEFAULT_OPTIONS
from .._tensors import Operand
from ._functions import as_rows, autocast, gemm, quantize
from ._operator import refuse_second_derivative
from ._pieces import option_pieces
from ._stages import BLOCK, data_gradient, trained_linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters, whose forward, data-gradient and weight-gradient products are FP8.

    The parameters keep their type, and are quantised at each call. The output has the input's type, or autocast's.
    """

    def forward(self, input: Any) -> Any:
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        return _Product.apply(as_rows(autocast(input)), self.weight, self.bias, learns).view(
            *input.shape[:-1], self.out_features
        )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, learns: bool) -> Any:
        ctx.bias_type = None if bias is None else bias.dtype
        # In FP8, the tokens take half the memory until the backward pass.
        ctx.save_for_backward(weight, *(_along_tokens(x)[:2] if learns else ()))
        return trained_linear(x, weight, bias, *option_pieces(DEFAULT_OPTIONS))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any, Any, None]:
        refuse_second_derivative()
        weight, *tokens = ctx.saved_tensors
        of_x, of_weight, of_bias = None, None, None
        if ctx.needs_input_grad[0]:
            of_x = data_gradient(gradient.dtype, gradient, None, weight, True, *option_pieces(DEFAULT_OPTIONS))
        if ctx.needs_input_grad[1]:
            of_weight = gemm(_along_tokens(gradient), Operand(tokens[0], tokens[1], 1, BLOCK), dtype=weight.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0, dtype=ctx.bias_type)
        return of_x, of_weight, of_bias, None


def _along_tokens(rows: Any) -> Operand:
    """The transpose, with a scale for each 128 tokens of a channel: the weight gradient sums over tokens."""
    data, scales = quantize(rows, (BLOCK, 1))[:2]
    return Operand(data.T, scales.T, 1, BLOCK)
