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
    kFp8Static128BlockSym,
    kMxfp4Static,
)

from ..._abi import Activation
from ..._errors import UnsupportedError
from ..._options import Swiglu
from ..._products import masked_gemm
from .._layers import BLOCK, Experts, ExpertSizes, Format, operand, options_for, ordinal_of

_FORMATS = {
    (kFp8Static128BlockSym, kFp8Dynamic128Sym): Format.BLOCK_FP8,
    (kMxfp4Static, kFp8Dynamic128Sym): Format.MXFP4,
    (None, None): Format.SIXTEEN_BIT,
}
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
    inner += -inner % 64 if weights is Format.MXFP4 else 0
    layer = config.num_local_experts, config.experts_per_token, config.hidden_dim, inner
    return ExpertSizes(
        weights, config.in_dtype, ordinal_of(config.device), *layer, activation, envs.VLLM_BATCH_INVARIANT
    )


class _Experts(FusedMoEExpertsModular):
    _supports_current_device = _supports_batch_invariance = _supports_expert_bias = staticmethod(lambda: True)
    _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_activation = staticmethod(lambda activation: activation in _KINDS)
    _supports_quant_scheme = staticmethod(lambda *keys: keys in _FORMATS)
    # These two bring kernels of their own.
    _supports_parallel_config = staticmethod(lambda each: not (each.use_passthrough_all2all or each.use_moonep_kernels))

    @staticmethod
    def is_supported_config(
        kind: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        keys = weight_key, activation_key
        _, reason = FusedMoEExpertsModular.is_supported_config(kind, moe_config, *keys, activation_format)
        reason = reason or kind._why_not(moe_config, _FORMATS[keys])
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

    @property
    def format(self) -> Format:
        return {None: Format.SIXTEEN_BIT, "mxfp4": Format.MXFP4}.get(self.weight_quant_dtype, Format.BLOCK_FP8)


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
            has_quantized_tokens=travel and self.format is not Format.SIXTEEN_BIT,
            mapped_from=moe_config.num_experts if parallel.ep_size > 1 else 0,
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not self.sizes.has_quantized_tokens

    def with_weights(self, w1: Any, w2: Any) -> Experts:
        if self.post_gemm2_hook is not None:
            raise UnsupportedError("this model has a step between an expert and the sum; name another --moe-backend")
        weights = operand(w1, self.w1_scale), operand(w2, self.w2_scale)
        return Experts(*weights, self.w1_bias, self.w2_bias, self.sizes.activation, self.sizes.is_invariant)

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
            operand(hidden_states.contiguous(), a1q_scale),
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
        if config.has_bias:
            return "batched experts with biases"
        sizes = config.hidden_dim, config.intermediate_size_per_partition
        if weights is not Format.SIXTEEN_BIT and any(size % BLOCK for size in sizes):
            return f"batched experts with sizes that {BLOCK} does not divide"
        return super()._why_not(config, weights)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, rows: int, width: int, _top_k: int, _global: int, local_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The first product has been read by the time that the second takes its memory."""
        inner = rows // 2 if self.format is Format.SIXTEEN_BIT else 0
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
        counts, hidden = expert_tokens_meta.expert_num_tokens, workspace2
        options = options_for(output, envs.VLLM_BATCH_INVARIANT)
        multiply = functools.partial(masked_gemm, counts=counts, expected_rows=self._expected_rows(), options=options)
        multiply(operand(hidden_states, a1q_scale), operand(w1, self.w1_scale), workspace13)
        if self.format is Format.SIXTEEN_BIT:
            self.activation(MoEActivation.SILU, hidden, workspace13, valid_token_counts=counts.int())
        else:
            limit = self.activation_config.clamp_limit
            hidden = batched_deep_gemm_moe.persistent_masked_m_silu_mul_quant(workspace13, counts, clamp_limit=limit)
        multiply(hidden, operand(w2, self.w2_scale), output)

    def _expected_rows(self) -> int:
        ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
        choices = int(ranks.num_tokens_across_dp_cpu.sum()) * self.moe_config.experts_per_token if ranks else 0
        return math.ceil(choices / int(self.moe_config.num_experts))
