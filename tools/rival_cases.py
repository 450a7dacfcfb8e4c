"""The calls that against_deep_gemm.py makes."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ferrogemm.deep_gemm import utils


@dataclass
class Case:
    """`call` takes the library. The result is `outputs`, or what it returns; `live` picks the part that is defined."""

    call: Callable[[Any], Any]
    outputs: tuple[Any, ...] = ()
    live: Callable[[Any], Any] = torch.clone

    def result(self, library: Any) -> Any:
        for output in self.outputs:
            output.fill_(1)
        returned = self.call(library)
        return torch.cat([self.live(output).flatten().float() for output in self.outputs or (returned,)])


def randn(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=dtype)


def integers(values: Any) -> Any:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def tokens(*shape: int) -> tuple[Any, Any]:
    data, scales = utils.per_token_cast_to_fp8(randn(*shape), False)
    return data, utils.get_mn_major_tma_aligned_tensor(scales)


def sizes_near(mean: int, count: int, step: int = 1) -> list[int]:
    draw = random.Random(mean + count)
    return [utils.align(int(mean * draw.uniform(0.7, 1.3)), step) for _ in range(count)]


def bf16_dense(layout: str, accumulator: str, m: int, n: int, k: int) -> Case:
    a, b = randn(*((k, m) if layout[0] == "t" else (m, k))), randn(*((k, n) if layout[1] == "n" else (n, k)))
    d = randn(m, n, dtype=torch.float32 if accumulator == "+fp32" else torch.bfloat16)
    return Case(lambda library: getattr(library, f"bf16_gemm_{layout}")(a, b, d, d if accumulator else None), (d,))


def bf16_contiguous(layout: str, groups: int, rows: int, n: int, k: int) -> Case:
    ids = integers(
        [i for group, size in enumerate(sizes_near(rows, groups)) for i in [group] * size + [-1] * (-size % 128)]
    )
    a, b, d = randn(len(ids), k), randn(groups, *((k, n) if layout == "nn" else (n, k))), randn(len(ids), n)
    name = f"m_grouped_bf16_gemm_{layout}_contiguous"
    return Case(lambda library: getattr(library, name)(a, b, d, ids), (d,), lambda out: out[ids >= 0])


def bf16_masked(groups: int, rows: int, n: int, k: int) -> Case:
    a, b, d, counts = (
        randn(groups, 256, k),
        randn(groups, n, k),
        randn(groups, 256, n),
        integers(sizes_near(rows, groups)),
    )
    is_live = torch.arange(256, device="cuda") < counts[:, None]
    return Case(
        lambda library: library.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, rows), (d,), lambda out: out[is_live]
    )


def k_grouped(data: str, groups: int, m: int, n: int, k: int) -> Case:
    sizes = sizes_near(k, groups, 128)
    a, b, d, layout = (
        randn(sum(sizes), m),
        randn(sum(sizes), n),
        randn(groups, m, n, dtype=torch.float32),
        integers(sizes),
    )
    if data == "bf16":
        return Case(lambda library: library.k_grouped_bf16_gemm_tn_contiguous(a, b, d, sizes, layout, d), (d,))
    casts = (utils.per_channel_cast_to_fp8(each, False) for each in (a, b))
    a, b = ((torch.cat([part.T.flatten() for part in codes.split(sizes)]), scales.T) for codes, scales in casts)
    return Case(lambda library: library.k_grouped_fp8_gemm_nt_contiguous(a, b, d, sizes, layout, d), (d,))


def einsum(expr: str, b: int, h: int, r: int, d: int) -> Case:
    inner, outer = (r, d) if expr == "bhr,hdr->bhd" else (d, r)
    x, y, z = randn(b, h, inner), randn(h, d, r), randn(b, h, outer)
    return Case(lambda library: library.einsum(expr, x, y, z), (z,))


def fp8_einsum(b: int, h: int, r: int, d: int) -> Case:
    x, z = tuple(part.transpose(0, 1) for part in tokens(h, b, r)), randn(b, h, d)
    y = utils.per_block_cast_to_fp8(randn(h, d, r), False)
    return Case(lambda library: library.fp8_einsum("bhr,hdr->bhd", x, y, z), (z,))


def summed(batches: int, m: int, n: int, k: int) -> Case:
    a, b, d = randn(batches, m, k), randn(batches, n, k), randn(m, n, dtype=torch.float32)
    return Case(lambda library: library.einsum("bmk,bnk->mn", a, b, d, d), (d,))


def skip_head_mid(m: int, n: int, k: int) -> Case:
    a, b, d = tokens(m, k), utils.per_block_cast_to_fp8(randn(n, k), False), randn(m, n // 256 * 320)
    return Case(lambda library: library.fp8_gemm_nt_skip_head_mid(a, b, d, (128, 64, 128)), (d,))


def prenorm(m: int, k: int, splits: int | None) -> Case:
    front = (splits,) if splits else ()
    a, (b, d, squares) = (
        randn(m, k),
        (randn(*shape, dtype=torch.float32) for shape in ((24, k), (*front, m, 24), (*front, m))),
    )
    return Case(lambda library: library.tf32_hc_prenorm_gemm(a, b, d, squares, splits), (d, squares))


def logits(dtype: Any, queries: int, keys: int, heads: int, size: int) -> Case:
    q, weights = randn(queries, heads, size).to(torch.float8_e4m3fn), randn(queries, heads, dtype=torch.float32)
    kv, rows = (
        utils.per_custom_dims_cast_to_fp8(randn(keys, size), (0,), False),
        torch.arange(queries, device="cuda", dtype=torch.int32),
    )
    starts, ends = rows * 0, rows + (keys - queries)
    is_live = torch.arange(keys, device="cuda") < ends[:, None]
    return Case(
        lambda library: library.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, keys, dtype),
        live=lambda out: out[is_live],
    )


def paged_logits(requests: int, depth: int, heads: int, keys: int) -> Case:
    lengths = integers([[size] * depth for size in sizes_near(keys, requests)])
    width = utils.align(int(lengths.max()), 64)
    data, scales = utils.per_token_cast_to_fp8(randn(requests * width, 128), False)
    cache = torch.cat([data.view(torch.uint8).view(-1, 8192), scales.view(torch.uint8).view(-1, 256)], 1).view(
        -1, 64, 1, 132
    )
    q, weights = (
        randn(requests, depth, heads, 128).to(torch.float8_e4m3fn),
        randn(requests * depth, heads, dtype=torch.float32),
    )
    table, is_live = (
        torch.randperm(len(cache), device="cuda").int().view(requests, -1),
        torch.arange(width, device="cuda") < lengths.view(-1, 1),
    )
    schedule = functools.cache(
        lambda library: library.get_paged_mqa_logits_metadata(lengths, 64, library.get_num_sms())
    )
    return Case(
        lambda library: library.fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, lengths, table, schedule(library), width
        ),
        live=lambda out: out[is_live],
    )


def paged_schedule(requests: int) -> Case:
    lengths = integers([[size] for size in sizes_near(8192, requests)])
    return Case(lambda library: library.get_paged_mqa_logits_metadata(lengths, 64, library.get_num_sms()))


_ARGUMENTS: dict[Callable[..., Case], list[tuple[Any, ...]]] = {
    bf16_dense: [
        ("nn", "", 4096, 7168, 2048),
        ("tn", "", 4096, 7168, 4096),
        ("tt", "", 4096, 4096, 4096),
        ("nn", "", 16, 7168, 2048),
        ("tn", "+fp32", 7168, 2048, 4096),
        ("nt", "+bf16", 4096, 7168, 2048),
        ("nt", "+bf16", 128, 4096, 7168),
    ],
    bf16_contiguous: [("nt", 8, 2048, 4096, 4096), ("nn", 8, 2048, 4096, 2048)],
    bf16_masked: [(32, 192, 4096, 2048), (32, 20, 4096, 2048)],
    k_grouped: [
        (data, *size)
        for data in ("fp8", "bf16")
        for size in ((4, 4096, 7168, 4096), (16, 7168, 2048, 2048), (8, 768, 2048, 128))
    ],
    einsum: [
        (expr, b, *size)
        for expr in ("bhr,hdr->bhd", "bhd,hdr->bhr")
        for size in ((128, 512, 128), (8, 4096, 1024))
        for b in (32, 4096)
    ],
    fp8_einsum: [(b, 8, 4096, 1024) for b in (32, 4096)],
    summed: [(129, 256, 256, 256), (4096, 128, 384, 128), (4096, 256, 256, 256), (4096, 384, 128, 384)],
    skip_head_mid: [(128, 32768, 512), (4096, 32768, 512)],
    prenorm: list(itertools.product((13, 4096), (7168, 28672), (None, 16))),
    logits: [
        (torch.float32, 2048, 8192, 64, 128),
        (torch.bfloat16, 2048, 16384, 32, 128),
        (torch.bfloat16, 2048, 8192, 32, 64),
        (torch.float32, 2048, 8192, 64, 32),
    ],
    paged_logits: [(128, 2, 64, 8192), (128, 1, 32, 8192), (8, 2, 32, 16384)],
    paged_schedule: [(64,)],
}
CASES = {
    " ".join(map(str, (make.__name__, *filter(None, arguments)))): functools.partial(make, *arguments)
    for make, all_arguments in _ARGUMENTS.items()
    for arguments in all_arguments
}
