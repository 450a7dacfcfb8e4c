"""A vLLM plug-in. It passes on the batch-invariant mode, and lifts vLLM's demand for nvcc."""

import importlib

import ferrogemm.deep_gemm


def register() -> None:
    """vLLM calls this in each of its processes."""
    # Another distribution's files may have taken the name, and they do need the compiler.
    if importlib.import_module("deep_gemm") is not ferrogemm.deep_gemm:
        return
    # vLLM does not tell DeepGEMM of its mode, since that library's FP8 products are batch invariant anyway.
    is_invariant = getattr(importlib.import_module("vllm.envs"), "VLLM_BATCH_INVARIANT", True)
    ferrogemm.deep_gemm.use_deterministic_algorithms(is_invariant)
    wrapper = importlib.import_module("vllm.utils.deep_gemm")
    if not all(hasattr(wrapper, name) for name in ("_deep_gemm_nvcc_path", "_nvcc_version")):
        wrapper.logger.warning(
            "ferrogemm does not know how this vLLM looks for nvcc, so DeepGEMM may stay off without one"
        )
        return
    # vLLM accepts a compiler whose version it cannot read.
    vars(wrapper).update(_deep_gemm_nvcc_path=lambda: "not needed by ferrogemm", _nvcc_version=lambda _path: None)
    wrapper.is_deep_gemm_supported.cache_clear()
    wrapper.is_deep_gemm_e8m0_used.cache_clear()
