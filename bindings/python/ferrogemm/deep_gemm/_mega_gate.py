"""DeepSeek V4's router. Its rarer settings are a few of torch's kernels around `choose_experts`."""

from typing import Any

from .._abi import Scoring
from .._errors import InvalidArgumentError, UnsupportedError
from .._moe_stages import choose_experts
from .._options import Router
from .._products import gemm
from . import _settings
from .utils._torch import torch

# From one token to the next, among an expert's copies.
_COPY_STEP = 23333


def bf16_mega_gate(
    x: Any,
    weight: Any,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    scoring_func: str = "sqrtsoftplus",
    mask: Any = None,
    bias: Any = None,
    image_bias: Any = None,
    image_token_mask: Any = None,
    fix_routing_mask: Any = None,
    to_physical_map: Any = None,
    logical_count: Any = None,
    unmapped_topk_idx: Any = None,
    force_random: Any = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """Returns each token's ids and weights, with those of any shared experts last."""
    if scoring_func != "sqrtsoftplus":
        raise UnsupportedError(f"scoring_func is {scoring_func!r}, but must be sqrtsoftplus; see ferrogemm.Router")
    if force_random is not None:
        raise UnsupportedError("force_random is not offered")
    _check_pair("image_bias", image_bias, "image_token_mask", image_token_mask)
    _check_pair("to_physical_map", to_physical_map, "logical_count", logical_count)
    if fix_routing_mask is not None and unmapped_topk_idx is None:
        raise InvalidArgumentError("fix_routing_mask is given, but that needs unmapped_topk_idx")
    shared = num_shared_experts if use_shared_as_routed else 0
    shape, experts, options = (len(x), num_topk + shared), len(weight), _settings.splitting_options
    out = out or (x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32))
    if any(each.shape != shape for each in out):
        raise InvalidArgumentError(f"out has the shapes {[list(each.shape) for each in out]}, but needs {list(shape)}")
    (ids, weights), is_padding = out, None if mask is None else ~mask
    chosen, shares = ids[:, :num_topk], weights[:, :num_topk]
    if image_bias is not None:
        bias = torch.where(image_token_mask[:, None], image_bias, 0 if bias is None else bias)
    logits = gemm(x, weight, x.new_empty((len(x), experts), dtype=torch.float32), options=options)
    settings: dict[str, Any] = {"scoring": Scoring.SQRT_SOFTPLUS, "renormalize": True, "scale": routed_scaling_factor}
    router = Router(logits=logits, correction_bias=bias, is_padding=is_padding, **settings)
    choose_experts(None, router, chosen, shares, options=options)

    if fix_routing_mask is not None:
        is_fixed = (fix_routing_mask if mask is None else fix_routing_mask & mask)[:, None]
        chosen.copy_(torch.where(is_fixed, unmapped_topk_idx, chosen))
        scores = torch.nn.functional.softplus(logits.gather(1, chosen.clamp(min=0).long())).sqrt()
        shares.copy_(torch.where(is_fixed, scores / (scores.sum(1, True) + 1e-20) * routed_scaling_factor, shares))
    if unmapped_topk_idx is not None:
        unmapped_topk_idx.copy_(chosen)
    if shared:
        is_live = True if mask is None else mask[:, None]
        ids[:, num_topk:] = torch.arange(experts + 1, experts + shared + 1, device=x.device) * is_live - 1
        weights[:, num_topk:] = is_live
    if to_physical_map is not None:
        turns, logical = (ep_rank + _COPY_STEP * torch.arange(len(x), device=x.device)) % (1 << 32), ids.clamp(min=0)
        ids.copy_(torch.where(ids >= 0, to_physical_map[logical, turns[:, None] % logical_count[logical]], -1))
    return ids, weights


def _check_pair(name: str, value: Any, other_name: str, other: Any) -> None:
    if (value is None) != (other is None):
        raise InvalidArgumentError(f"{name} and {other_name} must be given together")
