"""The backward stages of a layer of experts, against NumPy."""

import numpy as np

import ferrogemm
from ferrogemm import Activation, DType, Operand, Options

from .experts import swiglu
from .groups import integers
from .layers import blank, floats, rounded
from .memory import row_major


def gradient_by_differences(both, upstream, act, step=1e-6):
    gradient = np.empty_like(both)
    is_up = np.arange(both.shape[1]) // (act.interleave or upstream.shape[1]) % 2 == 1
    for side in [~is_up] if act.kind == Activation.RELU2 else [~is_up, is_up]:
        gradient[:, side] = upstream * (swiglu(both + step * side, act) - swiglu(both - step * side, act)) / (2 * step)
    return gradient


def check_activation(device, rows, width, act, dtype=DType.F32, layout=row_major, in_place=False, live=None, **options):
    random = np.random.default_rng([rows, width])
    both = rounded(2 * random.normal(size=(rows, width << (act.kind != Activation.RELU2))), dtype)
    # A clamp has no slope at its corner. A jump that is too small to be seen here is within the tolerance too.
    left, right = (gradient_by_differences(both + shift, np.ones((rows, width)), act) for shift in (-2e-6, 2e-6))
    both[np.abs(left - right) > 5e-5] = 0.25
    upstream, shares = rounded(random.normal(size=(rows, width)), dtype), rounded(random.random((rows, 1)), DType.F32)
    inputs = [floats(device, values, dtype, layout) for values in (both, upstream)]
    outputs = [*(inputs if in_place else (blank(device, each.shape, dtype) for each in inputs)), blank(device, rows)]
    before, weights = [each.values() for each in outputs], floats(device, shares[:, 0])
    offsets = live and integers(device, [live.start, live.start, live.stop])
    ferrogemm.activate_backward(
        *(each.tensor for each in (*inputs, outputs[0])),
        hidden=outputs[1].tensor,
        offsets=offsets and offsets.tensor,
        row_weights=weights.tensor,
        row_weights_gradient=outputs[2].tensor,
        activation=act,
        options=Options(**options),
    )
    hidden, rounding = swiglu(both, act), {DType.BF16: 2**-8, DType.F16: 2**-11, DType.F32: 0}[dtype]
    exact = gradient_by_differences(both, upstream * shares, act), hidden * shares, (hidden * upstream).sum(1)
    for placed, expected, values, least in zip(outputs, before, exact, (3e-4, 3e-4, 3e-4 * width**0.5), strict=True):
        expected[live or slice(None)] = values[live or slice(None)]
        np.testing.assert_allclose(placed.values(), expected, rounding + 1e-4, least)


def check_gather(device, tokens, width, sources, block_k=0, layout=row_major, **options):
    random, dtype = np.random.default_rng([tokens, width]), DType.E4M3 if block_k else DType.BF16
    parts = [floats(device, random.integers(-9, 10, (tokens, width)), dtype, layout)]
    parts += [floats(device, random.random((tokens, -(-width // block_k))), layout=layout)] if block_k else []
    rows, placed = (
        [blank(device, (len(sources), each.shape[1]), each.tensor.dtype) for each in parts],
        integers(device, sources),
    )
    given, written = (
        Operand(side[0].tensor, side[1].tensor if block_k else None, 1, block_k) for side in (parts, rows)
    )
    ferrogemm.moe_gather(given, placed.tensor, written, options=Options(**options))
    chosen = np.where((sources >= 0) & (sources < tokens), sources, tokens)
    for part, found in zip(parts, rows, strict=True):
        np.testing.assert_array_equal(found.bits(), np.pad(part.bits(), [(0, 1), (0, 0)])[chosen])
