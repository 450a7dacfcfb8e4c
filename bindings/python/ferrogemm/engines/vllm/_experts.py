"""vLLM's experts, for tokens that come with their choices, or sorted into a batch for each expert."""

import dataclasses
import functools
import math
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kMxfp4Static,
    kNvfp4Dynamic,
    kNvfp4Static,
)

from ..._abi import Activation
from ..._errors import UnsupportedError
from ..._options import Swiglu
from ..._products import masked_gemm
from .. import _formats as formats
from .._formats import BLOCK, BLOCK_FP8, MXFP4, NVFP4, SIXTEEN_BIT, Format
from .._layers import Experts, ExpertSizes, options_for, ordinal_of
from ._linear import INTEGER_BITS

_KINDS = {
    **dict.fromkeys(
        (MoEActivation.SILU, MoEActivation.SWIGLUOAI, MoEActivation.SWIGLUOAI_UNINTERLEAVE), Activation.SILU
    ),
    MoEActivation.SWIGLUSTEP: Activation.SILU_THEN_CLAMP,
    MoEActivation.GELU: Activation.GELU,
    MoEActivation.GELU_TANH: Activation.GELU_TANH,
    MoEActivation.SITU: Activation.SITU,
    MoEActivation.RELU2_NO_MUL: Activation.RELU2,
}
# They put a step of their own between the second product and the sum, and only after the back end is chosen.
_HOOKED_ARCHITECTURES = "Ergo", "MuseSpark"


def _format_of(weights: Any, tokens: Any) -> Format | None:
    """By vLLM's keys, which is all that it knows as it chooses a back end."""
    if weights is None:
        return SIXTEEN_BIT if tokens is None else None
    if weights == kMxfp4Static:
        return {None: formats.weight_only(MXFP4), kFp8Dynamic128Sym: MXFP4}.get(tokens)
    if weights == kNvfp4Static:
        return NVFP4 if tokens in (None, kNvfp4Dynamic) else None
    if weights.dtype in INTEGER_BITS and tokens is None:
        return formats.integers(INTEGER_BITS[weights.dtype], weights.scale.group_shape.col, not weights.symmetric)
    if weights.dtype != torch.float8_e4m3fn or weights.scale.dtype != torch.float32:
        return None
    found = formats.fp8(weights.scale.group_shape)
    return found if tokens is not None or found.weight_only else None


def _loaded_format(given: Any) -> Format:
    """By vLLM's description of the loaded weights."""
    match given.weight_quant_dtype:
        case None:
            return SIXTEEN_BIT
        case "mxfp4":
            return MXFP4 if given.quant_dtype else formats.weight_only(MXFP4)
        case "nvfp4":
            return NVFP4
        case "int4" | torch.int8 as kind:
            group_size = given.block_shape and given.block_shape[1]
            return formats.integers(4 if kind == "int4" else 8, group_size, given.w1_zp is not None)
        case _:
            return formats.fp8(given.block_shape)


def _swiglu(config: Any, limit: float | None, alpha: float | None, beta: float | None) -> Swiglu:
    """Each of vLLM's activations reads only some of the numbers."""
    match _KINDS[config.activation]:
        case _ if config.activation == MoEActivation.SWIGLUOAI:
            return Swiglu(interleave=1, limit=limit or 7, alpha=1.702, beta=1)
        case Activation.SILU:
            return Swiglu(limit=limit or math.inf, alpha=alpha or 1, beta=beta or 0)
        case Activation.SILU_THEN_CLAMP as kind:
            return Swiglu(kind=kind, limit=limit or 7)
        case Activation.SITU as kind:
            return Swiglu(
                kind=kind, alpha=config.activation_situ_beta, beta=max(config.activation_situ_linear_beta or 0, 0)
            )
        case kind:
            return Swiglu(kind=kind)


def _sizes(config: Any, weights: Format, activation: Swiglu) -> ExpertSizes:
    # vLLM pads MXFP4 so, once it has chosen the back end.
    inner = config.intermediate_size_per_partition
    inner += -inner % 64 if weights.name == MXFP4.name else 0
    layer = config.num_local_experts, config.experts_per_token, config.hidden_dim, inner
    return ExpertSizes(
        weights, config.in_dtype, ordinal_of(config.device), *layer, activation, envs.VLLM_BATCH_INVARIANT
    )


class _Experts(FusedMoEExpertsModular):
    _supports_current_device = _supports_batch_invariance = _supports_expert_bias = staticmethod(lambda: True)
    _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_activation = staticmethod(lambda activation: activation in _KINDS)
    _supports_quant_scheme = staticmethod(lambda *keys: _format_of(*keys) is not None)
    # These two bring kernels of their own.
    _supports_parallel_config = staticmethod(lambda each: not (each.use_passthrough_all2all or each.use_moonep_kernels))

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """vLLM warns if it is not the checkpoint's, and under VLLM_STRICT_QUANT_SCHEME chooses another back end."""
        if activation_key is None or (weights := _format_of(weight_key, activation_key)) is None:
            return activation_key
        return None if weights.weight_only else kFp8Dynamic128Sym

    @staticmethod
    def is_supported_config(
        kind: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        keys = weight_key, activation_key
        _, reason = FusedMoEExpertsModular.is_supported_config(kind, moe_config, *keys, activation_format)
        reason = reason or kind._why_not(moe_config, _format_of(*keys))
        if kind.activation_format().is_superset(activation_format):
            moe_config.ferrogemm_refusal = reason
        return reason is None, reason

    @classmethod
    def _why_not(cls, config: Any, weights: Format) -> str | None:
        model = getattr(get_current_vllm_config_or_none(), "model_config", None)
        if model and any(name.startswith(_HOOKED_ARCHITECTURES) for name in model.architectures):
            return "the model has a step between an expert and the sum"
        if config.activation == MoEActivation.SILU and (config.swiglu_alpha not in (None, 1) or config.swiglu_beta):
            return "vLLM's back ends disagree on SiLU with an alpha or a beta"
        if config.moe_backend == "auto" and envs.is_set("VLLM_MOE_USE_DEEP_GEMM") and envs.VLLM_MOE_USE_DEEP_GEMM:
            return "VLLM_MOE_USE_DEEP_GEMM is set"
        activation = _swiglu(config, config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta)
        return _sizes(config, weights, activation).why_not()

    @functools.cached_property
    def format(self) -> Format:
        weights = _loaded_format(self.quant_config)
        return dataclasses.replace(weights, packing=getattr(self.moe_config, "ferrogemm_packing", weights.packing))

    def _operands(self, w1: Any, w2: Any) -> tuple[Any, Any]:
        factors = (self.g1_alphas, self.g2_alphas) if self.format == NVFP4 else (None, None)
        return (
            self.format.operand(w1, self.w1_scale, self.w1_zp, factors[0]),
            self.format.operand(w2, self.w2_scale, self.w2_zp, factors[1]),
        )


class FerrogemmExperts(_Experts):
    activation_format = staticmethod(lambda: FusedMoEActivationFormat.PaddedStandard)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        given, parallel = self.activation_config, moe_config.moe_parallel_config
        activation = _swiglu(moe_config, given.clamp_limit, given.alpha, given.beta)
        # Tokens that go to other ranks are quantised first, which halves that traffic.
        travel = parallel.use_all2all_kernels and moe_config.hidden_dim % BLOCK == 0
        self.sizes = dataclasses.replace(
            _sizes(moe_config, self.format, activation),
            has_quantized_tokens=travel and self.format in (BLOCK_FP8, MXFP4),
            mapped_from=moe_config.num_experts if parallel.ep_size > 1 else 0,
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not self.sizes.has_quantized_tokens

    def with_weights(self, w1: Any, w2: Any) -> Experts:
        if self.post_gemm2_hook is not None:
            raise UnsupportedError("this model has a step between an expert and the sum; name another --moe-backend")
        settings = self.sizes.activation, self.format.weight_only, self.sizes.is_invariant
        gate_up, down = self._operands(w1, w2)
        return Experts(gate_up, down, self.w1_bias, self.w2_bias, *settings)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, tokens: int, _rows: int, width: int, top_k: int, _global: int, local_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The first would share its memory with the output."""
        sizes = self.sizes
        if (top_k, local_experts) != (sizes.top_k, sizes.experts):
            sizes = dataclasses.replace(sizes, top_k=top_k, experts=local_experts)
        return (0,), (-(-sizes.workspace_bytes(tokens) // sizes.dtype.itemsize),), (tokens, width)

    def apply(
        self,
        *,
        output: Any,
        hidden_states: Any,
        w1: Any,
        w2: Any,
        topk_weights: Any,
        topk_ids: Any,
        expert_map: Any,
        a1q_scale: Any,
        workspace2: Any,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        self.with_weights(w1, w2).run(
            hidden_states.contiguous() if a1q_scale is None else (hidden_states.contiguous(), a1q_scale),
            topk_ids,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            output,
            expert_map=expert_map,
            workspace=workspace2 if workspace2.numel() else None,
        )


class FerrogemmBatchedExperts(_Experts):
    """Two masked products around vLLM's masked activation, so that the spare capacity costs nothing."""

    activation_format = staticmethod(lambda: FusedMoEActivationFormat.BatchedExperts)
    _supports_activation = staticmethod(lambda activation: activation == MoEActivation.SILU)

    @classmethod
    def _why_not(cls, config: Any, weights: Format) -> str | None:
        if weights not in (SIXTEEN_BIT, BLOCK_FP8, MXFP4):
            return "batched experts in this format"
        if config.has_bias:
            return "batched experts with biases"
        sizes = config.hidden_dim, config.intermediate_size_per_partition
        if weights != SIXTEEN_BIT and any(size % BLOCK for size in sizes):
            return f"batched experts with sizes that {BLOCK} does not divide"
        return super()._why_not(config, weights)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, rows: int, width: int, _top_k: int, _global: int, local_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The first product has been read by the time that the second takes its memory."""
        inner = rows // 2 if self.format == SIXTEEN_BIT else 0
        return tuple((local_experts, capacity, columns) for columns in (rows, inner, width))

    def apply(
        self,
        *,
        output: Any,
        hidden_states: Any,
        w1: Any,
        w2: Any,
        a1q_scale: Any,
        workspace13: Any,
        workspace2: Any,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        counts, hidden, (gate_up, down) = expert_tokens_meta.expert_num_tokens, workspace2, self._operands(w1, w2)
        options = options_for(output, envs.VLLM_BATCH_INVARIANT)
        multiply = functools.partial(masked_gemm, counts=counts, expected_rows=self._expected_rows(), options=options)
        multiply((hidden_states, a1q_scale), gate_up, workspace13)
        if self.format == SIXTEEN_BIT:
            self.activation(MoEActivation.SILU, hidden, workspace13, valid_token_counts=counts.int())
        else:
            limit = self.activation_config.clamp_limit
            hidden = batched_deep_gemm_moe.persistent_masked_m_silu_mul_quant(workspace13, counts, clamp_limit=limit)
        multiply(hidden, down, output)

    def _expected_rows(self) -> int:
        ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
        choices = int(ranks.num_tokens_across_dp_cpu.sum()) * self.moe_config.experts_per_token if ranks else 0
        return math.ceil(choices / int(self.moe_config.num_experts))
