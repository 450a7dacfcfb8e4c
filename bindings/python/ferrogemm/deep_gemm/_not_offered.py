"""DeepGEMM's names that ferrogemm does not offer."""

from typing import NoReturn

from .._errors import UnsupportedError

_REASONS = {
    "it takes FP4 activations, which need Blackwell": (
        "cublaslt_nvfp4_gemm_nt",
        "fp4_gemm_nt",
        "k_grouped_fp4_gemm_nt_contiguous",
        "m_grouped_fp4_gemm_nt_contiguous",
        "m_grouped_fp4_gemm_nt_masked",
    ),
    "DeepGEMM has it only on Blackwell": (
        "fp8_fp4_paged_sparse_mqa_logits",
        "fp8_fp4_sparse_mqa_logits",
        "get_paged_sparse_mqa_logits_metadata",
        "get_sparse_mqa_logits_metadata",
        "mega_mhc",
        "experimental",
    ),
    "it is a form of Mega MoE that ferrogemm lacks": (
        "FP4SymmBuffer",
        "FP8_FP4_MEGA_MOE_ACTIVATIONS",
        "MegaMoEInferenceSymmetricBuffer",
        "NVFP4SymmBuffer",
        "SymmetricBuffer",
        "bf16_mega_moe_inference",
        "clamp_fp4_exponent_span_for_sm90_mega_moe",
        "fp4_fp4_mega_moe",
        "fp8_fp4_mega_moe_inference",
        "get_block_m_for_mega_moe",
        "get_block_m_for_mega_moe_inference",
        "get_block_m_for_nvfp4_mega_moe",
        "get_symm_buffer_for_mega_moe_inference",
        "mega_moe",
        "nvfp4_mega_moe",
        "relayout_fp4_weights_for_sm90_mega_moe",
        "requantize_fp8_weights_for_sm90_mega_moe",
        "transform_fp4_sf_for_sm90_mega_moe",
        "transform_fp8_block_sf_for_sm90_mega_moe",
        "transform_weights_for_mega_moe_inference",
    ),
    "it holds Triton kernels for the A100, which the ordinary names serve here": ("legacy",),
    "no memory is placed in the halves of a GPU": (
        "get_balanced_sm_locality_domains",
        "get_granularity",
        "get_sm_locality_domains",
    ),
}


class _NotOfferedError(UnsupportedError, AttributeError):
    """Engines choose their kernels by `hasattr` and `getattr`, to which such a name must look absent."""


def refuse(name: str) -> NoReturn:
    for reason, names in _REASONS.items():
        if name in names:
            raise _NotOfferedError(f"{name} is not offered: {reason}")
    raise AttributeError(f"module 'deep_gemm' has no attribute {name!r}")
