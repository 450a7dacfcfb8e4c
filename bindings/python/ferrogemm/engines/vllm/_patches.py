"""Every change that is made to vLLM: its hooks where it has them, and wrappers of its functions where it has none."""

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
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as mxfp4_oracle
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.online import fp8 as online_fp8
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import current_platform

from ... import __version__
from .._policy import SWITCH
from . import _backends, _block, _mlp
from ._backends import EXPERTS, INTEGER_TENSORS, MXFP4_TENSORS, NVFP4_TENSORS
from ._linear import KERNELS, is_ours
from ._report import report


def _resolve_kernels(theirs: Callable[..., Any], kernels: Any, *rest: Any, quantization: str, **keywords: Any) -> Any:
    """`register_linear_kernel` would append ours, where it never wins."""
    ours = [KERNELS[quantization]] if quantization in KERNELS else []
    return theirs([*ours, *kernels], *rest, quantization=quantization, **keywords)


def _is_batch_invariant(theirs: Callable[..., Any], kernel: Any) -> Any:
    return is_ours(kernel) or theirs(kernel)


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


_Wrap = tuple[str, tuple[str, ...], Callable[..., Any]]
# The function, the parameters that it must have, and what wraps it.
_OF_MXFP4: list[_Wrap] = [
    ("select_mxfp4_moe_backend", ("config",), _backends.select_mxfp4),
    ("select_deepseek_v4_mxfp4_moe_backend", ("config",), _backends.select_mxfp4),
    ("convert_weight_to_mxfp4_moe_kernel_format", ("mxfp4_backend", *MXFP4_TENSORS), _backends.convert_mxfp4),
    ("convert_gpt_oss_weight_to_mxfp4_moe_kernel_format", ("mxfp4_backend", *MXFP4_TENSORS), _backends.convert_mxfp4),
    ("make_mxfp4_moe_quant_config", ("mxfp4_backend",), _backends.configure_mxfp4),
]
_OF_NVFP4: list[_Wrap] = [
    ("select_nvfp4_moe_backend", ("config", "weight_key", "activation_key"), _backends.select_nvfp4),
    ("convert_to_nvfp4_moe_kernel_format", ("nvfp4_backend", *NVFP4_TENSORS), _backends.convert_nvfp4),
    ("make_nvfp4_moe_quant_config", ("backend",), _backends.configure_nvfp4),
]
_OF_INTEGERS: list[_Wrap] = [
    ("select_wna16_moe_backend", ("config", "weight_key", "quant_config", "may_have_zp"), _backends.select_integers),
    (
        "convert_to_wna16_moe_kernel_format",
        ("backend", "layer", "quant_config", *INTEGER_TENSORS),
        _backends.convert_integers,
    ),
    ("make_wna16_moe_kernel", ("backend", "routing_tables"), _backends.make_integer_kernel),
]
# Each with the module that calls it.
_WRAPPED: list[tuple[Any, str, tuple[str, ...], Callable[..., Any]]] = [
    *((mxfp4, *each) for each in _OF_MXFP4),
    *((module, *each) for module in (modelopt, compressed_tensors_moe_w4a4_nvfp4) for each in _OF_NVFP4),
    *((module, *each) for module in (auto_awq, auto_gptq, compressed_tensors_moe_wna16) for each in _OF_INTEGERS),
    *((module, "fp8_scaled_mm_is_batch_invariant", ("kernel",), _is_batch_invariant) for module in (fp8, online_fp8)),
    (unquantized, "select_unquantized_moe_backend", ("moe_config",), _backends.select_unquantized),
    (linear_kernels, "_resolve_backend_kernels", ("kernels", "quantization"), _resolve_kernels),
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
    for kind in (*KERNELS.values(), *EXPERTS.values()):
        if lacked := getattr(kind, "__abstractmethods__", set()):
            raise TypeError(f"{kind.__name__} would need {', '.join(sorted(lacked))}")
    _ = linear_kernels._first_usable_kernel, int_wna16._requested_activation_key, envs.environment_variables
    _ = current_platform.get_moe_backends, mxfp4_oracle._user_moe_activation_override_is_set
    _ = mxfp4_oracle.Mxfp4MoeBackend.DEEPGEMM_MXFP4


def install() -> None:
    if EXPERTS.keys() <= current_platform.get_moe_backends().keys():
        return
    backends = EXPERTS | current_platform.get_moe_backends()
    type(current_platform).get_moe_backends = classmethod(lambda _: backends)
    for module, name, _, wrapper in _WRAPPED:
        setattr(module, name, functools.partial(wrapper, getattr(module, name)))
    # These are part of the key of vLLM's compiled graphs, and one with our operator is not one without.
    envs.environment_variables[SWITCH] = lambda: (
        __version__ + " beside DeepGEMM" * envs.is_set("VLLM_MOE_USE_DEEP_GEMM")
    )
