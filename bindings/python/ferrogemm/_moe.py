"""A mixture-of-experts layer, and a dense MLP.

T is the tokens, E the experts here, H the model's width, I an expert's, and R the rows sorted by expert.
"""

from typing import Any

from ._call import Output, explaining, run
from ._context import Context
from ._options import DEFAULT_OPTIONS, SILU, Options, Router, Swiglu


def moe(
    tokens: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    output: Output,
    *,
    up: Any = None,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    expert_map: Any = None,
    identity_experts: int = 0,
    router: Router | None = None,
    shared_gate_up: Any = None,
    shared_up: Any = None,
    shared_down: Any = None,
    shared_gate: Any = None,
    activation: Swiglu = SILU,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weight_only: bool = False,
    weights_before_down: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))), and returns `output` [T, H].

    `tokens` [T, H] is an array, or quantised already. `ids` and `weights` are [T, top_k]; an id that is no expert here
    is skipped. `gate_up` [E, 2I, H] and `down` [E, H, I] are as `b` of `gemm`. The layer also takes:

    - `gate_up_bias` [E, 2I], `down_bias` [E, H], and `activation`, a `Swiglu`;
    - `up` [E, I, H], if `gate_up` has the gate's weights alone;
    - `expert_map`: for each id, the expert here or -1;
    - `identity_experts`: so many ids after the experts' choose the token itself;
    - `router`, a `Router`, which first writes `ids` and `weights`;
    - shared experts as the weights of `mlp`, whose result counts for sigmoid(token · `shared_gate` [H]), or else for 1;
    - `block_k`, `power_of_two_scales` and `weight_only`, as for `linear`, for what the layer itself quantises;
    - `weights_before_down`: the weights multiply the activation before it is quantised.
    """
    run("fg_moe", locals(), *(() if router is None else ("ids", "weights")))
    return output


explain_moe = explaining(moe)


def mlp(
    tokens: Any,
    gate_up: Any,
    down: Any,
    output: Output,
    *,
    up: Any = None,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    activation: Swiglu = SILU,
    block_k: int = 0,
    power_of_two_scales: bool = False,
    weight_only: bool = False,
    workspace: Any = None,
    options: Options = DEFAULT_OPTIONS,
    stream: Any = None,
    context: Context | None = None,
) -> Output:
    """Writes down(activation(gate_up(token))) for each token, and returns `output` [T, H].

    The arguments are those of `moe`, with no axis of experts: `gate_up` is [2I, H], and `down` [H, I].
    """
    run("fg_mlp", locals())
    return output


explain_mlp = explaining(mlp)
