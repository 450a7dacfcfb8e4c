"""Shapes, types and layouts of the dense product, each compared exactly."""

import itertools

import numpy as np
import pytest
from support.formats import E4M3_VALUES, dequantize
from support.memory import (
    aligned_column_major,
    backwards,
    batch_in_the_middle,
    column_major,
    every_other,
    padded,
    row_major,
)
from support.products import Product

from ferrogemm import CPU, DType

OUTPUTS = [DType.BF16, DType.F16, DType.F32]
SCALES = [DType.F32, DType.BF16, DType.UE8M0, DType.UE8M0X4]
# On a GPU these reach a narrow kernel with a split, a wide one, and a portable one.
ONE_FOR_EACH_FAMILY = [(5, 200, 1408), (300, 392, 656), (70, 136, 360)]


@pytest.mark.parametrize("m", [1, 3, 16, 17, 64, 133, 257])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (8, 16), (33, 64), (128, 128), (576, 1024), (264, 144), (130, 360)])
def test_shapes(device, m, n, k):
    Product(device, m, n, k).check()


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("addends", [(), ("c",), ("bias",), ("c", "bias")])
def test_outputs_and_addends(device, size, output, addends):
    Product(device, *size, types=dict.fromkeys(("d", *addends), output)).check()


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
def test_addends_have_their_own_types_and_strides(device, size):
    types = {"d": DType.F16, "c": DType.F32, "bias": DType.BF16}
    Product(device, *size, types=types, layouts={"c": column_major, "bias": every_other}).check()


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
@pytest.mark.parametrize("output", OUTPUTS)
def test_c_may_be_d(device, size, output):
    product = Product(device, *size, types={"d": output, "c": output})
    product.d.write(product.placed["c"].bits())
    product.launch(replacing={"c": product.d.tensor})
    product.verify()


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(SCALES, SCALES)))
def test_scale_types(device, size, a_type, b_type):
    for layout in (row_major, column_major, aligned_column_major, backwards):
        layouts = {"a_scales": layout, "b_scales": layout}
        Product(device, *size, types={"a_scales": a_type, "b_scales": b_type}, layouts=layouts).check()


@pytest.mark.parametrize("blocks", [(1, 1), (128, 128), (128, 1)])
def test_other_scale_blocks(device, blocks):
    Product(device, 150, 200, 384, blocks=blocks).check()


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
@pytest.mark.parametrize("name", ["a", "b", "d"])
@pytest.mark.parametrize("layout", [padded(16, 16), padded(16, 3), column_major, backwards, every_other])
def test_strides(device, size, name, layout):
    Product(device, *size, layouts={name: layout}).check()


@pytest.mark.parametrize("name", ["a", "b", "d"])
@pytest.mark.parametrize("m", [5, 300])
def test_odd_base_address(device, name, m):
    product = Product(device, m, 200, 256, offsets={name: 1})
    product.check()
    assert product.explain().slow == (device != CPU and name != "d")


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("k", [7, 360])
def test_padded_rows_let_the_tuned_kernels_take_any_k(device, m, k):
    product = Product(device, m, 203, k, layouts=dict.fromkeys(("a", "b", "d"), padded(16)))
    product.check()
    assert not product.explain().slow


@pytest.mark.parametrize("m", [2, 130])
def test_a_vocabulary_of_odd_size(device, m):
    product = Product(device, m, 50257, 128)
    product.check()
    assert not product.explain().slow


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
@pytest.mark.parametrize("layout", [row_major, batch_in_the_middle])
@pytest.mark.parametrize("addends", [(), ("c", "bias")])
def test_batches(device, size, layout, addends):
    layouts = dict.fromkeys(("a", "a_scales", "d"), layout)
    Product(device, *size, batch=(3,), layouts=layouts, types=dict.fromkeys(addends, DType.F32)).check()


@pytest.mark.parametrize("size", ONE_FOR_EACH_FAMILY)
@pytest.mark.parametrize("shared", ["a", "b"])
def test_an_operand_without_a_batch_axis_serves_every_batch(device, size, shared):
    single = Product(CPU, *size).values
    Product(device, *size, batch=(3,), values={name: single[name] for name in (shared, f"{shared}_scales")}).check()


@pytest.mark.parametrize(("batch", "m", "n"), [((), 0, 8), ((), 8, 0), ((0,), 8, 8)])
def test_an_empty_output_is_success(device, batch, m, n):
    product = Product(device, m, n, 128, batch=batch)
    assert product.run().size == 0


@pytest.mark.parametrize("addends", [(), ("c",), ("c", "bias")])
def test_k_of_zero_leaves_the_addends(device, addends):
    Product(device, 70, 100, 0, types=dict.fromkeys(addends, DType.BF16)).check()


@pytest.mark.parametrize("size", [(4, 512, 2048), (200, 512, 2048), (70, 136, 360)])
def test_random_values_against_fp64(device, size):
    m, n, k = size
    random, finite = np.random.default_rng(1), np.flatnonzero(np.isfinite(E4M3_VALUES)).astype(np.uint8)
    codes = {"a": random.choice(finite, (m, k)), "b": random.choice(finite, (n, k))}
    product = Product(device, *size, types={"d": DType.F32})
    real = {}
    for side, block in product.blocks.items():
        scales = random.uniform(1e-4, 1e-2, product.values[f"{side}_scales"].shape).astype(np.float32)
        product.placed[side].write(codes[side])
        product.placed[f"{side}_scales"].write(scales.view(np.uint32))
        real[side] = dequantize(E4M3_VALUES[codes[side]], scales, *block)
    error = np.abs(product.run() - real["a"] @ real["b"].T)
    # Hopper's tensor cores keep about 13 bits within a block of 128.
    assert (error <= (1e-6 if device == CPU else 1e-3) * (np.abs(real["a"]) @ np.abs(real["b"]).T)).all()
