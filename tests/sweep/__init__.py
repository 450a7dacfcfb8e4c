"""Each kind of random problem, and how many of a hundred are of that kind."""

from . import casts, layers, logits, products

SHARES = {products.dense: 19, products.contiguous: 12, products.masked: 9, products.k_grouped: 7}
SHARES |= {products.head_gaps: 2, products.summed_batches: 2, products.prenorm: 3}
SHARES |= {
    layers.linear: 8,
    layers.moe: 9,
    layers.mlp: 3,
    layers.router: 2,
    layers.gate_up: 5,
    layers.activate: 2,
    layers.route: 2,
    layers.combine: 2,
}
SHARES |= {logits.windowed: 4, logits.paged: 4, casts.quantize: 4, casts.convert_scales: 1}
