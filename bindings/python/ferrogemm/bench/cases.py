"""Random inputs for a product, the calls that each library makes on them, and a check of the result."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import ferrogemm

from .shapes import Shape

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
_PAGE = 64


@dataclass
class Case:
    """`ours` and `explain` take `options`, and `deep_gemm` that module. Each call returns its output for `error`."""

    flops: int
    bytes: int
    output: Any
    ours: Callable[..., Any]
    explain: Callable[..., ferrogemm.Explanation]
    deep_gemm: Callable[[Any], Any] | None
    error: Callable[[Any], float]
    cublaslt: Callable[[], Any] | None = None
    #: BF16 output alone is off by 1.7e-3, and a single value by up to 3.9e-3.
    tolerance: float = 4e-3


def product_case(shape: Shape) -> Case:
    """On torch's default device."""
    makers = {"dense": _dense, "wgrad": _wgrad, "bf16": _bf16, "contiguous": _contiguous, "masked": _masked}
    return (makers | {"mqa": _mqa, "paged": _paged})[shape.op](shape.groups, shape.m, shape.n, shape.k)


def quantized(rows: int, k: int, block_rows: int = 1, batch: tuple[int, ...] = ()) -> tuple[Any, Any]:
    """Scales of single rows are column-major, as DeepGEMM needs them."""
    data, down, across = torch.empty(*batch, rows, k, dtype=FP8), -(-rows // block_rows), -(-k // 128)
    if block_rows == 1:
        scales = torch.empty(*batch, across, ferrogemm.tma_aligned_size(down, 4)).mT[..., :down, :]
    else:
        scales = torch.empty(*batch, down, across)
    for index in itertools.product(*map(range, batch)):
        ferrogemm.quantize(torch.randn(rows, k, dtype=BF16), ferrogemm.Operand(data[index], scales[index], block_rows))
    return data, scales


def _values(operand: tuple[Any, Any], index: Any = ..., block_rows: int = 1) -> Any:
    data, scales = (part[index] for part in operand)
    return data.float() * scales.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)[: len(data), : data.size(1)]


def relative_error(found: Any, expected: Any) -> float:
    return float(((found.float() - expected).norm() / expected.norm().clamp(1e-30)).nan_to_num(math.inf))


def bind(name: str, *arguments: Any, **keywords: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    run, explain = getattr(ferrogemm, name), getattr(ferrogemm, f"explain_{name}")
    return partial(run, *arguments, **keywords), partial(explain, *arguments, **keywords)


def _dense(_: int, m: int, n: int, k: int) -> Case:
    a, b, d = quantized(m, k), quantized(n, k, 128), torch.empty(m, n, dtype=BF16)
    padded, functional = torch.nn.functional.pad(b[1], (0, -b[1].size(1) % 4)).T, torch.nn.functional

    def cublaslt() -> Any:
        kinds = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
        return functional.scaled_mm(a[0], b[0].T, a[1], kinds[0], padded, kinds[1], output_dtype=BF16)

    return Case(
        2 * m * n * k,
        m * k + n * k + 2 * m * n,
        d,
        *bind("gemm", a, b, d),
        lambda library: library.fp8_gemm_nt(a, b, d, compiled_dims="nk"),
        lambda found: relative_error(found, _values(a) @ _values(b, block_rows=128).T),
        cublaslt if m % 4 == 0 else None,
    )


def _wgrad(_: int, m: int, n: int, k: int) -> Case:
    a, b, d = quantized(m, k), quantized(n, k), torch.zeros(m, n)
    return Case(
        2 * m * n * k,
        m * k + n * k + 8 * m * n,
        d,
        *bind("gemm", a, ferrogemm.Operand(*b, block_rows=1), d, c=d),
        lambda library: library.fp8_gemm_nt(a, b, d, c=d, recipe=(1, 1, 128), compiled_dims="mn"),
        lambda found: relative_error(found, _values(a) @ _values(b).T),
    )


def _bf16(_: int, m: int, n: int, k: int) -> Case:
    a, b, d = (torch.randn(size, dtype=BF16) for size in ((m, k), (n, k), (m, n)))
    return Case(
        2 * m * n * k,
        2 * (m * k + n * k + m * n),
        d,
        *bind("gemm", a, b, d),
        lambda library: library.bf16_gemm_nt(a, b, d, compiled_dims="nk"),
        lambda found: relative_error(found, a.float() @ b.float().T),
        lambda: torch.mm(a, b.T, out=d),
    )


def _group_rows(groups: int, mean: int) -> list[int]:
    spread = random.Random(groups * 1000 + mean)
    return [round(mean * spread.uniform(0.7, 1.3)) for _ in range(groups)]


def _grouped_work(rows: list[int], n: int, k: int) -> tuple[int, int]:
    return 2 * sum(rows) * n * k, sum(rows) * (k + 2 * n) + len(rows) * n * k


def _grouped_error(a: tuple[Any, Any], b: tuple[Any, Any], places: list[Any], found: Any) -> float:
    return max(relative_error(found[at], _values(a, at) @ _values(b, group, 128).T) for group, at in enumerate(places))


def _contiguous(groups: int, mean: int, n: int, k: int) -> Case:
    rows = _group_rows(groups, mean)
    ids = torch.tensor([i for g, count in enumerate(rows) for i in [g] * count + [-1] * (-count % 128)]).int()
    a, b, d = quantized(len(ids), k), quantized(n, k, 128, (groups,)), torch.empty(len(ids), n, dtype=BF16)
    starts = itertools.accumulate((count + -count % 128 for count in rows), initial=0)
    return Case(
        *_grouped_work(rows, n, k),
        d,
        *bind("grouped_gemm", a, b, d, ids=ids, zero_padding=True),  # as DeepGEMM does
        lambda library: library.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ids),
        partial(_grouped_error, a, b, [slice(at, at + count) for at, count in zip(starts, rows, strict=False)]),
    )


def _masked(groups: int, mean: int, n: int, k: int) -> Case:
    rows, capacity, hint = _group_rows(groups, mean), max(256, 2 * mean + -2 * mean % 128), int(1.2 * mean)
    a, b = quantized(capacity, k, 1, (groups,)), quantized(n, k, 128, (groups,))
    d, counts = torch.empty(groups, capacity, n, dtype=BF16), torch.tensor(rows).int()
    return Case(
        *_grouped_work(rows, n, k),
        d,
        *bind("masked_gemm", a, b, d, counts, expected_rows=hint),
        lambda library: library.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, hint),
        partial(_grouped_error, a, b, [(group, slice(count)) for group, count in enumerate(rows)]),
    )


def _last_logits_error(queries: Any, weights: Any, keys: Any, found: Any) -> float:
    expected = weights[-1].flatten() @ (queries[-1].flatten(0, -2).float() @ keys.T).relu()
    return relative_error(found[-1].flatten()[: len(keys)], expected)


def _mqa(heads: int, queries: int, keys: int, size: int) -> Case:
    q, weights, cache = torch.randn(queries, heads, size).to(FP8), torch.randn(queries, heads), quantized(keys, size)
    starts, ends = torch.zeros(queries).int(), torch.arange(keys - queries + 1, keys + 1).int()
    pairs, scales, logits = int(ends.sum()), cache[1][:, 0], torch.empty(queries, keys)

    def deep_gemm(library: Any) -> Any:
        arguments = (cache[0], scales), weights, starts, ends
        if hasattr(library, "fp8_mqa_logits"):  # 2.9 has only the other name, which takes other arguments
            return library.fp8_mqa_logits(q, *arguments, clean_logits=False)
        return library.fp8_fp4_mqa_logits((q, None), *arguments, keys)

    return Case(
        2 * pairs * heads * size,
        4 * pairs + q.numel() + keys * size,
        logits,
        *bind("indexer_logits", q, cache[0], scales, weights, logits, starts=starts, ends=ends),
        deep_gemm,
        lambda found: _last_logits_error(q, weights, _values(cache), found),
    )


def _paged(heads: int, requests: int, keys: int, size: int) -> Case:
    width = keys + -keys % _PAGE
    stored, q = quantized(requests * width, size), torch.randn(requests, 1, heads, size).to(FP8)
    parts = stored[0], stored[1][:, 0].contiguous()
    cache = torch.cat([part.view(torch.uint8).view(requests * width // _PAGE, -1) for part in parts], 1)
    data, scales = cache[:, : _PAGE * size].view(FP8), cache[:, _PAGE * size :].view(torch.float32)
    weights, logits = torch.randn(requests, heads), torch.empty(requests, 1, width)
    table, lengths = torch.randperm(len(cache)).int().view(requests, -1), torch.full((requests, 1), keys).int()
    sms = ferrogemm.device_info(q.get_device()).sm_count if q.is_cuda else 1
    layout = {"lengths": lengths, "page_table": table}
    layout["schedule"] = ferrogemm.indexer_schedule(lengths, torch.empty(sms + 1, 2, dtype=torch.int32))
    their_schedule: list[Any] = []

    def deep_gemm(library: Any) -> Any:
        if not their_schedule:
            their_schedule.append(library.get_paged_mqa_logits_metadata(lengths, _PAGE, library.get_num_sms()))
        arguments = cache.view(-1, _PAGE, 1, size + 4), weights, lengths, table, their_schedule[0], width
        if hasattr(library, "fp8_paged_mqa_logits"):
            return library.fp8_paged_mqa_logits(q, *arguments, clean_logits=False)
        return library.fp8_fp4_paged_mqa_logits((q, None), *arguments)

    return Case(
        2 * requests * keys * heads * size,
        requests * keys * (size + 8),
        logits,
        *bind("paged_indexer_logits", q, data.unflatten(1, (_PAGE, size)), scales, weights[:, None], logits, **layout),
        deep_gemm,
        lambda found: _last_logits_error(
            q, weights, _values(stored).view(-1, _PAGE, size)[table[-1].long()].flatten(0, 1)[:keys], found
        ),
    )
