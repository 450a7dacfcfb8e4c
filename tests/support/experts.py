"""A random mixture-of-experts layer, and what NumPy makes of it."""

import numpy as np

import ferrogemm
from ferrogemm import CPU, DType, Operand, Options, Swiglu

from .formats import E4M3_VALUES, dequantize
from .groups import integers
from .layers import Weights, blank, floats, relative_error, rounded, through_e4m3
from .memory import Placed, column_major, with_workspace
from .products import cdiv

GPT_OSS = Swiglu(interleave=1, limit=1.5, alpha=1.702, beta=1)


def swiglu(both, act):
    """`both` has a row's gate and up values on its last axis."""
    is_up = np.arange(both.shape[-1]) // (act.interleave or both.shape[-1] // 2) % 2 == 1
    gate, up = both[..., ~is_up], both[..., is_up]
    gate, up = np.minimum(gate, act.limit), np.clip(up, -act.limit, act.limit)
    with np.errstate(over="ignore"):
        return gate / (1 + np.exp(-act.alpha * gate)) * (up + act.beta)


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


class Layer:
    def __init__(
        self, device, name="fp8", tokens=9, top_k=3, experts=5, model_width=160, width=80, output=DType.F32, layouts=()
    ):
        self.device = device
        random = np.random.default_rng([tokens, width])
        self.x, self.shares = (
            rounded(random.normal(size=(tokens, model_width)), DType.BF16),
            random.random((tokens, top_k)),
        )
        self.ids = random.integers(-1, experts + 1, (tokens, top_k))
        self.gate_up = Weights(device, name, (experts, 2 * width, model_width), layouts=layouts)
        self.down = Weights(device, name, (experts, model_width, width), layouts=layouts)
        self.biases = {
            "gate_up_bias": random.normal(size=(experts, 2 * width)),
            "down_bias": random.normal(size=(experts, model_width)),
        }
        self.placed = {name: floats(device, values) for name, values in self.biases.items()}
        self.placed |= {"tokens": floats(device, self.x, DType.BF16), "weights": floats(device, self.shares)}
        self.placed["ids"] = Placed(device, np.zeros(self.ids.shape, np.uint64), DType.I64, column_major)
        self.output = blank(device, (tokens, model_width), output)

    def write_ids(self):
        self.placed["ids"].write(self.ids.astype(np.int64).view(np.uint64))

    def arguments(self, biased=False):
        self.write_ids()
        tensors = {name: placed.tensor for name, placed in self.placed.items() if biased or name not in self.biases}
        return tensors | {"gate_up": self.gate_up.operand, "down": self.down.operand, "output": self.output.tensor}

    def run(self, biased=False, **keywords):
        self.output.poison()
        with_workspace(self.device, ferrogemm.moe, ferrogemm.explain_moe, **self.arguments(biased) | keywords)
        return self.output.values()

    def expected(
        self, biased=False, activation=None, power_of_two_scales=False, weights_before_down=False, block_k=0, nudge=1
    ):
        act, total = activation or Swiglu(), np.zeros(self.x.shape)
        x = self.gate_up.inputs(self.x, block_k, power_of_two_scales)
        for (token, slot), expert in np.ndenumerate(self.ids):
            if 0 <= expert < len(self.down.values):
                first_bias, second_bias = (bias[expert] * biased for bias in self.biases.values())
                hidden = swiglu(self.gate_up.values[expert] @ x[token] + first_bias, act)
                before, after = (self.shares[token, slot], 1)[:: 1 if weights_before_down else -1]
                hidden = self.down.inputs(hidden * before, block_k, power_of_two_scales, nudge)
                total[token] += after * (self.down.values[expert] @ hidden + second_bias)
        return total

    def verify(self, label="", **keywords):
        # A hidden value on the edge between two codes may round either way, and the tensor cores move more of them.
        error = relative_error(self.output.values(), self.expected(**keywords))
        assert error < (5e-4 if self.device == CPU else 8e-3), f"{error} {label}"

    def check(self, options=(), **keywords):
        self.run(options=Options(**dict(options)), **keywords)
        self.verify(f"{options} {keywords}", **keywords)
