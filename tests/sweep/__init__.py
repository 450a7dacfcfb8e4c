"""Each kind of random problem, and how many of a hundred are of that kind."""

from . import casts, layers, logits, products

SHARES = {products.dense: 16, products.contiguous: 10, products.masked: 8, products.k_grouped: 6}
SHARES |= {products.head_gaps: 2, products.summed_batches: 2, products.prenorm: 2}
SHARES |= {products.fp8_output: 3, products.hyper_connection: 2}
SHARES |= {
    layers.linear: 8,
    layers.moe: 9,
    layers.mlp: 3,
    layers.router: 2,
    layers.gate_up: 5,
    layers.activate: 2,
    layers.activate_backward: 2,
    layers.gather: 1,
    layers.route: 2,
    layers.combine: 2,
}
SHARES |= {logits.windowed: 4, logits.paged: 4, casts.quantize: 4, casts.convert_scales: 1}
