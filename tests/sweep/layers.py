"""Random linear and mixture-of-experts layers, and the stages of those."""

from dataclasses import replace

import numpy as np
from support import backward, routers
from support.experts import ACTIVATIONS, RELU2, Hidden, Layer, Mlp, check_routing, swiglu
from support.groups import DEAD, integers
from support.layers import CODE_FORMATS, GGUF_FORMATS, WEIGHT_FORMATS, Weights, blank, floats, rounded
from support.memory import padded, with_workspace
from support.products import Product

import ferrogemm
from ferrogemm import DType, Options, Router, Scoring, Swiglu

from .draw import FLOATS, SCALES
from .products import groups_of_rows

#: Half a step of each type, relative to the value.
ROUNDING = {DType.BF16: 2**-8, DType.F16: 2**-11, DType.F32: 2**-24}


def weight_format(draw, names=(*WEIGHT_FORMATS, *CODE_FORMATS, *GGUF_FORMATS, "fp8", "fp8", "bf16")):
    """Its name, layouts for its data and scales, and what K must be a multiple of."""
    name = draw.choice(names)
    dtype = (WEIGHT_FORMATS | CODE_FORMATS | GGUF_FORMATS)[name][0]
    step = 32 if name in GGUF_FORMATS else 16 if draw.is_tidy else 8 if name == "int4" else 2
    return name, (draw.operand_layout(dtype, may_transpose=name in ("bf16", "int4", "int8")), draw.layout()), step


def activation(draw, width):
    interleave = draw.choice([0, 0, *(run for run in (1, 2, 8, 24, 64, 128) if width % run == 0)])
    if draw.chance(0.3):
        return replace(draw.choice(ACTIVATIONS[:-1]), interleave=interleave)
    numbers = {"limit": [np.inf, 1.5, 7], "alpha": [1, 1.702], "beta": [0, 1]}
    return Swiglu(interleave=interleave, **{name: draw.choice(each) for name, each in numbers.items()})


def form_and_activation(draw, width):
    form, act = draw.choice(["joined", "joined", "joined", "apart", "ungated"]), activation(draw, width)
    return form, {"joined": act, "apart": replace(act, interleave=0), "ungated": RELU2}[form]


def assert_near(found, layer, settings):
    expected, low, high = (layer.expected(**settings, nudge=nudge) for nudge in (1, 0.998, 1.002))
    error, size, doubt = (np.linalg.norm(each, axis=1) for each in (found - expected, expected, high - low))
    assert (error <= 0.012 * size + 2 * doubt).all(), (error / (size + 1e-30)).max()


def linear(draw):
    name, layouts, step = weight_format(draw)
    m, n, k = draw.size(draw.choice([16, 300])), draw.size(1200), draw.size(2500, step)
    source, output = DType.BF16 if name == "bf16" else draw.choice(FLOATS), draw.choice(FLOATS)
    x, bias = rounded(draw.arrays.normal(size=(m, k)), source), rounded(draw.arrays.normal(size=n), DType.BF16)
    a, placed_bias = floats(draw.device, x, source, draw.operand_layout(source)), floats(draw.device, bias)
    b = Weights(draw.device, name, (n, k), scale_type=draw.choice(SCALES), layouts=layouts)
    d = floats(draw.device, np.full((m, n), np.nan), output, draw.layout())
    d.poison()
    block_k, power_of_two = 32 * (name == "fp4" and draw.chance(0.5)), draw.chance(0.3)
    given = {"bias": placed_bias.tensor, "block_k": block_k, "power_of_two_scales": power_of_two}
    given |= {"a": a.tensor, "b": b.operand, "d": d.tensor, "options": Options(**draw.options())}
    with_workspace(draw.device, ferrogemm.linear, ferrogemm.explain_linear, **given)
    inputs = b.inputs(x, block_k, power_of_two)
    expected = inputs @ b.values.T + bias
    # The tensor cores keep about 13 bits of each block's sum.
    slack = 2**-8 * np.sqrt(inputs**2 @ b.values.T**2) + 1.01 * ROUNDING[output] * np.abs(expected) + 1e-6
    assert (np.abs(d.values() - expected) <= slack).all()


def moe(draw):
    name, layouts, step = weight_format(draw)
    tokens, top_k, experts = draw.size(draw.choice([2, 16, 150])), draw.randint(1, 6), draw.size(12, least=1)
    step = draw.choice([step, 128])
    model_width, width = draw.size(600, step, least=16), draw.size(300, step, least=16)
    form, act = form_and_activation(draw, width)
    storage = {"form": form, "scale_type": draw.choice(SCALES)}
    layer = Layer(
        draw.device, name, tokens, top_k, experts, model_width, width, draw.choice(FLOATS), layouts, **storage
    )
    layer.identities = draw.choice([0, 0, 0, 1])
    if name != "fp4" and draw.chance(0.3):
        layer.share(draw.choice([name, name, "bf16"]), width * draw.randint(1, 3), draw.chance(0.5), **storage)
    layer.ids = draw.hostile(layer.ids) + 2**32 * (draw.arrays.random(layer.ids.shape) < 0.02)
    biased = draw.chance(0.4)
    settings = {"biased": biased, "activation": act, "power_of_two_scales": draw.chance(0.3)}
    settings |= {
        "weights_before_down": not biased and draw.chance(0.4),
        "block_k": 32 * (name == "fp4" and draw.chance(0.5)),
    }
    table = draw.hostile(draw.arrays.permutation(experts), 0.3) if draw.chance(0.3) else None
    expert_map = None if table is None else integers(draw.device, table)
    found = layer.run(options=Options(**draw.options()), expert_map=expert_map and expert_map.tensor, **settings)
    if table is not None:
        table = np.append(np.where((table >= 0) & (table < experts), table, DEAD), [experts, DEAD])
        layer.ids = table[np.where((layer.ids >= 0) & (layer.ids <= experts), layer.ids, -1)]
    assert_near(found, layer, settings)


def mlp(draw):
    name, layouts, step = weight_format(draw)
    tokens, step = draw.size(draw.choice([2, 600])), draw.choice([step, 128])
    model_width, width = draw.size(600, step, least=16), draw.size(1500, step, least=16)
    form, act = form_and_activation(draw, width)
    storage = {"form": form, "layouts": layouts, "scale_type": draw.choice(SCALES)}
    layer = Mlp(draw.device, name, tokens, model_width, width, draw.choice(FLOATS), **storage)
    settings = {"biased": draw.chance(0.4), "activation": act, "power_of_two_scales": draw.chance(0.3)}
    assert_near(layer.run(options=Options(**draw.options()), **settings), layer, settings)


def router(draw):
    groups, tokens = draw.choice([1, 1, 2, 3, 8, 32]), draw.size(300)
    experts, top_groups = groups * draw.size(draw.choice([256, 768]) // groups, least=2), draw.randint(1, groups)
    shape, dtype = (tokens, draw.randint(1, min(experts // groups * top_groups, 12))), draw.choice(FLOATS)
    settings = {"scoring": draw.choice(list(Scoring)), "groups": groups, "top_groups": top_groups}
    settings |= {"renormalize": draw.chance(0.5), "scale": draw.choice([1, 2.5])}
    logits, bias = rounded(2 * draw.arrays.normal(size=(tokens, experts)), dtype), draw.arrays.normal(size=experts) / 8
    placed = floats(draw.device, logits, dtype, draw.layout()), floats(draw.device, bias, layout=draw.layout())
    ids, weights = blank(draw.device, shape, draw.choice([DType.I32, DType.I64])), blank(draw.device, shape)
    is_corrected = draw.chance(0.5)
    given = Router(logits=placed[0].tensor, correction_bias=placed[1].tensor if is_corrected else None, **settings)
    ferrogemm.choose_experts(None, given, ids.tensor, weights.tensor, options=Options(**draw.options()))
    routers.verify(ids, weights, logits, correction_bias=bias if is_corrected else None, **settings)


def gate_up(draw):
    name, layouts, _ = weight_format(draw, [*WEIGHT_FORMATS, *CODE_FORMATS, "fp8"])
    tokens, experts, k, width = draw.size(200), draw.size(10, least=1), draw.size(700, 16), draw.size(300, least=1)
    weights = Weights(draw.device, name, (experts, 2 * width, k), (-8, -6), draw.choice(SCALES), layouts)
    storage = {"types": {"a_scales": draw.choice(SCALES)}, "layouts": {"a_scales": draw.layout()}}
    storage |= {"block_k": weights.block_k} if weights.block_k else {"data": DType.BF16}
    inputs = Product(draw.device, tokens, 0, k, **storage)
    rows = draw.size(400) if (gathers := draw.chance(0.7)) else tokens
    offsets = draw.hostile(np.sort(draw.arrays.integers(0, rows + 1, experts + 1)))
    sources = draw.hostile(draw.arrays.integers(0, tokens + 1, rows)) if gathers else np.arange(rows)
    placed = {"offsets": integers(draw.device, offsets)} | (
        {"sources": integers(draw.device, sources)} if gathers else {}
    )
    hidden, act = Hidden(draw.device, rows, width, draw.choice([0, 32, 128])), activation(draw, width)
    given = {name: each.tensor for name, each in placed.items()} | {
        "tokens": inputs.arguments()["a"],
        "hidden": hidden.operand,
    }
    given |= {"gate_up": weights.operand, "activation": act, "options": Options(**draw.options())}
    with_workspace(draw.device, ferrogemm.moe_gate_up, ferrogemm.explain_moe_gate_up, **given)

    owners, both = groups_of_rows("offsets", offsets, experts, rows, 1), np.zeros((rows, 2 * width))
    x = np.pad(inputs.operand_values("a"), [(0, 1), (0, 0)])[np.where((sources >= 0) & (sources < tokens), sources, -1)]
    for expert, matrix in enumerate(weights.values):
        both[owners == expert] = x[owners == expert] @ matrix.T
    hidden.verify(swiglu(both, act), owners != DEAD)


def activate(draw):
    rows, width, source = draw.size(300), draw.size(1500, least=1), draw.choice(FLOATS)
    both, act = rounded(3 * draw.arrays.normal(size=(rows, 2 * width)), source), activation(draw, width)
    given, hidden = (
        floats(draw.device, both, source, draw.layout()),
        Hidden(draw.device, rows, width, draw.choice([0, 32, 128])),
    )
    offsets = draw.hostile(np.sort(draw.arrays.integers(0, rows + 1, 4)))
    placed = integers(draw.device, offsets) if draw.chance(0.5) else None
    keywords = {"offsets": placed and placed.tensor, "activation": act, "options": Options(**draw.options())}
    ferrogemm.activate(given.tensor, hidden.operand, **keywords)
    hidden.verify(swiglu(both, act), (groups_of_rows("offsets", offsets, 3, rows, 1) != DEAD) | (placed is None))


def activate_backward(draw):
    rows, width = draw.size(100), draw.size(1500, least=1)
    act, dtype = draw.choice([activation(draw, width), RELU2]), draw.choice(FLOATS)
    backward.check_activation(draw.device, rows, width, act, dtype, draw.layout(), draw.chance(0.3), **draw.options())


def gather(draw):
    tokens, width, block_k = draw.size(100), draw.size(3000), draw.choice([0, 32, 128])
    sources = draw.hostile(draw.arrays.integers(-1, tokens + 1, draw.size(300)))
    backward.check_gather(draw.device, tokens, width, sources, block_k, padded(draw.choice([1, 16])), **draw.options())


def route(draw):
    experts = draw.size(draw.choice([10, 3000]), least=1)
    chosen = draw.hostile(draw.arrays.integers(0, experts, (draw.size(3000), draw.randint(1, 10))))
    check_routing(draw.device, chosen, experts, **draw.options())


def combine(draw):
    rows, width, tokens, top_k = draw.size(300), draw.size(3000), draw.size(60), draw.size(12)
    values, shares = draw.arrays.integers(-8, 9, (rows + 1, width)), draw.arrays.integers(-2, 3, (tokens, top_k))
    chosen = draw.hostile(draw.arrays.integers(0, rows + 1, (tokens, top_k)))
    given, weights, output = (
        floats(draw.device, each, draw.choice(FLOATS), draw.layout())
        for each in (values[:rows], shares, np.zeros((tokens, width)))
    )
    places = integers(draw.device, chosen, draw.layout())
    output.poison()
    ferrogemm.moe_combine(
        given.tensor, places.tensor, output.tensor, weights=weights.tensor, options=Options(**draw.options())
    )
    exists = (chosen >= 0) & (chosen < rows)
    np.testing.assert_array_equal(output.values(), np.einsum("tkh,tk->th", values[chosen * exists], shares * exists))
