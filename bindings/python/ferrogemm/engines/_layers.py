"""The linear layer and the experts, as both engines run them. A new fusion belongs here."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from .._abi import Activation
from .._arrays import Tensor
from .._errors import InvalidArgumentError, UnsupportedError
from .._moe import explain_moe, mlp, moe
from .._options import Explanation, Options, Swiglu
from .._products import explain_linear, gemm, linear
from .._tensors import CPU, DType
from ..torch import moe as traced_moe
from ..torch._pieces import ACTIVATION, activation_from, keywords_from, operand_from, operands
from ._formats import BLOCK, DTYPES, Format

_SWITCHES = "bool weight_only, bool power_of_two_scales, bool is_invariant"


def name_of_scales(layer: Any) -> str:
    """Quantisers name those of an FP8 linear layer in two ways."""
    return "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"


def ordinal_of(device: Any) -> int:
    device = torch.device(device)
    if device.type == "cpu":
        return CPU
    return int(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _options(is_invariant: bool, is_captured: bool) -> Options:
    return Options(dependent_launch=True, batch_invariant=is_invariant, constant_weights=is_captured)


def options_for(output: Any, is_invariant: bool) -> Options:
    """In a graph the kernel before ours is the model's own. Outside one, it may be the one that updates the weights."""
    return _options(is_invariant, output.is_cuda and torch.cuda.is_current_stream_capturing())


def _why_slow(explain: Any) -> str | None:
    try:
        plan = explain()
    except (InvalidArgumentError, UnsupportedError) as error:
        return str(error)
    return plan.why_slow.rstrip(".") if plan.slow else None


@functools.cache
def why_not_linear(weights: Format, n: int, k: int, dtype: Any, device: int) -> str | None:
    x, y = (Tensor(0, DTYPES[dtype], (64, width), device=device) for width in (k, n))
    b = weights.describe(dtype, n, k, device=device)
    return _why_slow(lambda: explain_linear(x, b, y, weight_only=weights.weight_only))


def _new_output(x: Any, _x_scales: Any, _bias: Any, dtype: Any, weight: Any, *_: Any) -> Any:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def _linear(x: Any, x_scales: Any, bias: Any, dtype: Any, *given: Any) -> Any:
    *pieces, weight_only, power_of_two, is_invariant = given
    y, weights = _new_output(x, x_scales, bias, dtype, *pieces), operand_from(*pieces)
    rows, d = (x, y) if x.dim() == 2 else (x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1]))
    options = options_for(y, is_invariant)
    if x_scales is None:
        linear(rows, weights, d, bias=bias, weight_only=weight_only, power_of_two_scales=power_of_two, options=options)
    else:
        gemm((rows, x_scales.flatten(0, -2)[: len(rows)]), weights, d, bias=bias, options=options)
    return y


def _mlp(x: Any, activation: list[int], numbers: list[float], *given: Any) -> Any:
    y = x.new_empty(x.shape)
    mlp(
        x.reshape(-1, x.shape[-1]),
        output=y.view(-1, y.shape[-1]),
        activation=activation_from(activation, numbers),
        options=options_for(y, given[-1]),
        **keywords_from(iter(given), "gate_up down", "gate_up_bias down_bias weight_only power_of_two_scales"),
    )
    return y


# Unlike those of `ferrogemm.torch`, they choose their options when they run, and not when they are traced.
_operators = torch.library.Library("ferrogemm", "FRAGMENT")
_operators.define(
    f"engine_linear(Tensor x, Tensor? x_scales, Tensor? bias, ScalarType dtype, {operands('weights')}, {_SWITCHES}) "
    "-> Tensor"
)
_operators.impl("engine_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("ferrogemm::engine_linear", _new_output, lib=_operators)
_operators.define(
    f"engine_mlp(Tensor x, {ACTIVATION}, {operands('gate_up', 'down')}, Tensor? gate_up_bias, Tensor? down_bias, "
    f"{_SWITCHES}) -> Tensor"
)
_operators.impl("engine_mlp", _mlp, "CompositeExplicitAutograd")
torch.library.register_fake("ferrogemm::engine_mlp", lambda x, *_: x.new_empty(x.shape), lib=_operators)
engine_linear, engine_mlp = torch.ops.ferrogemm.engine_linear.default, torch.ops.ferrogemm.engine_mlp.default


@dataclasses.dataclass(frozen=True)
class ExpertSizes:
    """All that a layer's plan depends on but its tokens, and so known before its weights are."""

    format: Format
    dtype: Any
    device: int
    experts: int
    top_k: int
    width: int
    inner: int
    activation: Swiglu
    is_invariant: bool
    #: The experts of all ranks, if ids are mapped to those here.
    mapped_from: int = 0
    has_quantized_tokens: bool = False

    def why_not(self) -> str | None:
        return _why_slow(functools.partial(_plan, self, 64))

    def workspace_bytes(self, tokens: int) -> int:
        return _plan(self, tokens).workspace_bytes


@functools.lru_cache(4096)
def _plan(sizes: ExpertSizes, tokens: int) -> Explanation:
    def tensor(dtype: DType, *shape: int) -> Tensor:
        return Tensor(0, dtype, shape, device=sizes.device)

    output = tensor(DTYPES[sizes.dtype], tokens, sizes.width)
    quantized = tensor(DType.E4M3, tokens, sizes.width), tensor(DType.F32, tokens, -(-sizes.width // BLOCK))
    gate_up, down = (
        sizes.format.describe(sizes.dtype, sizes.experts, *shape, device=sizes.device)
        for shape in (
            (sizes.inner * (1 + (sizes.activation.kind != Activation.RELU2)), sizes.width),
            (sizes.width, sizes.inner),
        )
    )
    return explain_moe(
        quantized if sizes.has_quantized_tokens else output,
        tensor(DType.I32, tokens, sizes.top_k),
        tensor(DType.F32, tokens, sizes.top_k),
        gate_up,
        down,
        output,
        expert_map=tensor(DType.I32, sizes.mapped_from) if sizes.mapped_from else None,
        activation=sizes.activation,
        weight_only=sizes.format.weight_only,
        options=_options(sizes.is_invariant, False),
    )


class Experts(NamedTuple):
    gate_up: Any
    down: Any
    gate_up_bias: Any
    down_bias: Any
    activation: Swiglu
    weight_only: bool
    is_invariant: bool

    def run(self, tokens: Any, ids: Any, weights: Any, output: Any = None, **keywords: Any) -> Any:
        """`keywords` are those of `moe`."""
        arguments = tokens, ids, weights, self.gate_up, self.down
        keywords |= {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        keywords |= {"activation": self.activation, "weight_only": self.weight_only}
        if torch.compiler.is_compiling():
            return traced_moe(*arguments, options=_TRACED[self.is_invariant], **keywords)
        output = torch.empty_like(tokens) if output is None else output
        return moe(*arguments, output, options=options_for(output, self.is_invariant), **keywords)


_TRACED = {is_invariant: _options(is_invariant, False) for is_invariant in (False, True)}
