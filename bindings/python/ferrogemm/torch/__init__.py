"""PyTorch operators that allocate their results and pass `torch.compile(fullgraph=True)`, and FP8 training."""

from torch import distributed

from ._convert import convert
from ._experts import Experts
from ._functions import choose_experts, gemm, grouped_gemm, linear, masked_gemm, mlp, moe, quantize
from ._training import Linear

if distributed.is_available():
    from . import _sharding  # noqa: F401 (it registers rules)

__all__ = [
    "Experts",
    "Linear",
    "choose_experts",
    "convert",
    "gemm",
    "grouped_gemm",
    "linear",
    "masked_gemm",
    "mlp",
    "moe",
    "quantize",
]
