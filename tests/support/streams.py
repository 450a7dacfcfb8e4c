"""A random hyper-connection, and what NumPy makes of it."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Options

from .experts import sigmoid
from .layers import blank, floats, rounded
from .memory import row_major, with_workspace

SETTINGS = {"norm_epsilon": 0.3, "pre_epsilon": 0.02, "post_scale": 1.5, "sinkhorn_epsilon": 0.01}
SETTINGS |= {"sinkhorn_iterations": 3, "y_epsilon": 0.2, "y_scale": 0.7}


def new_mixes(streams, weights, mix_scales, mix_biases, settings):
    flat = streams.reshape(len(streams), weights.shape[1])
    normed = flat @ weights.T / np.sqrt((flat**2).mean(1, keepdims=True) + settings["norm_epsilon"])
    pre, post, comb = np.split(normed * np.repeat(mix_scales, [4, 4, 16]) + mix_biases, [4, 8], 1)
    comb, epsilon = np.exp(comb).reshape(-1, 4, 4), settings["sinkhorn_epsilon"]
    comb = comb / comb.sum(2, keepdims=True) + epsilon
    for axis in ([1, 2] * settings["sinkhorn_iterations"])[:-1]:
        comb = comb / (comb.sum(axis, keepdims=True) + epsilon)
    return sigmoid(pre) + settings["pre_epsilon"], sigmoid(post) * settings["post_scale"], comb


class Boundary:
    """The new streams are exact in BF16, and the weights in TF32."""

    def __init__(self, device, tokens, width, *, shifted=False, layout=row_major):
        random, self.device = np.random.default_rng([tokens, width]), device
        sixteen = {"x": random.integers(-3, 4, (tokens, width)), "residual": random.integers(-3, 4, (tokens, 4, width))}
        self.values = sixteen | {
            "post_mix": random.integers(-4, 5, (tokens, 4)) / 4,
            "comb_mix": random.integers(-4, 5, (tokens, 4, 4)) / 4,
            "weights": rounded(random.normal(size=(24, 4 * width)) / (4 * width) ** 0.5, DType.BF16),
            "mix_scales": np.array([0.5, 1, 1.5]),
            "mix_biases": random.normal(size=24),
            "norm_weights": random.normal(size=width),
        }
        self.values |= {"pre_mix": random.random((tokens, 4))} if shifted else {}
        self.placed = {
            name: floats(device, values, DType.BF16 if name in sixteen else DType.F32, layout)
            for name, values in self.values.items()
        }
        self.outputs = {"new_residual": blank(device, (tokens, 4, width), DType.BF16)}
        self.outputs |= {"new_pre_mix": blank(device, (tokens, 4)), "new_post_mix": blank(device, (tokens, 4))}
        self.outputs |= {"new_comb_mix": blank(device, (tokens, 4, 4)), "y": blank(device, (tokens, width), DType.BF16)}

    def launch(self, options=(), **changes):
        given = {name: placed.tensor for name, placed in (self.placed | self.outputs).items()} | SETTINGS | changes
        functions = ferrogemm.hyper_connection, ferrogemm.explain_hyper_connection
        with_workspace(self.device, *functions, **given, options=Options(**dict(options)))

    def expected(self):
        given = self.values
        streams = np.einsum("tj,th->tjh", given["post_mix"], given["x"])
        streams += np.einsum("tij,tih->tjh", given["comb_mix"], given["residual"])
        mixes = new_mixes(streams, given["weights"], given["mix_scales"], given["mix_biases"], SETTINGS)
        summed = np.einsum("tj,tjh->th", given.get("pre_mix", mixes[0]), streams)
        y = summed * given["norm_weights"] / np.sqrt((summed**2).mean(1, keepdims=True) + SETTINGS["y_epsilon"])
        return streams, *mixes, y * SETTINGS["y_scale"]

    def check(self, **options):
        self.launch(options)
        limits = [(0, 0), *[(1e-4, 1e-5)] * 3, (2**-6, 1e-3)]
        for (name, placed), expected, limit in zip(self.outputs.items(), self.expected(), limits, strict=True):
            np.testing.assert_allclose(placed.values(), expected, *limit, err_msg=name)
