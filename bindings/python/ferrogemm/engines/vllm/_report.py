"""The line in vLLM's log."""

from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from .._policy import summary
from ._experts import FerrogemmBatchedExperts, FerrogemmExperts
from ._linear import REFUSALS, is_ours, kernel_of

logger = init_logger("vllm.ferrogemm")


def report(model: Any) -> None:
    layers = []
    for module in model.modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if isinstance(module, LinearBase):
            layers.append(_of_linear(method, kernel_of(module)))
        elif isinstance(method, FusedMoEMethodBase):
            layers.append(_of_experts(method))
        layers += [(kind, None) for kind in getattr(module, "ferrogemm_fuses", ())]
    logger.info_once(summary(layers))


def _of_linear(method: Any, kernel: Any) -> tuple[str, str | None]:
    if is_ours(kernel):
        return f"{kernel.format.name} linear", None
    if isinstance(method, UnquantizedLinearMethod):
        return "linear", "not quantised"
    refusal = getattr(kernel, "refusal", None) or REFUSALS.get(repr(getattr(kernel, "config", None)))
    return "linear", refusal or f"they are {type(kernel or method).__name__}'s"


def _of_experts(method: Any) -> tuple[str, str | None]:
    experts = getattr(method.moe_kernel, "fused_experts", None)
    if isinstance(experts, (FerrogemmExperts, FerrogemmBatchedExperts)):
        return f"{experts.format.name} experts", None
    # vLLM also reports on a model that has failed to load.
    if getattr(method, "experts_cls", None) in (FerrogemmExperts, FerrogemmBatchedExperts):
        return "experts", None
    if method.moe.moe_backend != "auto":
        return "experts", f"--moe-backend is {method.moe.moe_backend}"
    return "experts", getattr(method.moe, "ferrogemm_refusal", None) or f"they are {type(method).__name__}'s"
