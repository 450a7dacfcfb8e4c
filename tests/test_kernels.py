"""Every kernel in the catalogue, forced, in each way that it can be launched."""

import functools

import numpy as np
import pytest
from support.memory import aligned_column_major
from support.products import Product

import ferrogemm
from ferrogemm import DType

KERNELS = ferrogemm.kernel_names()
TUNED = [name for name in KERNELS if not name.startswith("general")]
WIDE = [name for name in KERNELS if name.startswith("wide")]
MIXED_TYPES = {"d": DType.F32, "c": DType.BF16, "bias": DType.F16, "a_scales": DType.UE8M0X4, "b_scales": DType.BF16}


@pytest.fixture(scope="module")
def product(gpu):
    @functools.cache
    def make(m, n, k, mixed=False, batch=()):
        layouts = {"a_scales": aligned_column_major} if k % 256 else {}
        return Product(gpu, m, n, k, batch=batch, types=MIXED_TYPES if mixed else {}, layouts=layouts)

    return make


@pytest.mark.parametrize("kernel", KERNELS)
def test_ragged_edges(product, kernel):
    for size in [(1, 8, 16), (77, 200, 128), (130, 72, 272), (389, 1000, 896), (389, 200, 512)]:
        product(*size).check(kernel=kernel)
    product(389, 1001, 640, mixed=True).check(kernel=kernel)
    product(70, 136, 384, batch=(3,)).check(kernel=kernel)


@pytest.mark.parametrize("kernel", KERNELS)
def test_many_tiles_for_each_block(product, kernel):
    for k in (128, 384):
        product(450, 1400, k).check(kernel=kernel, sm_budget=3)
    product(389, 1001, 640, mixed=True).check(kernel=kernel, sm_budget=2)


@pytest.mark.parametrize("kernel", TUNED)
def test_splits(product, kernel):
    for splits in range(2, 9):
        product(21, 200, 2432).check(kernel=f"{kernel},split={splits}")
    # The loading warps then wait long for their stages.
    product(21, 200, 2432).check(kernel=f"{kernel},split=2,stages=2")
    product(133, 131, 1152, mixed=True).check(kernel=f"{kernel},split=3")


@pytest.mark.parametrize("kernel", WIDE)
@pytest.mark.parametrize("share", ["weights", "tokens"])
def test_multicast(product, kernel, share):
    for budget in (0, 5):
        for size in [(9, 24, 128), (450, 1400, 384), (389, 1000, 896)]:
            product(*size).check(kernel=f"{kernel},share={share}", sm_budget=budget)


@pytest.mark.parametrize("kernel", TUNED)
def test_early_loads_and_the_shallowest_pipeline(product, kernel):
    share = ",share=weights" if kernel in WIDE else ""
    for settings in (",early=16", ",stages=2,early=3,late_trigger=1", f"{share},early=4"):
        for size in [(77, 200, 128), (389, 1000, 896)]:
            product(*size).check(kernel=kernel + settings, dependent_launch=True, constant_weights=True)


def test_the_tuned_kernels_agree_bit_for_bit_without_a_split(gpu):
    random = np.random.default_rng(2)
    product = Product(gpu, 70, 264, 1280, types={"d": DType.F32, "bias": DType.F32, "c": DType.F32})
    for name, placed in product.placed.items():
        shape = placed.tensor.shape
        is_data = name in ("a", "b")
        placed.write(
            random.integers(0, 256, shape) & 0xF7 if is_data else random.random(shape, np.float32).view(np.uint32)
        )
    first, *others = (product.run(kernel=f"{kernel},split=1") for kernel in TUNED)
    assert np.isfinite(first).all()
    assert all(np.array_equal(first, other) for other in others)
