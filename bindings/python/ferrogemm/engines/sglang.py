"""The plug-in for SGLang 1.0. It has one hook: once a model is loaded, it takes the place of the layers' kernels."""

import copy
import functools
import importlib
import logging
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import deep_gemm
from .._abi import Activation
from .._options import SILU, Swiglu
from ..torch._pieces import activation_pieces
from ._formats import BLOCK_FP8, CHANNEL_FP8, MXFP4, SIXTEEN_BIT, Format, fp8, integers
from ._layers import Experts, ExpertSizes, engine_linear, engine_mlp, name_of_scales, ordinal_of, why_not_linear
from ._policy import standing_aside, summary, why_not_on

logger = logging.getLogger("sglang.ferrogemm")
_Verdict = tuple[str, str | None]
# By SGLang's name, and whether there is a gate.
_KINDS = {
    ("silu", True): Activation.SILU,
    ("gelu", True): Activation.GELU,
    ("gelu_tanh", True): Activation.GELU_TANH,
    ("situ", True): Activation.SITU,
    ("relu2", False): Activation.RELU2,
}
_FP8_METHODS = "Fp8LinearMethod", "CompressedTensorsW8A8Fp8"
# Their code takes other turns in other modes, so it cannot be tried out. Most dense models use one of these.
_PLAIN_MLPS = {f"sglang.srt.models.{name}" for name in ("llama.LlamaMLP", "qwen2.Qwen2MLP", "qwen2_moe.Qwen2MoeMLP")}


def _from_sglang(module: str, name: str) -> Any:
    """Not at import, since SGLang loads its plug-ins before its layers may be."""
    return getattr(importlib.import_module(f"sglang.srt.{module}"), name)


def register() -> None:
    _from_sglang("plugins.hook_registry", "HookRegistry").register(
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model", _after_loading
    )


def _after_loading(_result: Any, runner: Any, *_: Any, **__: Any) -> None:
    logger.info(adopt(runner.model, runner.device))


def adopt(model: Any, device: Any) -> str:
    """Returns the line for the log. The weights stay as SGLang has them."""
    ordinal = ordinal_of(device)
    if reason := why_not_on("the CPU" if ordinal < 0 else torch.cuda.get_device_name(ordinal)):
        return standing_aside(reason)
    changes: list[tuple[Any, str, Any]] = []
    try:
        is_invariant = bool(_from_sglang("layers.quantization.mxfp8_input", "batch_invariant_or_deterministic")())
        kinds = {
            _from_sglang("layers.linear", "LinearBase"): _of_linear,
            _from_sglang("layers.moe.fused_moe_triton", "FusedMoE"): _of_experts,
        }
        layers = [
            judge(module, ordinal, is_invariant, changes)
            for module in model.modules()
            for kind, judge in kinds.items()
            if isinstance(module, kind)
        ]
        layers += [("whole MLP", None) for module in model.modules() if _takes_mlp(module, changes)]
    except Exception as error:  # nothing has been changed yet, so the model can run as it is
        return standing_aside(f"this SGLang's interface is not that of 1.0: {error!r}")
    for owner, name, replacement in changes:
        setattr(owner, name, replacement)
    deep_gemm.use_deterministic_algorithms(is_invariant)
    return summary(layers)


def _of_linear(layer: Any, device: int, is_invariant: bool, changes: list[Any]) -> _Verdict:
    method = getattr(layer, "scheme", None) or layer.quant_method
    if getattr(method, "w8a8_block_fp8_linear", None) is None and type(method).__name__ not in _FP8_METHODS:
        return "linear", "not FP8"
    weights = fp8(method.weight_block_size)
    kind, backend = (
        f"{weights.name} linear",
        _from_sglang("layers.quantization.fp8_utils", "get_fp8_gemm_runner_backend")(),
    )
    if not backend.is_auto():
        return kind, f"--fp8-gemm-backend is {backend.value}"
    if any(getattr(method, flag, False) for flag in ("use_marlin", "use_mxfp8")) or layer.weight.dim() != 2:
        return kind, "SGLang has rearranged its weights"
    n, k = _pieces(weights, layer)[0].shape
    if reason := why_not_linear(weights, n, k, layer.params_dtype, device):
        return kind, reason
    if weights == BLOCK_FP8:
        is_ue8m0 = getattr(getattr(method, "quant_config", None), "scale_fmt", None) == "ue8m0"
        ours = functools.partial(_linear, layer.params_dtype, is_ue8m0, is_invariant)
        changes.append((method, "w8a8_block_fp8_linear", ours))
    else:
        name = "apply" if method is layer.quant_method else "apply_weights"
        changes.append((method, name, functools.partial(_apply, getattr(method, name), weights, is_invariant)))
    return kind, None


def _pieces(weights: Format, layer: Any) -> tuple[Any, ...]:
    """SGLang transposes weights that have no blocks."""
    data = layer.weight.t() if weights == CHANNEL_FP8 else layer.weight
    return weights.pieces(data, getattr(layer, name_of_scales(layer)))


def _apply(
    theirs: Callable[..., Any], weights: Format, is_invariant: bool, layer: Any, x: Any, bias: Any = None
) -> Any:
    # A norm may have quantised the tokens, for SGLang's own kernel.
    if not isinstance(x, torch.Tensor):
        return theirs(layer, x, bias)
    return engine_linear(x, None, bias, x.dtype, *_pieces(weights, layer), weights.weight_only, False, is_invariant)


def _linear(
    dtype: Any,
    power_of_two_scales: bool,
    is_invariant: bool,
    *,
    input: Any,
    weight: Any,
    block_size: Any,
    weight_scale: Any,
    input_scale: Any = None,
    bias: Any = None,
) -> Any:
    dtype = input.dtype if input_scale is None else dtype
    return engine_linear(
        input,
        input_scale,
        bias,
        dtype,
        *BLOCK_FP8.pieces(weight, weight_scale),
        False,
        power_of_two_scales,
        is_invariant,
    )


def _takes_mlp(mlp: Any, changes: list[Any]) -> bool:
    if f"{type(mlp).__module__}.{type(mlp).__name__}" not in _PLAIN_MLPS or mlp.gate_up_proj is None:
        return False
    if type(mlp.act_fn).__name__ != "SiluAndMul":
        return False
    taken = {id(owner): replacement for owner, name, replacement in changes if name == "w8a8_block_fp8_linear"}
    first, second = (
        taken.get(id(getattr(each, "scheme", None) or each.quant_method)) for each in (mlp.gate_up_proj, mlp.down_proj)
    )
    if not first or not second or _from_sglang("runtime_context", "get_lora")().enable_lora:
        return False
    # The second layer keeps its own way of adding up the ranks, around a product that is now the whole MLP.
    whole = copy.copy(mlp.down_proj)
    whole.quant_method = types.SimpleNamespace(apply=functools.partial(_mlp, mlp.gate_up_proj, second.args[1:]))
    changes.append(
        (mlp, "forward", functools.partial(_forward, mlp, whole, _from_sglang("layers.linear", "get_forward")))
    )
    return True


def _forward(mlp: Any, whole: Any, get_forward: Callable[[], Any], x: Any, *rest: Any, **named: Any) -> Any:
    # A norm may have quantised the tokens, and sequence parallelism gathers them in the first layer.
    if not isinstance(x, torch.Tensor) or x.dtype != whole.params_dtype or get_forward().sp_active:
        return type(mlp).forward(mlp, x, *rest, **named)
    return whole(x, forward_batch=rest[0] if rest else named.get("forward_batch"))[0]


def _mlp(first: Any, switches: tuple[bool, ...], second: Any, x: Any, bias: Any = None) -> Any:
    weights = *_pieces(BLOCK_FP8, first), *_pieces(BLOCK_FP8, second)
    return engine_mlp(x, *activation_pieces(SILU), *weights, first.bias, bias, False, *switches)


def _of_experts(layer: Any, device: int, is_invariant: bool, changes: list[Any]) -> _Verdict:
    method = getattr(layer, "scheme", None) or layer.quant_method
    backend = _from_sglang("layers.moe.utils", "get_moe_runner_backend")()
    runner = getattr(method, "runner", None)
    if runner is None or not runner.runner_backend.is_triton():
        return "experts", f"{type(method).__name__} has no Triton runner, whose place ferrogemm would take"
    try:
        info, config = method.get_triton_quant_info(layer), runner.config
    except (NotImplementedError, AttributeError):
        return "experts", f"{type(method).__name__} does not describe its weights"
    weights = _format_of(info)
    # For integers, Triton is given neither zero points nor the order of groups.
    if weights is None or (
        info.use_int4_w4a16
        and (not getattr(method, "sym", True) or getattr(method, "actorder", None) not in (None, "static"))
    ):
        return "experts", "their format"
    # Asking for Triton is what keeps SGLang from rearranging four-bit weights.
    if not backend.is_auto() and weights != MXFP4 and not info.use_int4_w4a16:
        return "experts", f"--moe-runner-backend is {backend.value}"
    activation = _activation_of(config, info)
    if activation is None:
        return f"{weights.name} experts", "their activation"
    if runner.fused_func is None or runner.lora_enabled or _from_sglang("runtime_context", "get_lora")().enable_lora:
        return f"{weights.name} experts", "they have LoRA, or an all-to-all back end"
    if config.no_combine or config.apply_router_weight_on_input:
        return f"{weights.name} experts", "they are no plain weighted sum"
    (count, rows, _), width = info.w13_weight.shape, info.w2_weight.shape[1]
    inner = rows // 2 if config.is_gated else rows
    sizes = ExpertSizes(
        weights, config.params_dtype, device, count, config.top_k, width, inner, activation, is_invariant
    )
    if (reason := sizes.why_not()) is None:
        combine_input = _from_sglang("layers.moe.token_dispatcher.standard", "StandardCombineInput")
        changes.append(
            (runner, "fused_func", functools.partial(_experts, weights, activation, is_invariant, combine_input))
        )
    return f"{weights.name} experts", reason


def _format_of(info: Any) -> Format | None:
    if info.w13_weight.dtype in (torch.bfloat16, torch.float16):
        return SIXTEEN_BIT
    if info.use_int4_w4a16:
        return integers(4, info.block_shape[1], False) if info.w13_zp is None else None
    if not info.use_fp8_w8a8 or (info.w2_block_shape and list(info.w2_block_shape) != list(info.block_shape)):
        return None
    if info.w13_weight.dtype != torch.float8_e4m3fn:
        return MXFP4 if info.w13_weight.dtype == torch.int8 else None
    # SGLang may have swizzled the scales of MXFP8.
    weights = fp8(info.block_shape)
    return weights if weights == BLOCK_FP8 or info.w13_scale.dtype == torch.float32 else None


def _activation_of(config: Any, info: Any) -> Swiglu | None:
    limit, kind = config.gemm1_clamp_limit, _KINDS.get((config.activation, config.is_gated))
    if kind is Activation.SITU:
        return Swiglu(kind=kind, alpha=config.gemm1_alpha or 4, beta=limit or 0)
    if kind is not Activation.SILU:
        return None if kind is None or limit is not None else Swiglu(kind=kind)
    if config.gemm1_alpha is not None:
        interleave = int(config.gate_up_interleaved or info.fuse_swiglu_interleaved)
        return Swiglu(interleave=interleave, limit=limit, alpha=config.gemm1_alpha, beta=1)
    if limit is not None:
        return Swiglu(kind=Activation.SILU_THEN_CLAMP, limit=limit)
    return Swiglu(interleave=int(info.fuse_swiglu_interleaved), limit=config.swiglu_limit or math.inf)


def _experts(
    weights: Format,
    activation: Swiglu,
    is_invariant: bool,
    combine_input: Callable[..., Any],
    dispatched: Any,
    info: Any,
    config: Any,
) -> Any:
    """The dispatcher has mapped the ids to the experts here, or to -1."""
    shares, ids, _ = dispatched.topk_output
    if config.routed_scaling_factor not in (None, 1):
        shares = shares * config.routed_scaling_factor
    first, second = (
        each.view(torch.int32) if info.use_int4_w4a16 else each for each in (info.w13_weight, info.w2_weight)
    )
    operands = weights.operand(first, info.w13_scale), weights.operand(second, info.w2_scale)
    experts = Experts(*operands, info.b13, info.b2, activation, weights.weight_only, is_invariant)
    tokens = dispatched.hidden_states
    if dispatched.hidden_states_pre_quant is None or weights not in (BLOCK_FP8, MXFP4):
        return combine_input(hidden_states=experts.run(tokens, ids, shares))
    quantized = tuple(each[: len(tokens)] for each in dispatched.hidden_states_pre_quant)
    return combine_input(hidden_states=experts.run(quantized, ids, shares, torch.empty_like(tokens)))
