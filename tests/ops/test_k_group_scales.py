"""The two layouts of the scales of groups along K. Neither may be read as the other."""

from dataclasses import replace

import numpy as np
import pytest
from support.formats import E4M3_VALUES, dequantize, encode
from support.groups import ends_of, integers
from support.k_groups import KGrouped
from support.layers import blank, floats
from support.memory import POISON, Placed, row_major, transposed, with_workspace
from support.products import cdiv
from support.quantized import random_values, reference, spread

import ferrogemm
from ferrogemm import CPU, DType, InvalidArgumentError, Operand, Packing, UnsupportedError


def multiply(device, a, b, d, **layout):
    placed = {kind: integers(device, values) for kind, values in layout.items() if kind != "alignment"}
    keywords = layout | {kind: each.tensor for kind, each in placed.items()}
    with_workspace(device, ferrogemm.k_grouped_gemm, ferrogemm.explain_k_grouped_gemm, a, b, d.tensor, **keywords)
    return d.values()


class OnGrid:
    """Operands as any quantiser call makes them. Columns of no group hold NaN."""

    def __init__(self, device, ranges, k, packing=Packing.PLAIN, layout=row_major, scale_type=DType.F32):
        random, self.device, self.placed, self.operands, values = np.random.default_rng(k), device, [], [], []
        is_live = np.isin(np.arange(k), np.concatenate([np.arange(*each) for each in ranges]))
        for rows in (150, 72):
            codes, scales = random.integers(-3, 4, (rows, k)), random.choice([0.5, 1, 2], (rows, cdiv(k, 128)))
            data = Placed(device, np.where(is_live, encode(codes, DType.E4M3), POISON), DType.E4M3, layout)
            self.placed += [data, floats(device, scales, scale_type)]
            self.operands.append(Operand(data.tensor, self.placed[-1].tensor, packing=packing))
            values.append(dequantize(codes, scales, 1))
        self.exact = np.stack([values[0][:, slice(*each)] @ values[1][:, slice(*each)].T for each in ranges])
        self.d = blank(device, self.exact.shape)

    def run(self, **layout):
        return multiply(self.device, *self.operands, self.d, **layout)


def ranges_of(sizes, alignment=1):
    return [(end - size, end) for size, end in zip(sizes, ends_of(sizes, alignment), strict=True)]


def assert_refused(device, run, d, exact, spoilt, words):
    """Only the CPU context can see the layout in time."""
    if device == CPU:
        with pytest.raises(InvalidArgumentError, match=words):
            run()
        assert d.is_untouched()
    else:
        np.testing.assert_array_equal(
            run(), np.where(np.isin(np.arange(len(exact)), spoilt)[:, None, None], np.nan, exact)
        )


@pytest.mark.parametrize("sizes", [[1, 1], [64, 64], [100, 156], [130, 0, 1, 64, 300, 0, 128], [7] * 70])
@pytest.mark.parametrize("layout", [row_major, transposed])
def test_scales_too_few_for_the_groups_are_on_the_grid(device, sizes, layout):
    product = OnGrid(device, ranges_of(sizes), sum(sizes), layout=layout)
    np.testing.assert_array_equal(product.run(sizes=sizes), product.exact)


@pytest.mark.parametrize("scale_type", [DType.F32, DType.UE8M0X4])
def test_scales_that_say_that_they_are_on_the_grid(device, scale_type):
    stated = {"packing": Packing.SCALES_ON_GRID, "scale_type": scale_type}
    for ranges, k, layout in [
        (ranges_of([100, 100]), 200, {"sizes": [100, 100]}),
        ([(140, 150), (150, 150), (150, 400)], 1000, {"offsets": [140, 150, 150, 400]}),
        (ranges_of([3, 0, 300, 9], 256), 1024, {"ends": ends_of([3, 0, 300, 9], 256), "alignment": 256}),
    ]:
        product = OnGrid(device, ranges, k, **stated)
        np.testing.assert_array_equal(product.run(**layout), product.exact)


def test_scales_that_say_that_they_are_by_groups(device):
    product = KGrouped(device, [100, 100], 40, 24, layout=transposed)
    stated = [
        each._replace(scales=replace(each.scales, shape=(each.scales.shape[0], 2)), packing=Packing.SCALES_BY_GROUPS)
        for each in product.operands
    ]
    d = blank(device, product.product.shape)
    multiply(device, *stated, d, sizes=[100, 100])
    np.testing.assert_array_equal(d.values(), product.product)


def test_scales_that_fit_both_layouts_must_mean_the_same_in_both(device):
    aligned = OnGrid(device, ranges_of([256, 0, 100]), 356)
    np.testing.assert_array_equal(aligned.run(sizes=[256, 0, 100]), aligned.exact)
    product = OnGrid(device, ranges_of([100, 100]), 200)
    assert_refused(device, lambda: product.run(sizes=[100, 100]), product.d, product.exact, [1], "SCALES_ON_GRID")


@pytest.mark.parametrize("layout", ["by_groups", transposed])
@pytest.mark.parametrize(("columns", "spoilt"), [(2, [1, 3]), (0, [0, 1, 3])])
def test_a_group_whose_scales_run_out(device, layout, columns, spoilt):
    sizes = [128, 256, 0, 250]
    product = KGrouped(device, sizes, 40, 24, layout=layout)
    short = [
        each._replace(scales=replace(each.scales, shape=(each.scales.shape[0], columns))) for each in product.operands
    ]
    d = blank(device, product.product.shape)
    assert_refused(device, lambda: multiply(device, *short, d, sizes=sizes), d, product.product, spoilt, "need 5")


@pytest.mark.parametrize("kind", ["sizes", "offsets", "ends"])
@pytest.mark.parametrize("layout", [row_major, transposed])
@pytest.mark.parametrize("source", [DType.BF16, DType.F32])
def test_the_quantiser_gives_each_group_scales_of_its_own(device, kind, layout, source):
    sizes, alignment = [130, 0, 1, 64, 300, 0, 128] + [5] * 30, 16 if kind == "ends" else 1
    ranges = ranges_of(sizes, alignment)
    k = ranges[-1][1] + 9
    groups = {"sizes": sizes, "offsets": [0, *np.cumsum(sizes)], "ends": ends_of(sizes, alignment)}[kind]
    values, placed = floats(device, random_values(70, k), source, layout), integers(device, groups, dtype=DType.I64)
    data, scales = blank(device, (70, k), DType.E4M3), blank(device, (70, cdiv(k, 128) + len(sizes)))
    operand = data.tensor, scales.tensor
    ferrogemm.quantize(values.tensor, operand, **{kind: placed.tensor}, alignment=alignment)

    codes, own_scales, restored = np.full((70, k), np.nan), [], []
    for begin, end in ranges:
        part = values.values()[:, begin:end]
        if part.size:
            of_group, codes[:, begin:end] = reference(part, (1, 128), DType.E4M3, False)
            own_scales.append(of_group)
            part = codes[:, begin:end] * spread(of_group, (1, 128), part.shape)
        restored.append(part.astype(np.float64))
    own_scales = np.hstack(own_scales)
    np.testing.assert_array_equal(E4M3_VALUES[data.bits()], codes)
    np.testing.assert_array_equal(
        scales.values(),
        np.pad(own_scales, [(0, 0), (0, scales.shape[1] - own_scales.shape[1])], constant_values=np.nan),
    )
    found = multiply(
        device, operand, operand, blank(device, (len(sizes), 70, 70)), **{kind: groups}, alignment=alignment
    )
    for of_group, part in zip(found, restored, strict=True):
        assert (np.abs(of_group - part @ part.T) <= 2e-3 * (np.abs(part) @ np.abs(part).T)).all()


def test_what_the_quantiser_refuses_with_groups():
    values, sizes, data = np.ones((4, 200), np.float32), np.array([100, 100]), blank(CPU, (4, 200), DType.E4M3)
    with pytest.raises(InvalidArgumentError, match=r"one more for each group, needs \[4, 4\]"):
        ferrogemm.quantize(values, (data.tensor, np.empty((4, 2), np.float32)), sizes=sizes)
    with pytest.raises(UnsupportedError, match="1x128 blocks"):
        ferrogemm.quantize(values, Operand(data.tensor, np.empty((4, 9), np.float32), 1, 32), sizes=sizes)
    assert data.is_untouched()


@pytest.mark.parametrize("sizes", [[1, 1], [100, 100], [20, 30]])
def test_the_torch_quantiser_serves_any_groups(device, sizes):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("ferrogemm.torch")
    x = torch.ones(1, max(sum(sizes), 2 * sizes[1]), device="cpu" if device == CPU else "cuda")
    x[:, 128:] = 2
    q, d = ops.quantize(x), x.new_empty(2, 1, 1)
    ferrogemm.k_grouped_gemm(q, q, d, sizes=torch.tensor(sizes, device=x.device))
    assert d.flatten().tolist() == pytest.approx(
        [part.square().sum().item() for part in x[0, : sum(sizes)].split(sizes)]
    )
