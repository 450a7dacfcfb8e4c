"""The line in vLLM's log."""

from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase

from .._policy import summary
from ._experts import FerrogemmBatchedExperts, FerrogemmExperts
from ._linear import FerrogemmLinear, kernel_of, why_not

logger = init_logger("vllm.ferrogemm")


def report(model: Any) -> None:
    layers = []
    for module in model.modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if isinstance(module, LinearBase):
            layers.append(_of_linear(kernel_of(module)))
        elif isinstance(method, FusedMoEMethodBase):
            layers.append(_of_experts(method))
        layers += [(kind, None) for kind in getattr(module, "ferrogemm_fuses", ())]
    logger.info_once(summary(layers))


def _of_linear(kernel: Any) -> tuple[str, str | None]:
    key = getattr(getattr(kernel, "config", None), "weight_quant_key", None)
    if kernel is None or key is None or min(key.scale.group_shape) <= 1:
        return "linear", "not block FP8"
    if isinstance(kernel, FerrogemmLinear):
        return "block-FP8 linear", None
    return "block-FP8 linear", why_not(kernel.config) or f"{type(kernel).__name__} was asked for"


def _of_experts(method: Any) -> tuple[str, str | None]:
    experts = getattr(method.moe_kernel, "fused_experts", None)
    if isinstance(experts, (FerrogemmExperts, FerrogemmBatchedExperts)):
        return f"{experts.format.value} experts", None
    # vLLM also reports on a model that has failed to load.
    if getattr(method, "experts_cls", None) in (FerrogemmExperts, FerrogemmBatchedExperts):
        return "experts", None
    if method.moe.moe_backend != "auto":
        return "experts", f"--moe-backend is {method.moe.moe_backend}"
    return "experts", getattr(method.moe, "ferrogemm_refusal", None) or f"they are {type(method).__name__}'s"
