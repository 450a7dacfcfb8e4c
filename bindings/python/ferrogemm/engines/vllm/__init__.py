"""The plug-in for vLLM 0.35 and 0.36."""

import importlib
import sys

from ... import deep_gemm
from .._policy import mode, standing_aside, why_not_on


def register() -> None:
    """vLLM calls this in each of its processes. It must not start CUDA, since some of them fork."""
    logger = importlib.import_module("vllm.logger").init_logger("vllm.ferrogemm")
    platform = importlib.import_module("vllm.platforms").current_platform
    try:
        card = platform.get_device_name()
    except NotImplementedError:
        card = "no known device"
    _offer_deep_gemm(mode() == "force" or (mode() == "on" and platform.is_device_capability_family(90)))
    if reason := why_not_on(card) or _install():
        # vLLM may not have set up its logging yet, and then only warnings are shown.
        logger.warning(standing_aside(reason))


def _install() -> str | None:
    try:
        patches = importlib.import_module("._patches", __name__)
        patches.check()
    except (ImportError, AttributeError, TypeError) as error:
        return f"this vLLM's interface is not that of 0.35 and 0.36: {error}"
    patches.install()
    return None


def _offer_deep_gemm(is_wanted: bool) -> None:
    """vLLM still calls that library for its indexer and its einsums, and where the user asks for it."""
    # Another distribution's files may have taken the name, and they do need the compiler.
    if importlib.import_module("deep_gemm") is not deep_gemm:
        return
    if not is_wanted:
        # The import now fails, so vLLM takes its own copy.
        sys.modules["deep_gemm"] = None  # type: ignore[assignment]
        return
    # vLLM does not tell DeepGEMM of its mode, since that library's FP8 products are batch invariant anyway.
    deep_gemm.use_deterministic_algorithms(getattr(importlib.import_module("vllm.envs"), "VLLM_BATCH_INVARIANT", True))
    wrapper = importlib.import_module("vllm.utils.deep_gemm")
    if not all(hasattr(wrapper, name) for name in ("_deep_gemm_nvcc_path", "_nvcc_version")):
        wrapper.logger.warning("ferrogemm does not know how this vLLM looks for nvcc, so DeepGEMM may stay off")
        return
    # vLLM accepts a compiler whose version it cannot read.
    vars(wrapper).update(_deep_gemm_nvcc_path=lambda: "not needed by ferrogemm", _nvcc_version=lambda _path: None)
    wrapper.is_deep_gemm_supported.cache_clear()
    wrapper.is_deep_gemm_e8m0_used.cache_clear()
