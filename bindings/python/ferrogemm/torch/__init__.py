"""PyTorch operators that allocate their results and pass `torch.compile(fullgraph=True)`, and an FP8 `Linear`."""

from ._functions import choose_experts, gemm, grouped_gemm, linear, masked_gemm, mlp, moe, quantize
from ._training import Linear

__all__ = ["Linear", "choose_experts", "gemm", "grouped_gemm", "linear", "masked_gemm", "mlp", "moe", "quantize"]
