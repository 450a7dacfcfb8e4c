"""DeepGEMM's names that ferrogemm does not offer. They exist, since engines look them up, and raise when called.

Names that engines probe for in order to choose a path, such as `fp8_mega_moe`, are left out on purpose.
"""

from collections.abc import Callable
from typing import Any, NoReturn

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
        "bf16_mega_gate",
        "fp8_fp4_paged_sparse_mqa_logits",
        "fp8_fp4_sparse_mqa_logits",
        "get_paged_sparse_mqa_logits_metadata",
        "get_sparse_mqa_logits_metadata",
        "mega_mhc",
    ),
}


def _refusal(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: Any, **_keywords: Any) -> NoReturn:
        raise UnsupportedError(f"{name} is not offered: {reason}")

    return refuse


NOT_OFFERED = {name: _refusal(name, reason) for reason, names in _REASONS.items() for name in names}
