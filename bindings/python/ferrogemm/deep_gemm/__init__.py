"""DeepGEMM's names, on ferrogemm. They take CUDA or CPU tensors. Importing this touches no GPU."""

from . import locality_domain, utils
from ._dense import fp8_gemm_nt
from ._grouped import m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
from ._settings import get_num_sms, get_pdl, set_constant_weights, set_num_sms, set_pdl
from .utils import *  # noqa: F403

fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "get_num_sms",
    "get_pdl",
    "locality_domain",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_constant_weights",
    "set_num_sms",
    "set_pdl",
    "utils",
]
__all__ += utils.__all__
