"""Random dense and grouped products. All their results are exact."""

import numpy as np
from support import prenorm as thin_product
from support.formats import decode, encode
from support.fp8_output import Fp8Output
from support.groups import DEAD, INT_MAX, INT_MIN, Grouped, check_signals, ends_of, ids_of
from support.k_groups import KGrouped
from support.memory import Placed, padded, transposed, with_workspace
from support.products import Product
from support.streams import Boundary

import ferrogemm
from ferrogemm import DType, Options

from .draw import FLOATS

ALPHAS = [1, 1, 1, 1, -0.5, 4, 0]


def dense(draw):
    name, keywords, step = draw.operands()
    keywords["types"] |= {"d": draw.choice(FLOATS)} | {
        addend: draw.choice(FLOATS) for addend in ("c", "bias") if draw.chance(0.3)
    }
    if name == "" and not draw.is_tidy and draw.chance(0.3):
        keywords["blocks"] = (128, 128)
    size = (
        draw.size(draw.choice([20, 600])),
        draw.size(draw.choice([300, 2000])),
        draw.size(draw.choice([600, 3000]), step),
    )
    batch = (draw.randint(0, 4),) if draw.chance(0.2) and np.prod(size) < 1e8 else ()
    product = Product(draw.device, *size, batch=batch, alpha=draw.choice(ALPHAS), **keywords)
    draw.run(lambda options: product.check(**options), name)
    if product.types.get("c") == product.types["d"]:
        product.d.write(product.placed["c"].bits())
        product.launch(replacing={"c": product.d.tensor}, **draw.options())
        product.verify("in place")


def fp8_output(draw):
    name, keywords, step = draw.operands()
    product = Product(
        draw.device, draw.size(300), draw.size(1200, draw.choice([1, 32])), draw.size(600, step), **keywords
    )
    scale_type = draw.choice([DType.F32, DType.UE8M0, DType.UE8M0X4])
    tiled = scale_type == DType.UE8M0X4 and draw.chance(0.5)
    output = Fp8Output(product, scale_type, tiled=tiled, layout=draw.layout(), scale_layout=draw.layout())
    settings = draw.choice([{"clamp": 20}, {"clamp": 70.3}, {}, {"clamped_count": None}, {"clamped_count": None}])
    draw.run(lambda options: output.check(**settings, options=Options(**options)), name)


def head_gaps(draw):
    _, keywords, step = draw.operands()
    heads, count = (draw.size(128, 8, 8), draw.size(128, 8), draw.size(128, 8)), draw.randint(1, 5)
    product = Product(draw.device, draw.size(300), count * (heads[0] + heads[2]), draw.size(1000, step), **keywords)
    is_written = np.tile(np.repeat([True, False, True], heads), count)
    expected = np.full((len(product.expected()), len(is_written)), np.nan)
    expected[:, is_written] = product.expected()
    d = Placed(draw.device, np.full(expected.shape, 0xFFFF, np.uint16), DType.BF16, draw.layout())
    given = product.arguments({"d": d.tensor}) | {"heads": heads, "options": Options(**draw.options())}
    with_workspace(draw.device, ferrogemm.gemm, ferrogemm.explain_gemm, **given)
    np.testing.assert_array_equal(d.values(), expected)


def summed_batches(draw):
    data, output = draw.choice([DType.BF16, DType.F16]), draw.choice(FLOATS)
    size, layouts = [draw.size(200) for _ in range(3)], {side: draw.operand_layout(data) for side in "ab"}
    product = Product(draw.device, *size, batch=(draw.size(40),), data=data, layouts=layouts)
    exact = (product.operand_values("a") @ product.operand_values("b").swapaxes(1, 2)).sum(0) + 5
    d = Placed(draw.device, encode(np.full(size[:2], 5), output), output, draw.layout())
    given = product.arguments({"d": d.tensor, "c": d.tensor}) | {"options": Options(**draw.options())}
    with_workspace(draw.device, ferrogemm.gemm, ferrogemm.explain_gemm, **given, sum_batches=True)
    np.testing.assert_array_equal(d.values(), decode(encode(exact, output), output))


def groups_of_rows(kind, layout, groups, m, alignment):
    """What ferrogemm.h says that a layout means, whatever it holds."""
    if kind == "ids":
        return np.where((layout >= 0) & (layout < groups), layout, DEAD)
    ids, furthest = np.full(m, DEAD), 0
    if kind == "offsets":
        furthest, layout = max(layout[0], 0), layout[1:]
    for group, value in enumerate(layout):
        start = -(-furthest // alignment) * alignment if kind == "ends" else furthest
        end = start + max(value, 0) if kind == "sizes" else max(value, 0)
        ids[start:end], furthest = group, max(furthest, end)
    return ids


def contiguous(draw):
    name, keywords, step = draw.operands()
    groups, kind = draw.size(draw.choice([4, 40]), least=1), draw.choice(["ids", "ends", "offsets", "sizes"])
    sizes = [draw.size(1000 // groups) * draw.chance(0.8) for _ in range(groups)]
    alignment = draw.choice([1, 8, 24, 64, 128]) if kind in ("ids", "ends") else 1
    ids = np.append(ids_of(sizes, alignment), [DEAD] * draw.choice([0, draw.size(300)]))
    layouts = {"ids": ids, "ends": ends_of(sizes, alignment), "offsets": np.cumsum([0, *sizes]), "sizes": sizes}
    layout = draw.hostile(draw.arrays.permutation(ids) if kind == "ids" and draw.chance(0.1) else layouts[kind])
    truth = groups_of_rows(kind, layout, groups, len(ids), alignment)
    keywords |= {
        "output": draw.choice(FLOATS),
        "bias": draw.choice([None, None, *FLOATS[1:]]),
        "alpha": draw.choice(ALPHAS),
    }
    product = Grouped(draw.device, truth, groups, draw.size(1600 // groups + 100), draw.size(1000, step), **keywords)
    settings = {"expected_rows": draw.choice([0, draw.size(500)])}
    if kind in ("ids", "ends"):
        settings |= {"alignment": alignment, "zero_padding": draw.chance(0.4)}
    draw.run(lambda options: product.check(kind, layout, options=options, **settings), name)


def masked(draw):
    name, keywords, step = draw.operands()
    groups = draw.size(draw.choice([4, 40]), least=1)
    capacity, n = draw.size(1200 // groups), draw.size(1600 // groups + 100, least=1)
    counts = draw.hostile([draw.size(max(capacity, 1)) * draw.chance(0.8) for _ in range(groups)])
    keywords |= {"output": draw.choice(FLOATS), "alpha": draw.choice(ALPHAS)}
    product = Grouped.masked(draw.device, counts, capacity, n, draw.size(1000, step), **keywords)
    settings = {"expected_rows": draw.choice([0, draw.size(500)])}
    if draw.chance(0.3):
        draw.run(lambda options: check_signals(product, counts, options=options, **settings), name)
    else:
        draw.run(lambda options: product.check("counts", counts, options=options, **settings), name)


def k_grouped(draw):
    data, kind = draw.choice([DType.E4M3, DType.E4M3, DType.BF16, DType.F16]), draw.choice(["sizes", "ends", "offsets"])
    sizes = np.array([draw.size(400) * draw.chance(0.8) for _ in range(draw.randint(1, 8))])
    alignment = draw.choice([1, 16, 128, 160]) if kind == "ends" else 1
    layout = draw.choice([transposed, draw.operand_layout(data), "by_groups" if data == DType.E4M3 else transposed])
    storage = {"data": data, "layout": layout, "alignment": alignment, "output": draw.choice(FLOATS), "spare": 0}
    product = KGrouped(draw.device, sizes, draw.size(400, least=1), draw.size(400, least=1), **storage)
    values = sizes if kind == "sizes" else product.ends
    if draw.chance(0.5):
        # These clamp to the same groups.
        values = np.where(sizes == 0, draw.choice([-1, INT_MIN]), values)
        values[-1] = INT_MAX if sizes[-1] else values[-1]
    values = [draw.choice([0, -9]), *values] if kind == "offsets" else values
    settings = {"accumulate": draw.chance(0.5), "alignment": alignment * (kind == "ends"), "alpha": draw.choice(ALPHAS)}
    kernels = "scales1x128" if data == DType.E4M3 else "16bit"
    draw.run(lambda options: product.check(kind, values, **settings, **options), kernels)


def prenorm(draw):
    size, splits = (draw.size(600), draw.size(70, least=1), draw.size(3000)), draw.choice([(), (draw.randint(1, 40),)])
    thin_product.check(draw.device, *size, splits, padded(8) if draw.is_tidy else draw.layout(), **draw.options())


def hyper_connection(draw):
    size = draw.size(100), draw.size(1500, least=1)
    Boundary(draw.device, *size, shifted=draw.chance(0.5), layout=draw.layout()).check(**draw.options())
