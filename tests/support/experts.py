"""A random mixture-of-experts layer, and what NumPy makes of it."""

import math

import numpy as np

import ferrogemm
from ferrogemm import CPU, Activation, DType, Operand, Options, Swiglu

from .formats import E4M3_VALUES, dequantize
from .groups import integers
from .layers import Weights, blank, floats, relative_error, rounded, through_e4m3
from .memory import Placed, column_major, with_workspace
from .products import cdiv

GPT_OSS = Swiglu(interleave=1, limit=1.5, alpha=1.702, beta=1)


ACTIVATIONS = [
    Swiglu(kind=Activation.SILU_THEN_CLAMP, limit=0.5),
    Swiglu(kind=Activation.GELU),
    Swiglu(kind=Activation.GELU_TANH, limit=2, beta=0.5),
    Swiglu(kind=Activation.SITU, alpha=1.5, beta=2),
    Swiglu(kind=Activation.SITU, alpha=4),
    RELU2 := Swiglu(kind=Activation.RELU2),
]


def swiglu(both, act):
    """`both` has a row's gate and up values on its last axis."""
    if act.kind == Activation.RELU2:
        return np.maximum(both, 0) ** 2
    is_up = np.arange(both.shape[-1]) // (act.interleave or max(both.shape[-1] // 2, 1)) % 2 == 1
    gate, up = both[..., ~is_up], both[..., is_up]
    held, held_up = np.minimum(gate, act.limit), np.clip(up, -act.limit, act.limit) + act.beta
    if act.kind == Activation.SITU:
        return (
            act.alpha
            * np.tanh(gate / act.alpha)
            * sigmoid(gate)
            * (act.beta * np.tanh(up / act.beta) if act.beta else up)
        )
    if act.kind == Activation.SILU_THEN_CLAMP:
        return np.minimum(gate * sigmoid(act.alpha * gate), act.limit) * held_up
    if act.kind == Activation.GELU:
        return held * (1 + np.vectorize(math.erf, otypes="d")(held / 2**0.5)) / 2 * held_up
    if act.kind == Activation.GELU_TANH:
        return held * (1 + np.tanh((2 / np.pi) ** 0.5 * (held + 0.044715 * held**3))) / 2 * held_up
    return held * sigmoid(act.alpha * held) * held_up


def sigmoid(values):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-values))


class FeedForward:
    """The weights of an MLP, or with `experts` of each. `form` is "joined", "apart" (two tensors) or "ungated"."""

    def __init__(self, device, name, model_width, width, experts=(), form="joined", layouts=(), scale_type=DType.UE8M0):
        def weights(*shape, seed=()):
            return Weights(device, name, (*experts, *shape), scale_type=scale_type, layouts=layouts, seed=seed)

        self.gate_up = weights(width << (form == "joined"), model_width)
        self.up, self.down = (
            weights(width, model_width, seed=[1]) if form == "apart" else None,
            weights(model_width, width),
        )

    def operands(self, prefix=""):
        return {prefix + name: each.operand for name in ("gate_up", "up", "down") if (each := getattr(self, name))}

    def result(self, x, activation, expert=(), biases=(0, 0), share=1, block_k=0, power_of_two=False, nudge=1):
        x = self.gate_up.inputs(x, block_k, power_of_two)
        both = np.concatenate([x @ each.values[expert].T for each in (self.gate_up, self.up) if each], -1)
        hidden = self.down.inputs(swiglu(both + biases[0], activation) * share, block_k, power_of_two, nudge)
        return hidden @ self.down.values[expert].T + biases[1]


class Hidden:
    """Room for an activation: E4M3 with a scale for each `block_k`, or with 0, BF16."""

    def __init__(self, device, rows, width, block_k):
        self.block_k, self.data = block_k, blank(device, (rows, width), DType.E4M3 if block_k else DType.BF16)
        self.scales = blank(device, (rows, cdiv(width, block_k or 1)))
        self.operand = Operand(self.data.tensor, self.scales.tensor, 1, block_k) if block_k else self.data.tensor

    def verify(self, exact, live, power_of_two=False):
        block_k = self.block_k
        found = (
            dequantize(E4M3_VALUES[self.data.bits()], self.scales.values(), 1, block_k)
            if block_k
            else self.data.values()
        )
        assert np.isnan(found[~live]).all()
        exact = exact[live]
        low, high = (
            through_e4m3(exact, block_k, power_of_two, nudge) if block_k else rounded(exact * nudge, DType.BF16)
            for nudge in (0.9999, 1.0001)
        )
        assert (np.abs(found[live] - low) <= np.abs(high - low) + 1e-4 * np.abs(exact) + 1e-6).all()


def check_routing(device, chosen, experts, **options):
    ids, outputs = (
        integers(device, chosen),
        [blank(device, shape, DType.I32) for shape in (experts + 1, chosen.size, chosen.shape)],
    )
    ferrogemm.moe_route(ids.tensor, *(output.tensor for output in outputs), options=Options(**options))
    offsets, sources, places = (output.bits().view(np.int32).ravel() for output in outputs)
    keys = np.where((chosen < 0) | (chosen > experts), experts, chosen).ravel()
    order = np.argsort(keys, kind="stable")
    assert np.array_equal(offsets, np.searchsorted(keys[order], np.arange(experts + 1)))
    assert np.array_equal(sources, np.where(keys[order] < experts, order // chosen.shape[1], -1))
    assert np.array_equal(places, np.where(keys < experts, np.argsort(order), -1))


class Layer(FeedForward):
    def __init__(
        self,
        device,
        name="fp8",
        tokens=9,
        top_k=3,
        experts=5,
        model_width=160,
        width=80,
        output=DType.F32,
        layouts=(),
        **keywords,
    ):
        super().__init__(device, name, model_width, width, (experts,), layouts=layouts, **keywords)
        self.shared, self.shared_gate, self.identities = None, None, 0
        self.device = device
        random = np.random.default_rng([tokens, width])
        self.x, self.shares = (
            rounded(random.normal(size=(tokens, model_width)), DType.BF16),
            random.random((tokens, top_k)),
        )
        self.ids = random.integers(-1, experts + 1, (tokens, top_k))
        self.biases = {
            "gate_up_bias": random.normal(size=(experts, width << (keywords.get("form") != "ungated"))),
            "down_bias": random.normal(size=(experts, model_width)),
        }
        self.placed = {name: floats(device, values) for name, values in self.biases.items()}
        self.placed |= {
            "tokens": floats(device, self.x, DType.F16 if name == "fp16" else DType.BF16),
            "weights": floats(device, self.shares),
        }
        self.placed["ids"] = Placed(device, np.zeros(self.ids.shape, np.uint64), DType.I64, column_major)
        self.output = blank(device, (tokens, model_width), output)

    def share(self, name, width, has_gate=False, **keywords):
        """Adds shared experts."""
        self.shared = FeedForward(self.device, name, self.x.shape[1], width, **keywords)
        if has_gate:
            self.shared_gate = rounded(np.random.default_rng(0).normal(size=self.x.shape[1]) / 16, DType.BF16)
            self.placed["shared_gate"] = floats(self.device, self.shared_gate, DType.BF16)
        return self

    def write_ids(self):
        self.placed["ids"].write(self.ids.astype(np.int64).view(np.uint64))

    def arguments(self, biased=False):
        self.write_ids()
        tensors = {name: placed.tensor for name, placed in self.placed.items() if biased or name not in self.biases}
        tensors |= self.operands() | (self.shared.operands("shared_") if self.shared else {})
        return tensors | {"output": self.output.tensor, "identity_experts": self.identities}

    def run(self, biased=False, **keywords):
        self.output.poison()
        with_workspace(self.device, ferrogemm.moe, ferrogemm.explain_moe, **self.arguments(biased) | keywords)
        return self.output.values()

    def expected(
        self, biased=False, activation=None, power_of_two_scales=False, weights_before_down=False, block_k=0, nudge=1
    ):
        act, total = activation or Swiglu(), np.zeros(self.x.shape)
        count, rounding = len(self.down.values), {"power_of_two": power_of_two_scales, "nudge": nudge}
        for expert in range(count):
            tokens, slots = np.nonzero(self.ids == expert)
            before, after = (self.shares[tokens, slots, None], 1)[:: 1 if weights_before_down else -1]
            biases = [bias[expert] * biased for bias in self.biases.values()]
            np.add.at(
                total, tokens, after * self.result(self.x[tokens], act, expert, biases, before, block_k, **rounding)
            )
        total += (
            self.x
            * np.where((self.ids >= count) & (self.ids < count + self.identities), self.shares, 0).sum(1)[:, None]
        )
        if self.shared:
            gate = 1 if self.shared_gate is None else sigmoid(self.x @ self.shared_gate)[:, None]
            total += gate * self.shared.result(self.x, act, **rounding)
        return total

    def verify(self, label="", **keywords):
        # A hidden value on the edge between two codes may round either way, and the tensor cores move more of them.
        error = relative_error(self.output.values(), self.expected(**keywords))
        assert error < (5e-4 if self.device == CPU else 8e-3), f"{error} {label}"

    def check(self, options=(), **keywords):
        self.run(options=Options(**dict(options)), **keywords)
        self.verify(f"{options} {keywords}", **keywords)


class Mlp(FeedForward):
    def __init__(self, device, name="fp8", tokens=9, model_width=160, width=80, output=DType.F32, **keywords):
        super().__init__(device, name, model_width, width, **keywords)
        self.device, random = device, np.random.default_rng([tokens, width])
        self.x = rounded(random.normal(size=(tokens, model_width)), DType.BF16)
        self.biases = random.normal(size=width << (keywords.get("form") != "ungated")), random.normal(size=model_width)
        self.tokens, self.output = (
            floats(device, self.x, DType.F16 if name == "fp16" else DType.BF16),
            blank(device, self.x.shape, output),
        )
        self.placed = {
            name: floats(device, bias) for name, bias in zip(("gate_up_bias", "down_bias"), self.biases, strict=True)
        }

    def arguments(self, biased=False):
        biases = {name: each.tensor for name, each in self.placed.items() if biased}
        return self.operands() | biases | {"tokens": self.tokens.tensor, "output": self.output.tensor}

    def run(self, biased=False, **keywords):
        self.output.poison()
        with_workspace(self.device, ferrogemm.mlp, ferrogemm.explain_mlp, **self.arguments(biased) | keywords)
        return self.output.values()

    def expected(self, biased=False, activation=None, power_of_two_scales=False, nudge=1):
        biases = self.biases if biased else (0, 0)
        return self.result(self.x, activation or Swiglu(), (), biases, power_of_two=power_of_two_scales, nudge=nudge)

    verify, check = Layer.verify, Layer.check
