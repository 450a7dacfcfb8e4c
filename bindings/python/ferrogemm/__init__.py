"""Block-scaled FP8 matrix products for LLM engines. Importing this touches no GPU."""

from ._casts import convert_scales, dequantize, explain_quantize, quantize, tma_aligned_size
from ._context import Context, ContextInfo, device_count, device_info, kernel_names
from ._errors import (
    DriverError,
    Error,
    InternalError,
    InvalidArgumentError,
    NoDeviceError,
    UnsupportedError,
)
from ._gemm import explain_gemm, gemm, supports_gemm
from ._grouped import explain_grouped_gemm, explain_masked_gemm, grouped_gemm, masked_gemm
from ._library import version as _version
from ._options import Explanation, Options
from ._tensors import CPU, DType, Operand, Tensor

__version__ = _version()

__all__ = [
    "CPU",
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
    "Tensor",
    "UnsupportedError",
    "convert_scales",
    "dequantize",
    "device_count",
    "device_info",
    "explain_gemm",
    "explain_grouped_gemm",
    "explain_masked_gemm",
    "explain_quantize",
    "gemm",
    "grouped_gemm",
    "kernel_names",
    "masked_gemm",
    "quantize",
    "supports_gemm",
    "tma_aligned_size",
]
