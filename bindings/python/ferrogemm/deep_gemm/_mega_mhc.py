"""DeepGEMM's hyper-connection boundary."""

from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError
from .._hyper_connection import hyper_connection
from .._tensors import Operand
from . import _settings
from .utils._torch import torch
from .utils.math import _LEAST_MAGNITUDE, align


def mega_mhc(
    x: Any,
    residual: Any,
    shifted_prev_mix: Any,
    post_mix: Any,
    comb_res_mix: Any,
    fn: Any,
    mix_scales: Any,
    mix_bases: Any,
    hc_mult: int,
    hc_norm_eps: float,
    hc_pre_eps: float,
    hc_post_scale: float,
    sinkhorn_eps: float,
    num_sinkhorn_iters: int,
    rmsnorm_weight: Any,
    rmsnorm_eps: float,
    rmsnorm_scale: float,
    new_residual: Any,
    new_prev_mix: Any,
    new_post_mix: Any,
    new_comb_res_mix: Any,
    y_bf16: Any = None,
    y_fp8: Any = None,
    y_gemm_sf: Any = None,
    y_routed_sf: Any = None,
    y_shared_sf: Any = None,
    shared_sf_block_m: int = 0,
) -> None:
    """The mixes for single streams are [T, 4, 1]. `y_fp8` has packed 1x32 scales, in `y_gemm_sf` or `y_routed_sf`."""
    if hc_mult != 4:
        raise UnsupportedError(f"hc_mult is {hc_mult}, but must be 4")
    scales = [each for each in (y_gemm_sf, y_routed_sf) if each is not None]
    if len(scales) != (y_fp8 is not None) or (y_shared_sf is not None and (y_fp8 is None or shared_sf_block_m <= 0)):
        raise InvalidArgumentError(
            "y_fp8 goes with one of y_gemm_sf and y_routed_sf, and y_shared_sf with it and shared_sf_block_m"
        )
    shared = None if y_shared_sf is None else _with_padding(y_shared_sf, scales[0].shape, shared_sf_block_m)
    pre, post, new_pre, new_post = (
        None if mix is None else mix.squeeze(-1) for mix in (shifted_prev_mix, post_mix, new_prev_mix, new_post_mix)
    )
    hyper_connection(
        x,
        residual,
        post,
        comb_res_mix,
        weights=fn,
        mix_scales=mix_scales,
        mix_biases=mix_bases,
        norm_weights=rmsnorm_weight,
        new_residual=new_residual,
        new_post_mix=new_post,
        new_comb_mix=new_comb_res_mix,
        pre_mix=pre,
        new_pre_mix=new_pre,
        y=y_bf16,
        quantized=None if y_fp8 is None else Operand(y_fp8, scales[0], 1, 32),
        norm_epsilon=hc_norm_eps,
        pre_epsilon=hc_pre_eps,
        post_scale=hc_post_scale,
        sinkhorn_epsilon=sinkhorn_eps,
        sinkhorn_iterations=num_sinkhorn_iters,
        y_epsilon=rmsnorm_eps,
        y_scale=rmsnorm_scale,
        least_magnitude=_LEAST_MAGNITUDE,
        options=_settings.splitting_options,
    )
    if shared is not None:
        tokens = torch.arange(len(x), device=x.device)
        block, row = tokens // shared_sf_block_m, tokens % shared_sf_block_m
        shared[block * align(shared_sf_block_m, 128) + row // 128 * 128 + row % 32 * 4 + row % 128 // 32] = scales[0]


def _with_padding(scales: Any, shape: Any, block_m: int) -> Any:
    """Each block of tokens takes whole tiles of 128 rows, which reach past the rows that the tensor shows."""
    rows = align(shape[0], block_m) // block_m * align(block_m, 128)
    if scales.dtype != torch.int32 or scales.shape[1:] != shape[1:] or scales.stride(0) != 1 or scales.stride(1) < rows:
        raise InvalidArgumentError(
            f"y_shared_sf must be int32 with {shape[1]} columns, each of {rows} words side by side"
        )
    return scales.as_strided((rows, shape[1]), scales.stride())
