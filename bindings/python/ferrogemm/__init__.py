"""Block-scaled FP8, FP4 and 16-bit matrix products for LLM engines. Importing this touches no GPU."""

from ._abi import Activation, Scoring
from ._arrays import Tensor
from ._casts import convert_scales, dequantize, explain_quantize, quantize, tma_aligned_size
from ._checkpoints import from_checkpoint
from ._context import Context, ContextInfo, device_count, device_info, kernel_names
from ._errors import (
    DriverError,
    Error,
    InternalError,
    InvalidArgumentError,
    NoDeviceError,
    UnsupportedError,
    WorkspaceError,
)
from ._hyper_connection import explain_hyper_connection, hyper_connection
from ._indexer import (
    explain_indexer_logits,
    explain_paged_indexer_logits,
    indexer_logits,
    indexer_schedule,
    paged_indexer_logits,
)
from ._library import version as _version
from ._moe import explain_mlp, explain_moe, mlp, moe
from ._moe_stages import (
    activate,
    activate_backward,
    choose_experts,
    explain_choose_experts,
    explain_moe_gate_up,
    moe_combine,
    moe_gate_up,
    moe_gather,
    moe_route,
)
from ._options import Explanation, Options, Router, Swiglu
from ._prenorm import explain_prenorm_gemm, prenorm_gemm
from ._products import (
    explain_gemm,
    explain_grouped_gemm,
    explain_k_grouped_gemm,
    explain_linear,
    explain_masked_gemm,
    gemm,
    grouped_gemm,
    k_grouped_gemm,
    linear,
    masked_gemm,
    supports_gemm,
)
from ._repack import repack, repack_fp4
from ._tensors import CPU, WHOLE, DType, Operand, Packing

__version__ = _version()

__all__ = [
    "CPU",
    "WHOLE",
    "Activation",
    "Context",
    "ContextInfo",
    "DType",
    "DriverError",
    "Error",
    "Explanation",
    "InternalError",
    "InvalidArgumentError",
    "NoDeviceError",
    "Operand",
    "Options",
    "Packing",
    "Router",
    "Scoring",
    "Swiglu",
    "Tensor",
    "UnsupportedError",
    "WorkspaceError",
    "activate",
    "activate_backward",
    "choose_experts",
    "convert_scales",
    "dequantize",
    "device_count",
    "device_info",
    "explain_choose_experts",
    "explain_gemm",
    "explain_grouped_gemm",
    "explain_hyper_connection",
    "explain_indexer_logits",
    "explain_k_grouped_gemm",
    "explain_linear",
    "explain_masked_gemm",
    "explain_mlp",
    "explain_moe",
    "explain_moe_gate_up",
    "explain_paged_indexer_logits",
    "explain_prenorm_gemm",
    "explain_quantize",
    "from_checkpoint",
    "gemm",
    "grouped_gemm",
    "hyper_connection",
    "indexer_logits",
    "indexer_schedule",
    "k_grouped_gemm",
    "kernel_names",
    "linear",
    "masked_gemm",
    "mlp",
    "moe",
    "moe_combine",
    "moe_gate_up",
    "moe_gather",
    "moe_route",
    "paged_indexer_logits",
    "prenorm_gemm",
    "quantize",
    "repack",
    "repack_fp4",
    "supports_gemm",
    "tma_aligned_size",
]
