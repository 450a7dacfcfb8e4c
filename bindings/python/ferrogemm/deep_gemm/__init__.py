"""DeepGEMM's names, on ferrogemm. They take CUDA or CPU tensors. Importing this touches no GPU."""

from ._dense import fp8_gemm_nt
from ._settings import get_num_sms, get_pdl, set_constant_weights, set_num_sms, set_pdl

__all__ = ["fp8_gemm_nt", "get_num_sms", "get_pdl", "set_constant_weights", "set_num_sms", "set_pdl"]
