"""Products grouped along K: every layout, empty and ragged groups, dead columns, graphs, and each kernel."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.formats import encode
from support.groups import integers
from support.k_groups import KGrouped
from support.memory import POISON, Placed, padded, row_major, transposed, with_workspace
from support.products import PRODUCT_KERNELS, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Operand, Options, Packing, Tensor, UnsupportedError

RAGGED = [130, 0, 1, 64, 300, 0, 128]


STORAGE = [
    (DType.E4M3, "by_groups"),
    (DType.E4M3, transposed),
    (DType.E4M3, row_major),
    (DType.BF16, transposed),
    (DType.F16, transposed),
    (DType.BF16, padded(8)),
]


@pytest.mark.parametrize(("data", "layout"), STORAGE)
@pytest.mark.parametrize("output", [DType.F32, DType.BF16])
@pytest.mark.parametrize("accumulate", [False, True])
def test_sizes_offsets_and_ends(device, data, layout, output, accumulate):
    product = KGrouped(device, RAGGED, 150, 136, data=data, layout=layout, output=output)
    product.check("sizes", RAGGED, accumulate=accumulate)
    product.check("offsets", [0, *product.ends], accumulate=accumulate)
    spaced = KGrouped(device, RAGGED, 33, 70, data=data, layout=layout, output=output, alignment=160)
    spaced.check("ends", spaced.ends, alignment=160, accumulate=accumulate)


@pytest.mark.parametrize(("data", "layout"), [STORAGE[0], STORAGE[3]])
@pytest.mark.parametrize(
    ("sizes", "m", "n"),
    [([128, 0, 256] * 43, 128, 128), ([128, 256], 192, 3072), ([384, 256], 1408, 1408), ([0, 0], 8, 8)],
    ids=["skipped groups", "odd tiles", "odd square", "all empty"],
)
def test_layouts_that_broke_other_libraries(device, data, layout, sizes, m, n):
    KGrouped(device, sizes, m, n, data=data, layout=layout).check("sizes", sizes)


def test_groups_read_in_place_beside_repacked_ones(device):
    for sizes in ([144, 0, 16, 256, 7, 9, 128, 0], [128, 48, 0, 3, 13, 320, 16, 16]):
        KGrouped(device, sizes, 150, 136, layout="by_groups").check("sizes", sizes)


def test_a_16_bit_operand_that_ends_at_an_unmapped_page(gpu):
    product = KGrouped(gpu, [70, 3], 64, 64, data=DType.BF16)
    live = np.ascontiguousarray(product.placed[0].bits()[:, :73].T)
    with cuda.before_unmapped_page(live) as address:
        product.operands[0] = Tensor(address, DType.BF16, (64, 73), (1, 64), gpu)
        product.operands[1] = replace(product.operands[1], shape=(64, 73))
        product.check("sizes", [70, 3])


@pytest.mark.parametrize("data", [DType.E4M3, DType.BF16])
def test_hostile_sizes_are_clamped(device, data):
    product = KGrouped(device, [100, 0, 20, 0], 40, 24, data=data)
    product.check("sizes", [100, -(2**31), 20, -1])
    product.check("offsets", [-5, 100, 7, 120, -(2**31)])
    # The last groups reach the poison after K's live columns, and stop at the tensors' ends.
    layout = integers(device, [100, 0, 2**31 - 1, 2**31 - 1])
    with_workspace(
        device,
        ferrogemm.k_grouped_gemm,
        ferrogemm.explain_k_grouped_gemm,
        *product.operands,
        product.d.tensor,
        sizes=layout.tensor,
    )
    assert np.array_equal(product.d.values()[[0, 1, 3]], product.product[[0, 1, 3]])


@pytest.mark.parametrize(("data", "layout"), [STORAGE[0], STORAGE[3]])
def test_a_thousand_replays_beside_a_busy_stream(gpu, data, layout):
    sizes, stream = [128, 256] * 4, cuda.new_stream()
    product, counts = KGrouped(gpu, sizes, 768, 2048, data=data, layout=layout), integers(gpu, [0] * 8)
    arguments, keywords = (*product.operands, product.d.tensor), {"c": product.d.tensor, "sizes": counts.tensor}
    size = ferrogemm.explain_k_grouped_gemm(*arguments, **keywords).workspace_bytes
    workspace = Placed(gpu, np.full(size, POISON, np.uint8), DType.UE8M0)
    with cuda.capture(stream) as replay:
        ferrogemm.k_grouped_gemm(
            *arguments,
            **keywords,
            workspace=workspace.tensor,
            options=Options(dependent_launch=True),
            stream=stream,
            context=Context.cuda(gpu),
        )
    counts.write(sizes)
    cuda.late_copy(cuda.new_stream(), milliseconds=10, blocks=60, shared_bytes=48 << 10)
    for _ in range(1000):
        replay()
    product.verify(product.start + 1000 * product.product)


def test_more_than_two_gibibytes_of_k(gpu):
    m, n, sizes = 7168, 128, [300032 - 128, 128]
    k, layout = sum(sizes), integers(gpu, sizes)
    one, d = Placed(gpu, encode([1], DType.F32), DType.F32), Placed(gpu, np.zeros((2, m, n), np.uint32), DType.F32)
    with cuda.filled(m * k, 0x38) as ones:
        a, b = (
            Operand(
                Tensor(ones, DType.E4M3, (rows, k), device=gpu),
                Tensor(one.tensor.address, DType.F32, (rows, k // 128), (0, 0), gpu),
                packing=Packing.BY_GROUPS,
            )
            for rows in (m, n)
        )
        size = ferrogemm.explain_k_grouped_gemm(a, b, d.tensor, sizes=layout.tensor).workspace_bytes
        with cuda.filled(size, POISON) as workspace:
            ferrogemm.k_grouped_gemm(
                a, b, d.tensor, sizes=layout.tensor, workspace=Tensor(workspace, DType.UE8M0, (size,), device=gpu)
            )
            assert (d.values() == np.array(sizes)[:, None, None]).all()


def test_bad_arguments_and_the_slow_path():
    product, sizes, h100 = (
        KGrouped(CPU, [128], 32, 32),
        Tensor(0, DType.I32, (1,)),
        Context.model("h100", path="hopper"),
    )
    (a, b), d = product.operands, product.d.tensor
    explain = functools.partial(ferrogemm.explain_k_grouped_gemm, context=h100)
    with pytest.raises(InvalidArgumentError, match=r"a size for each group: \[1\]"):
        explain(a, b, d, sizes=Tensor(0, DType.I32, (2,)))
    with pytest.raises(InvalidArgumentError, match="packed by groups"):
        explain(a._replace(packing=Packing.BY_GROUPS), b, d, sizes=sizes)
    with pytest.raises(UnsupportedError, match="1x128 scales on both"):
        explain(a, Operand(b.data, Tensor(0, DType.F32, (1, 1)), 128), d, sizes=sizes)
    with pytest.raises(InvalidArgumentError, match="cover the same groups"):
        explain(a, Operand(b.data, Tensor(0, DType.F32, (32, 2))), d, sizes=sizes)
    along_k = KGrouped(CPU, [128], 32, 32, data=DType.BF16, layout=row_major)
    assert "not contiguous across its rows" in explain(*along_k.operands, d, sizes=sizes).text


@functools.cache
def ragged_product(device, data):
    return KGrouped(device, RAGGED, 330, 392, data=data)


def takes_k_groups(kernel):
    if kernel.startswith("sm120"):
        return False
    if kernel.startswith("portable"):
        return format_of(kernel) in ("scales1x128", "16bit") and "_16x" not in kernel
    is_in_chunks = all(int(side) % 64 == 0 for side in kernel.split("_")[1].split("x"))
    return format_of(kernel) == "scales1x128" or (format_of(kernel) == "16bit" and is_in_chunks)


@pytest.mark.parametrize("kernel", list(filter(takes_k_groups, PRODUCT_KERNELS)))
def test_every_kernel(gpu, kernel):
    product = ragged_product(gpu, DType.BF16 if format_of(kernel) == "16bit" else DType.E4M3)
    for share in ("none", "weights", "tokens") if kernel.startswith(("wide_128x128", "wide_128x256")) else ("none",):
        product.check("sizes", RAGGED, kernel=f"{kernel},share={share}", sm_budget=5)
