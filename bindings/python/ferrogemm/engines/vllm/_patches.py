"""Every change that is made to vLLM: its hooks where it has them, and wrappers of its functions where it has none."""

import enum
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from vllm import envs, model_inspection
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as mxfp4_oracle
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kMxfp4Static
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import current_platform

from ... import __version__
from .._policy import SWITCH
from . import _block, _mlp
from ._experts import FerrogemmBatchedExperts, FerrogemmExperts
from ._linear import FerrogemmLinear
from ._report import report

_EXPERTS = {"ferrogemm": FerrogemmExperts, "ferrogemm_batched": FerrogemmBatchedExperts}


class _Backend(enum.Enum):
    """It equals none of vLLM's, which so pads and converts nothing for it."""

    FERROGEMM = "ferrogemm"


def _select(config: Any, *keys: Any) -> tuple[_Backend, Any] | None:
    """As vLLM's hook for FP8 experts."""
    if config.moe_backend not in ("auto", *_EXPERTS) or is_requantization_source():
        return None
    experts: Any = FerrogemmBatchedExperts if config.activation_format.is_batched else FerrogemmExperts
    is_supported, reason = experts.is_supported_config(experts, config, *keys, config.activation_format)
    if not is_supported and config.moe_backend != "auto":
        raise ValueError(f"--moe-backend {config.moe_backend} cannot run these experts: {reason}")
    return (_Backend.FERROGEMM, experts) if is_supported else None


def _select_unquantized(theirs: Callable[..., Any], moe_config: Any) -> Any:
    return _select(moe_config, None, None) or theirs(moe_config)


def _select_mxfp4(theirs: Callable[..., Any], config: Any, *rest: Any, **keywords: Any) -> Any:
    if mxfp4_oracle._user_moe_activation_override_is_set():
        config.ferrogemm_refusal = "the activations' format was chosen"
    elif envs.VLLM_STRICT_QUANT_SCHEME or any((*rest, *keywords.values())):
        config.ferrogemm_refusal = "they would get FP8 activations, and the checkpoint's own format is to be kept"
    elif selected := _select(config, kMxfp4Static, kFp8Dynamic128Sym):
        return selected
    return theirs(config, *rest, **keywords)


_MXFP4_TENSORS = "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias", "w2_bias"


def _convert_mxfp4(theirs: Callable[..., Any], **keywords: Any) -> Any:
    if keywords["mxfp4_backend"] is not _Backend.FERROGEMM:
        return theirs(**keywords)
    return tuple(keywords[name] for name in _MXFP4_TENSORS)


def _configure_mxfp4(theirs: Callable[..., Any], mxfp4_backend: Any, **keywords: Any) -> Any:
    """DeepGEMM's back end has the same formats of tokens and weights."""
    is_ours = mxfp4_backend is _Backend.FERROGEMM
    return theirs(mxfp4_oracle.Mxfp4MoeBackend.DEEPGEMM_MXFP4 if is_ours else mxfp4_backend, **keywords)


def _finalize_weights(theirs: Callable[..., Any], model: Any, *rest: Any, **keywords: Any) -> None:
    theirs(model, *rest, **keywords)
    config = get_current_vllm_config_or_none()
    # Adapters take the place of single layers later on.
    if config is not None and config.lora_config is None:
        for fuse, module in itertools.product((_mlp.fuse, _block.fuse), model.modules()):
            fuse(module)


def _collect_backends(theirs: Callable[..., Any], model: Any) -> Any:
    report(model)
    return theirs(model)


# The module, the function, the parameters that it must have, and what wraps it.
_WRAPPED: list[tuple[Any, str, tuple[str, ...], Callable[..., Any]]] = [
    (unquantized, "select_unquantized_moe_backend", ("moe_config",), _select_unquantized),
    (mxfp4, "select_mxfp4_moe_backend", ("config",), _select_mxfp4),
    (mxfp4, "select_deepseek_v4_mxfp4_moe_backend", ("config",), _select_mxfp4),
    (mxfp4, "convert_weight_to_mxfp4_moe_kernel_format", ("mxfp4_backend", *_MXFP4_TENSORS), _convert_mxfp4),
    (mxfp4, "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format", ("mxfp4_backend", *_MXFP4_TENSORS), _convert_mxfp4),
    (mxfp4, "make_mxfp4_moe_quant_config", ("mxfp4_backend",), _configure_mxfp4),
    (loading, "finalize_model_weights", ("model",), _finalize_weights),
    (model_inspection, "collect_layer_backends", ("model",), _collect_backends),
]
# One more would be something that the experts ignore.
_PARAMETERS = {
    "apply": "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map a1q_scale "
    "a2_scale workspace13 workspace2 expert_tokens_meta apply_router_weight_on_input",
    "workspace_shapes": "self M N K topk global_num_experts local_num_experts expert_tokens_meta activation",
    "is_supported_config": "cls moe_config weight_key activation_key activation_format",
}
_BLOCK_PARAMETERS = "self hidden_states router_logits shared_experts_input input_ids"


def check() -> None:
    """Raises AttributeError or TypeError unless vLLM is as `install` expects."""
    for module, name, expected, _ in _WRAPPED:
        if lacked := set(expected) - set(inspect.signature(getattr(module, name)).parameters):
            raise TypeError(f"{name} has no {', '.join(sorted(lacked))}")
    for name, parameters in _PARAMETERS.items():
        if list(inspect.signature(getattr(FusedMoEExpertsModular, name)).parameters) != parameters.split():
            raise TypeError(f"the experts' {name} has other parameters")
    if " ".join(inspect.signature(MoERunner._forward_impl).parameters) != _BLOCK_PARAMETERS:
        raise TypeError("the block of experts has other parameters")
    for kind in (FerrogemmLinear, *_EXPERTS.values()):
        if lacked := getattr(kind, "__abstractmethods__", set()):
            raise TypeError(f"{kind.__name__} would need {', '.join(sorted(lacked))}")
    _ = linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS, envs.environment_variables
    _ = current_platform.get_moe_backends, mxfp4_oracle._user_moe_activation_override_is_set
    _ = mxfp4_oracle.Mxfp4MoeBackend.DEEPGEMM_MXFP4


def install() -> None:
    kernels = linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(current_platform._enum, [])
    if FerrogemmLinear in kernels:
        return
    # `register_linear_kernel` would append it, where it never wins.
    kernels.insert(0, FerrogemmLinear)
    backends = _EXPERTS | current_platform.get_moe_backends()
    type(current_platform).get_moe_backends = classmethod(lambda _: backends)
    for module, name, _, wrapper in _WRAPPED:
        setattr(module, name, functools.partial(wrapper, getattr(module, name)))
    # These are part of the key of vLLM's compiled graphs, and one with our operator is not one without.
    envs.environment_variables[SWITCH] = lambda: (
        __version__ + " beside DeepGEMM" * envs.is_set("VLLM_MOE_USE_DEEP_GEMM")
    )
