"""One boundary between layers, in a model whose residual is four streams."""

from typing import Any

from ._call import explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, Options


def hyper_connection(
    x: Any,
    residual: Any,
    post_mix: Any,
    comb_mix: Any,
    *,
    weights: Any,
    mix_scales: Any,
    mix_biases: Any,
    norm_weights: Any,
    new_residual: Any,
    new_post_mix: Any,
    new_comb_mix: Any,
    pre_mix: Any = None,
    new_pre_mix: Any = None,
    y: Any = None,
    quantized: Any = None,
    norm_epsilon: float = 1e-6,
    pre_epsilon: float = 1e-6,
    post_scale: float = 2.0,
    sinkhorn_epsilon: float = 1e-6,
    sinkhorn_iterations: int = 20,
    y_epsilon: float = 1e-6,
    y_scale: float = 1.0,
    least_magnitude: float = 0.0,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> None:
    """Mixes a layer's output `x` [T, H] into `residual` [T, 4, H], and writes the next layer's mixes and input.

    That input is `y`, or `quantized` as for `quantize`, or both. `post_mix` is [T, 4], `comb_mix` [T, 4, 4] and
    `weights` [24, 4H], all FP32. ferrogemm.h has the formulas.
    """
    run("fg_hyper_connection", locals())


explain_hyper_connection = explaining(hyper_connection)
