"""DeepGEMM's names, on ferrogemm. They take CUDA or CPU tensors. Importing this touches no GPU."""

from .. import __version__
from . import epilogue, locality_domain, testing, utils
from ._attention import fp8_mqa_logits, fp8_paged_mqa_logits, get_mqa_logits_metadata, get_paged_mqa_logits_metadata
from ._cublaslt import (
    batched_symm,
    batched_syrk,
    cublaslt_gemm_nn,
    cublaslt_gemm_nt,
    cublaslt_gemm_tn,
    cublaslt_gemm_tt,
)
from ._dense import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_nt_skip_head_mid,
    fp8_gemm_tn,
    fp8_gemm_tt,
)
from ._einsum import einsum, fp8_einsum, tf32_hc_prenorm_gemm
from ._grouped import (
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from ._k_grouped import (
    k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp4_gemm_nt_contiguous,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
)
from ._mega_gate import bf16_mega_gate
from ._mega_mhc import mega_mhc
from ._mega_moe import (
    SymmBuffer,
    bf16_mega_moe,
    fp8_fp4_mega_moe,
    fp8_mega_moe,
    get_block_m_for_mega_moe,
    get_symm_buffer_for_mega_moe,
    mega_moe_pre_dispatch_sm90,
)
from ._mega_weights import (
    clamp_fp4_exponent_span_for_sm90_mega_moe,
    relayout_fp4_weights_for_sm90_mega_moe,
    requantize_fp8_weights_for_sm90_mega_moe,
    transform_fp4_sf_for_sm90_mega_moe,
    transform_fp8_block_sf_for_sm90_mega_moe,
    transform_weights_for_mega_moe,
)
from ._not_offered import refuse as __getattr__
from ._settings import (
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_constant_weights,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
    shutdown,
    use_deterministic_algorithms,
)
from ._sparse_attention import (
    fp8_fp4_paged_sparse_mqa_logits,
    fp8_fp4_sparse_mqa_logits,
    get_paged_sparse_mqa_logits_metadata,
    get_sparse_mqa_logits_metadata,
)
from .locality_domain import (
    destroy_localizer,
    get_num_locality_domains,
    is_localization_available,
    is_localized,
    localize,
)
from .utils import *  # noqa: F403

# The same functions under other versions' names.
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt
fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits = fp8_mqa_logits, fp8_paged_mqa_logits
# SGLang calls these for BF16 logits.
fp8_fp4_mqa_logits_legacy, get_mqa_logits_metadata_legacy = fp8_mqa_logits, get_mqa_logits_metadata

__all__ = [name for name in dir() if not name.startswith("_")]
