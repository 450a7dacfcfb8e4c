"""DeepGEMM's names that ferrogemm does not offer."""

from typing import NoReturn

from .._errors import UnsupportedError

_REASONS = {
    "it takes NVFP4 activations, which DeepGEMM has only on the B200": (
        "FP4SymmBuffer",
        "NVFP4SymmBuffer",
        "cublaslt_nvfp4_gemm_nt",
        "fp4_fp4_mega_moe",
        "get_block_m_for_nvfp4_mega_moe",
        "nvfp4_mega_moe",
    ),
    "DeepGEMM has it only on the B200": ("experimental",),
    "Mega MoE goes by the names that the engines use": (
        "FP8_FP4_MEGA_MOE_ACTIVATIONS",
        "MegaMoEInferenceSymmetricBuffer",
        "SymmetricBuffer",
        "bf16_mega_moe_inference",
        "fp8_fp4_mega_moe_inference",
        "get_block_m_for_mega_moe_inference",
        "get_symm_buffer_for_mega_moe_inference",
        "mega_moe",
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
