"""Every kernel in the catalogue, forced, in each way that it can be launched."""

import functools

import numpy as np
import pytest
from support.memory import aligned_column_major, padded, transposed
from support.products import FORMATS, KERNEL_FORMATS, PRODUCT_KERNELS, Product, format_of, tuned_for

from ferrogemm import DType

TUNED = [name for name in PRODUCT_KERNELS if tuned_for(name)]
WIDE = [name for name in PRODUCT_KERNELS if name.startswith("wide")]
MIXED_TYPES = {"d": DType.F32, "c": DType.BF16, "bias": DType.F16, "a_scales": DType.UE8M0X4, "b_scales": DType.BF16}


@functools.lru_cache(32)
def cached_product(device, operands, m, n, k, mixed=False, batch=(), **types):
    layouts = dict.fromkeys(("a_scales", "b_scales"), aligned_column_major) if k % 256 else {}
    return Product(
        device, m, n, k, batch=batch, types=MIXED_TYPES if mixed else types, layouts=layouts, **KERNEL_FORMATS[operands]
    )


@pytest.fixture
def product(gpu, kernel):
    return functools.partial(cached_product, gpu, format_of(kernel))


@pytest.mark.parametrize("kernel", PRODUCT_KERNELS)
def test_ragged_edges(product, kernel):
    for size in [(1, 8, 16), (77, 200, 128), (50, 520, 384), (130, 72, 272), (389, 1000, 896), (389, 200, 512)]:
        product(*size).check(kernel=kernel)
    product(389, 1001, 640, mixed=True).check(kernel=kernel)
    product(70, 136, 384, batch=(3,)).check(kernel=kernel)


@pytest.mark.parametrize("kernel", PRODUCT_KERNELS)
def test_many_tiles_for_each_block(product, kernel):
    for k in (128, 384):
        product(450, 1400, k).check(kernel=kernel, sm_budget=3)
    product(389, 1001, 640, mixed=True).check(kernel=kernel, sm_budget=2)


@pytest.mark.parametrize("kernel", WIDE)
@pytest.mark.parametrize("output", [DType.BF16, DType.F32])
def test_staged_stores(product, kernel, output):
    options = {"kernel": f"{kernel},split=1", "sm_budget": 3}
    product(270, 600, 256, d=output, bias=DType.F16, c=DType.F32).check(**options)
    in_place = product(270, 600, 256, d=output, c=output)
    in_place.d.write(in_place.placed["c"].bits())
    in_place.launch(replacing={"c": in_place.d.tensor}, **options)
    in_place.verify()


@pytest.mark.parametrize("kernel", [name for name in WIDE if format_of(name) == "16bit"])
def test_a_16_bit_c_that_is_held_during_the_math(product, kernel):
    for k, types in [(64, {"c": DType.F16}), (384, {"c": DType.BF16, "d": DType.F16})]:
        held = product(277, 600, k, batch=(2,), **types)
        assert "do not overlap" not in held.explain(kernel=f"{kernel},split=1").text
        held.check(kernel=f"{kernel},split=1", sm_budget=3)
        held.check(kernel=f"{kernel},share=weights")


@functools.cache
def transposed_product(device, data, sides):
    layouts = dict.fromkeys("ab", padded(8)) | dict.fromkeys(sides, transposed)
    return Product(device, 330, 600, 200, batch=(2,), data=data, layouts=layouts)


@pytest.mark.parametrize("kernel", [name for name in PRODUCT_KERNELS if format_of(name) == "16bit"])
@pytest.mark.parametrize("data", [DType.BF16, DType.F16])
def test_16_bit_types_and_transposes(gpu, kernel, data):
    rows, columns = map(int, kernel.split("_")[1].split("x"))
    shares = {"none": (rows, columns)}
    if kernel in WIDE:
        shares |= {"tokens": (rows // 2, columns), "weights": (rows, columns // 2)}
    for sides in ("", "a", "b", "ab"):
        for share, boxes in shares.items():
            if kernel not in TUNED or all(
                box % 64 == 0 for side, box in zip("ab", boxes, strict=True) if side in sides
            ):
                options = {"dependent_launch": True, "constant_weights": True}
                transposed_product(gpu, data, sides).check(kernel=f"{kernel},share={share},early=2", **options)


@pytest.mark.parametrize("kernel", [name for name in TUNED if not name.startswith("wide_128x256")])
def test_splits(product, kernel):
    for splits in range(2, 9):
        product(21, 200, 2432).check(kernel=f"{kernel},split={splits}")
    # The loading warps then wait long for their stages.
    product(21, 200, 2432).check(kernel=f"{kernel},split=2,stages=2")
    product(21, 200, 2432, d=DType.F16).check(kernel=f"{kernel},split=4")
    product(133, 131, 1152, mixed=True).check(kernel=f"{kernel},split=3")


@pytest.mark.parametrize("kernel", [name for name in WIDE if not name.startswith("wide_128x256")])
def test_a_split_with_addends(product, kernel):
    product(133, 200, 1152, bias=DType.F16).check(kernel=f"{kernel},split=3")
    in_place = product(133, 200, 1152, c=DType.BF16, bias=DType.F32)
    in_place.d.write(in_place.placed["c"].bits())
    in_place.launch(replacing={"c": in_place.d.tensor}, kernel=f"{kernel},split=2")
    in_place.verify()


@pytest.mark.parametrize("kernel", WIDE)
@pytest.mark.parametrize("share", ["weights", "tokens"])
def test_multicast(product, kernel, share):
    for budget in (0, 5):
        for size in [(9, 24, 128), (450, 1400, 384), (389, 1000, 896)]:
            product(*size).check(kernel=f"{kernel},share={share}", sm_budget=budget)
    # FP16 output takes the general variant, with its stores among the math.
    product(450, 1400, 384, d=DType.F16).check(kernel=f"{kernel},share={share}", sm_budget=5)


@pytest.mark.parametrize("kernel", TUNED)
def test_early_loads_and_the_shallowest_pipeline(product, kernel):
    share = ",share=weights" if kernel in WIDE else ""
    for settings in (",early=16", ",stages=2,early=3,late_trigger=1", f"{share},early=4"):
        for size in [(77, 200, 128), (389, 1000, 896)]:
            product(*size).check(kernel=kernel + settings, dependent_launch=True, constant_weights=True)


@pytest.mark.parametrize("operands", KERNEL_FORMATS)
def test_the_kernels_of_a_path_agree_bit_for_bit_without_a_split(gpu, gpu_path, operands):
    random = np.random.default_rng(2)
    product = Product(
        gpu, 70, 264, 1280, types={"d": DType.F32, "bias": DType.F32, "c": DType.F32}, **KERNEL_FORMATS[operands]
    )
    for placed in product.placed.values():
        if placed.tensor.dtype in (DType.I8, DType.U4X8):
            continue
        shape = placed.shape
        floats = (random.random(shape, np.float32) - 0.4).view(np.uint32)
        by_type = {DType.E4M3: random.integers(0, 256, shape) & 0xF7, DType.BF16: floats >> 16}
        # Some rows' scales are too far apart to fold.
        by_type |= {DType.E2M1: random.integers(0, 256, shape), DType.UE8M0: 127 - random.geometric(0.35, shape)}
        if not placed.tensor.dtype.name.startswith("GGUF"):
            placed.write(by_type.get(placed.tensor.dtype, floats))
    # Those that batch_invariant takes.
    kernels = [kernel for kernel in PRODUCT_KERNELS if format_of(kernel) == operands]
    tuned = [
        name for name in kernels if name in TUNED and not ("_16x" in name and operands not in ("fp4x32", *FORMATS))
    ]
    tuned = ["mixed_64x128_fp4", "mixed_128x128_fp4"] if operands == "fp4" else tuned
    portable = [name for name in kernels if name not in TUNED and "_16x" not in name]
    for of_path in filter(None, [portable, [name for name in tuned if tuned_for(name) == gpu_path]]):
        first, *others = (product.run(kernel=kernel, batch_invariant=True) for kernel in of_path)
        assert np.isfinite(first).all()
        assert all(np.array_equal(first, other) for other in others)
