"""vLLM's whole block of experts as one call, with its router and its shared experts, where no token leaves its rank."""

import dataclasses
import types
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from ..._abi import Scoring
from ..._errors import UnsupportedError
from ..._moe_stages import explain_choose_experts
from ..._options import Router
from ...torch._pieces import operand_from
from ._experts import FerrogemmExperts
from ._linear import kernel_of
from ._mlp import activation_if_plain

_SCORINGS = {"softmax": Scoring.SOFTMAX, "sigmoid": Scoring.SIGMOID, "sqrtsoftplus": Scoring.SQRT_SOFTPLUS}
# With more, cuBLAS is quicker at the router's narrow product.
_FEW_TOKENS = 16


def fuse(runner: Any) -> None:
    if type(runner) is not MoERunner or hasattr(runner, "ferrogemm_fuses") or not _runs_here(runner):
        return
    runner.ferrogemm_router, runner.ferrogemm_fuses = _router_of(runner), []
    if runner.ferrogemm_router:
        runner.ferrogemm_fuses.append("router")
    if runner.ferrogemm_router and _can_take_shared(runner):
        runner.ferrogemm_fuses.append("shared expert")
        runner.shared_experts._layer.ferrogemm_fuses = []
        # The block now has one result, and the factor is for only a part of it.
        runner.ferrogemm_factor, runner.routed_scaling_factor = runner.routed_scaling_factor, 1.0
        runner._forward_entry, runner.apply_routed_input_transform = torch.ops.vllm.moe_forward, _for_both
    if runner.ferrogemm_fuses:
        runner._forward_impl = types.MethodType(_forward, runner)


def _runs_here(runner: Any) -> bool:
    routed, config = runner.routed_experts, runner.moe_config
    kernel = getattr(routed.quant_method, "moe_kernel", None)
    return (
        type(getattr(kernel, "fused_experts", None)) is FerrogemmExperts
        and type(getattr(kernel, "prepare_finalize", None)) is MoEPrepareAndFinalizeNoDPEPModular
        and config.dp_size == config.pcp_size == 1
        and not (config.is_sequence_parallel or routed.apply_router_weight_on_input or runner._fse_fuse_gate)
    )


def _router_of(runner: Any) -> Router | None:
    """Without its tensors. Any other kind stays vLLM's, and so does one that balances the load or follows a table."""
    theirs, experts = runner.router, runner.router.global_num_experts
    if type(theirs) not in (FusedTopKRouter, GroupedTopKRouter, FusedTopKBiasRouter) or theirs.eplb_state is not None:
        return None
    has_table = theirs.bias_vl is not None or getattr(theirs, "_hash_indices_table", None) is not None
    groups, top_groups = getattr(theirs, "num_expert_group", 1), getattr(theirs, "topk_group", 1)
    if has_table or vars(theirs).get("num_fused_shared_experts") or experts <= groups or experts % groups:
        return None
    router = Router(
        scoring=_SCORINGS[theirs.scoring_func],
        groups=groups,
        top_groups=top_groups,
        renormalize=theirs.renormalize,
        scale=getattr(theirs, "routed_scaling_factor", 1.0),
    )
    logits = torch.empty(1, experts, dtype=torch.float32, device=runner.routed_experts.w2_weight.device)
    try:
        explain_choose_experts(None, dataclasses.replace(router, logits=logits), *_new_choices(logits, theirs.top_k))
    except UnsupportedError:
        return None
    return router


def _can_take_shared(runner: Any) -> bool:
    if runner.shared_experts is None or runner.routed_input_transform or runner.routed_output_transform:
        return False
    mlp, config = runner.shared_experts._layer, runner.moe_config
    if activation_if_plain(mlp) != _experts_of(runner).sizes.activation:
        return False
    first, second, gate = mlp.gate_up_proj, mlp.down_proj, getattr(mlp, "expert_gate", None)
    return (
        first.bias is second.bias is None
        and first.input_size == config.hidden_dim
        and not (second.reduce_results and second.tp_size > 1)
        # The layer rounds its tokens in one way for all experts.
        and kernel_of(second).switches[:2] == (_experts_of(runner).format.weight_only, False)
        and (gate is None or (_is_plain_product(gate, config.in_dtype) and gate.bias is None))
        # vLLM keeps FP16 in range by dividing the whole block by the factor.
        and (runner.routed_scaling_factor == 1 or config.in_dtype != torch.float16)
    )


def _is_plain_product(layer: Any, dtype: Any) -> bool:
    is_plain = type(layer) in (GateLinear, ReplicatedLinear) and isinstance(layer.quant_method, UnquantizedLinearMethod)
    return (
        is_plain
        and not layer.skip_bias_add
        and layer.weight.dim() == 2
        and layer.weight.dtype == dtype != torch.float32
    )


def _experts_of(runner: Any) -> Any:
    return runner.routed_experts.quant_method.moe_kernel.fused_experts


def _new_choices(tokens: Any, top_k: int) -> list[Any]:
    return [tokens.new_empty((len(tokens), top_k), dtype=dtype) for dtype in (torch.int32, torch.float32)]


def _for_both(tokens: Any) -> tuple[Any, None]:
    """The block then gets the shared experts' input only from a model that gives them one of their own."""
    return tokens, None


def _forward(runner: Any, tokens: Any, logits: Any, own_input: Any, input_ids: Any = None) -> Any:
    routed, shared, factor = runner.routed_experts, runner.shared_experts, getattr(runner, "ferrogemm_factor", None)
    routed._ensure_moe_quant_config_init()
    experts = _experts_of(runner).with_weights(routed.w13_weight, routed.w2_weight)
    shared_tokens = tokens if own_input is None else own_input
    # For a few tokens, vLLM runs the shared experts on a second stream. That is quicker, unless there is just one.
    stays = shared is None or (own_input is None and (len(tokens) == 1 or experts.is_invariant))
    is_aside = not stays and shared.maybe_forward_async(shared_tokens)
    layer = _shared_weights(shared._layer) if shared is not None and own_input is None and not is_aside else {}
    ids, weights, router = _routing(runner, tokens, logits, input_ids, 1 if factor is None else factor)
    output = experts.run(tokens.contiguous(), ids, weights, expert_map=routed.expert_map, router=router, **layer)
    if shared is None or layer:
        return output
    if is_aside:
        shared.wait()
    term = shared.output if is_aside else shared._layer(shared_tokens)
    return (term, output) if factor is None else output.add_(term)


def _shared_weights(mlp: Any) -> dict[str, Any]:
    gate = getattr(mlp, "expert_gate", None)
    return {
        "shared_gate_up": operand_from(*kernel_of(mlp.gate_up_proj).pieces(mlp.gate_up_proj)),
        "shared_down": operand_from(*kernel_of(mlp.down_proj).pieces(mlp.down_proj)),
        "shared_gate": None if gate is None else gate.weight[0],
    }


def _routing(runner: Any, tokens: Any, logits: Any, input_ids: Any, factor: float) -> tuple[Any, Any, Router | None]:
    """Ids and weights, and any router that is to write them."""
    theirs, gate, ours = runner.router, runner.gate, runner.ferrogemm_router
    # vLLM asks for a record of the choices only after the model is loaded.
    is_recorded = theirs.capture_fn is not None or theirs._routing_replay_out is not None
    is_few = len(tokens) <= _FEW_TOKENS or _experts_of(runner).sizes.is_invariant
    if gate is not None and is_few and not is_recorded and _is_plain_product(gate, tokens.dtype):
        source = {"weights": gate.weight, "bias": gate.bias}
    else:
        source = {"logits": logits if gate is None else gate(tokens)[0]}
    if is_recorded:
        weights, ids = theirs.select_experts(tokens, source["logits"], input_ids=input_ids)
        return ids, weights * factor, None
    bias, is_padding = getattr(theirs, "e_score_correction_bias", None), get_moe_padding_mask(len(tokens))
    router = dataclasses.replace(ours, correction_bias=bias, is_padding=is_padding, scale=ours.scale * factor, **source)
    ids, weights = _new_choices(tokens, theirs.top_k)
    return ids, weights, router
