"""Integers as torch makes them, scales as checkpoints store them, and messages in the caller's words."""

import numpy as np
import pytest
from support.experts import Layer
from support.groups import Grouped, ends_of, ids_of, integers
from support.k_groups import KGrouped
from support.layers import Weights, blank, floats, relative_error
from support.logits import Paged, Windowed
from support.memory import every_other, with_workspace
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of

import ferrogemm
from ferrogemm import Context, DType, InvalidArgumentError, UnsupportedError

SIZES = [130, 0, 1, 64]
# Its low half is a valid index, so it shows if that alone is read.
WRAPS = 2**32 + 1
SCALED_KERNELS = [name for name in PRODUCT_KERNELS if not format_of(name).startswith(("16bit", "gguf"))]


def longs(device, values, *layout):
    return integers(device, values, *layout, dtype=DType.I64)


def test_every_layout_of_rows_in_64_bits(device):
    packed, spaced = (Grouped(device, ids_of(SIZES, alignment), 4, 72, 256) for alignment in (1, 128))
    packed.check("sizes", [130, -WRAPS, 1, WRAPS], index_type=DType.I64)
    packed.check("offsets", [1 - 2**32, 130, 130, 131, WRAPS], index_type=DType.I64)
    spaced.check("ends", ends_of(SIZES, 128), index_type=DType.I64, zero_padding=True)
    spaced.check("ids", np.where(spaced.ids < 0, WRAPS, spaced.ids), index_type=DType.I64, zero_padding=True)
    Grouped.masked(device, [3, 0, 70], 70, 72, 256).check("counts", [3, 1 - 2**32, WRAPS], index_type=DType.I64)


@pytest.mark.parametrize("data", [DType.E4M3, DType.BF16])
def test_groups_along_k_in_64_bits(device, data):
    KGrouped(device, SIZES, 40, 72, data=data, spare=0).check("sizes", [130, -WRAPS, 1, WRAPS], index_type=DType.I64)


def test_an_expert_map_in_64_bits(device):
    layer = Layer(device)
    expert_map = longs(device, [0, 1, WRAPS, 3, 4])
    layer.run(expert_map=expert_map.tensor)
    layer.ids[layer.ids == 2] = -1
    layer.verify()


@pytest.mark.parametrize("name", ["fp8", "fp8_rows"])
def test_the_stages_of_a_layer_in_64_bits(device, name):
    layer = Layer(device, name, width=128)
    offsets, sources, places = (blank(device, shape, DType.I64) for shape in (6, 27, (9, 3)))
    given = layer.arguments()
    ferrogemm.moe_route(given["ids"], offsets.tensor, sources.tensor, places.tensor)
    is_live = (layer.ids >= 0) & (layer.ids < 5)
    assert offsets.bits()[-1] == is_live.sum()
    assert (places.bits().view(np.int64)[~is_live] == -1).all()
    places.write(np.where(is_live, places.bits(), WRAPS))
    placed = [blank(device, *each) for each in (((9, 160), DType.E4M3), ((9, 2),), ((27, 128), DType.E4M3), ((27, 1),))]
    tokens, hidden = ((data.tensor, scales.tensor) for data, scales in (placed[:2], placed[2:]))
    results, first = blank(device, (27, 160)), (ferrogemm.moe_gate_up, ferrogemm.explain_moe_gate_up)
    ferrogemm.quantize(given["tokens"], tokens)
    with_workspace(device, *first, tokens, given["gate_up"], offsets.tensor, hidden, sources=sources.tensor)
    ferrogemm.grouped_gemm(hidden, given["down"], results.tensor, offsets=offsets.tensor)
    ferrogemm.moe_combine(results.tensor, places.tensor, given["output"], weights=given["weights"])
    layer.verify()


def test_the_indexer_in_64_bits(device):
    windowed = Windowed(device, [0, 5, 100], [300, 70, 300], 300)
    windowed.edges = [longs(device, [1 - 2**32, 5, 100]), longs(device, [300, 70, WRAPS], every_other)]
    windowed.check(fill=True)
    paged = Paged(device, [[300, 301], [0, 17]])
    short = paged.schedule(3)
    paged.lengths, paged.page_table = longs(device, [[300, 301], [1 - 2**32, 17]]), longs(device, paged.table)
    assert np.array_equal(paged.schedule(3).bits(), short.bits())
    paged.check(short)


@pytest.mark.parametrize(
    "formats", [each for name, each in KERNEL_FORMATS.items() if not name.startswith(("16bit", "gguf"))]
)
@pytest.mark.parametrize("m", [3, 150])
def test_fp16_scales(device, formats, m):
    Product(device, m, 136, 416, types={"a_scales": DType.F16, "b_scales": DType.F16}, **formats).check()


@pytest.mark.parametrize("kernel", SCALED_KERNELS)
def test_every_kernel_reads_fp16_scales(gpu, kernel):
    types = {"a_scales": DType.F16, "b_scales": DType.F16}
    Product(gpu, 40, 136, 416, types=types, **KERNEL_FORMATS[format_of(kernel)]).check(kernel=kernel)


@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_fp16_scales_in_layers_and_in_dequantize(device, name):
    layer = Layer(device, name, width=128)
    layer.gate_up, layer.down = (
        Weights(device, name, each.values.shape, (-22, -3), DType.F16) for each in (layer.gate_up, layer.down)
    )
    layer.check()
    values = blank(device, layer.down.values.shape)
    ferrogemm.dequantize(layer.down.operand, values.tensor)
    np.testing.assert_array_equal(values.values(), layer.down.values)
    weights, x = Weights(device, name, (72, 256), scale_type=DType.F16), floats(device, np.ones((2, 256)))
    d = blank(device, (2, 72))
    with_workspace(device, ferrogemm.linear, ferrogemm.explain_linear, x.tensor, weights.operand, d.tensor)
    assert relative_error(d.values(), x.values() @ weights.values.T) < 1e-3


@pytest.mark.parametrize(
    ("data", "scales", "words"),
    [
        (np.zeros((8, 64), np.uint8), np.zeros((8, 4), np.uint8), r"b.data has type uint8, .*view FP4 as int8"),
        (np.zeros((8, 16), np.int32), np.zeros((8, 4), np.uint8), r"b.data has type int32, "),
        (np.zeros((8, 128), np.int8), np.zeros((8, 1), np.float32), r"b.data is \[8, 128\] of int8, .* two FP4"),
        (np.zeros((8, 64), np.int8), np.zeros((8, 4), np.int32), r"b.scales is \[8, 4\] of int32, .* four UE8M0"),
    ],
)
def test_a_message_names_the_type_that_was_passed(data, scales, words):
    for call in (ferrogemm.linear, ferrogemm.explain_linear):
        with pytest.raises((InvalidArgumentError, UnsupportedError), match=words):
            call(np.zeros((2, 128), np.float32), (data, scales), np.zeros((2, 8), np.float32))


def test_so_do_those_of_other_operations():
    codes, halves = np.zeros((8, 64), np.uint8), np.zeros((1, 8, 8), np.float16)
    with pytest.raises(InvalidArgumentError, match=r"input is \[8, 64\] of uint8.*view FP4 as int8"):
        ferrogemm.repack_fp4((codes, codes[:, :4]), codes)
    with pytest.raises(InvalidArgumentError, match="layout has type uint8"):
        ferrogemm.grouped_gemm(halves[0], halves, halves[0].copy(), sizes=codes[0, :1])


def test_a_slower_way_is_marked_with_its_reason():
    def tensor(dtype, *shape, strides=None):
        return ferrogemm.Tensor(0, dtype, shape, strides)

    h100, a100 = (Context.model(card, path=path) for card, path in (("h100", "hopper"), ("a100", "portable16")))
    for rows in (1, 512):
        weights = ferrogemm.Tensor(2, DType.GGUF_Q4_K, (4096, 4096))
        gguf = tensor(DType.F32, rows, 4096), weights, tensor(DType.F32, rows, 4096)
        plan = ferrogemm.explain_linear(*gguf, context=h100)
        assert plan.slow
        assert "do not start at multiples of 16 bytes" in plan.text
        assert plan.estimated_microseconds > 4
        plan = ferrogemm.explain_linear(*gguf, context=a100)
        assert (plan.slow, plan.estimated_microseconds) == (False, None)
    experts = tensor(DType.GGUF_Q8_0, 8, 256, 512), tensor(DType.GGUF_Q8_0, 8, 512, 128)
    routing = tensor(DType.BF16, 9, 512), tensor(DType.I32, 9, 2), tensor(DType.F32, 9, 2)
    assert ferrogemm.explain_moe(*routing, *experts, routing[0], context=h100).slow
    a = tensor(DType.E4M3, 256, 256), tensor(DType.F32, 256, 2)
    across = tensor(DType.E4M3, 256, 256, strides=(1, 256)), tensor(DType.F32, 2, 2)
    plan = ferrogemm.explain_gemm(a, across, tensor(DType.BF16, 256, 256), context=h100)
    assert plan.slow
    assert "It copies b" in plan.text
