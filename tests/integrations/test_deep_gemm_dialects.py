"""The rest of DeepGEMM's names, in each version's way of calling them, on torch tensors."""

import itertools
import os

import numpy as np
import pytest
from support.processes import ROOT, run_python

from ferrogemm import CPU, InvalidArgumentError, deep_gemm
from ferrogemm.deep_gemm import testing, utils
from ferrogemm.deep_gemm.testing import calc_diff

torch = pytest.importorskip("torch")
M, N, K = 144, 256, 384


@pytest.fixture
def place(device):
    torch.manual_seed(0)
    with torch.device("cpu" if device == CPU else device):
        yield device


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def stored(pair, is_transposed):
    return tuple(part.mT.contiguous() for part in pair) if is_transposed else pair


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("accumulate", [False, True])
def test_dense_layouts(place, layout, accumulate):
    x, w, start = randn(M, K), randn(N, K), randn(M, N, dtype=torch.float32 if accumulate else torch.bfloat16)
    expected, sides = x.float() @ w.float().T + accumulate * start, (layout[0] == "t", layout[1] == "n")
    cast_weights = utils.per_token_cast_to_fp8 if accumulate else utils.per_block_cast_to_fp8
    fp8 = map(stored, (utils.per_token_cast_to_fp8(x, False), cast_weights(w, False)), sides)
    bf16 = [stored((operand,), side)[0] for operand, side in zip((x, w), sides, strict=True)]
    for name, operands, keywords, limit in [
        ("fp8_fp4_gemm", fp8, {"recipe": (1, 1, 128) if accumulate else None, "recipe_a": None}, 1e-3),
        ("bf16_gemm", bf16, {"compiled_dims": "", "alpha": None}, 1e-5),
        ("cublaslt_gemm", bf16, {}, 1e-5),
    ]:
        d = start.clone()
        getattr(deep_gemm, f"{name}_{layout}")(*operands, d, c=d if accumulate else None, **keywords)
        assert calc_diff(d, expected) < limit, name


def test_32_wide_scales_and_bare_tensors(place):
    x, w, d = randn(M, K), randn(N, K), randn(M, N)
    a, expected = utils.per_token_cast_to_fp8(x, True, 32), x.float() @ w.float().T
    deep_gemm.fp8_gemm_nt(a, utils.per_block_cast_to_fp8(w, False, 32), d, recipe=(1, 32, 32))
    assert calc_diff(d, expected) < 1e-3
    deep_gemm.fp8_fp4_gemm_nt(
        a, utils.per_token_cast_to_fp8(w, True, 32, True), d.zero_(), recipe_a=(1, 32), recipe_b=(1, 32)
    )
    assert calc_diff(d, expected) < 1e-3
    a, b = (operand.to(torch.float8_e4m3fn) for operand in (x, w))
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert calc_diff(d, a.float() @ b.float().T) < 1e-5
    total = torch.ones(M, N)
    deep_gemm.cublaslt_gemm_nt(a, b, total, c=total)
    assert calc_diff(total, a.float() @ b.float().T + 1) < 1e-6


def test_skip_head_mid(place):
    x, w, d = randn(M, K), randn(2 * N, K), torch.full((M, 2, 320), 7, dtype=torch.bfloat16)
    a, b = utils.per_token_cast_to_fp8(x, False), utils.per_block_cast_to_fp8(w, False)
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d.view(M, -1), (128, 64, 128), disable_ue8m0_cast=True)
    assert calc_diff(torch.cat([d[..., :128], d[..., 192:]], -1).flatten(1), x.float() @ w.float().T) < 1e-3
    assert (d[..., 128:192] == 7).all()


def test_m_grouped_forms(place):
    x, w, d = randn(256, K), randn(2, N, K), randn(256, N)
    expected, ends = (x.view(2, 128, K).float() @ w.float().mT).flatten(0, 1), integers([128, 256])
    a, b = utils.per_token_cast_to_fp8(x, False), utils.per_block_cast_to_fp8(w, False)
    for function, operands in [
        (deep_gemm.m_grouped_bf16_gemm_nt_contiguous, (x, w)),
        (deep_gemm.m_grouped_bf16_gemm_nn_contiguous, (x, w.mT.contiguous())),
        (deep_gemm.m_grouped_fp8_fp4_gemm_nn_contiguous, (a, stored(b, True))),
    ]:
        function(*operands, d.zero_(), ends, use_psum_layout=True, ensure_zero_padding=False)
        assert calc_diff(d, expected) < 1e-3
    counts, signal, d = integers([128, 3]), integers([0] * 4), d.zero_().view(2, 128, N)
    assert deep_gemm.m_grouped_bf16_gemm_nt_masked(x.view(2, 128, K), w, d, masked_m=counts, expected_m=9) is None
    assert calc_diff(d.flatten(0, 1)[:131], expected[:131]) < 1e-5
    a = tuple(part.unflatten(0, (2, 128)) for part in a)
    block_m, threshold = deep_gemm.fp8_m_grouped_gemm_nt_masked(
        a, b, d, counts, 9, enable_overlap=True, max_block_n=160, signal=signal
    )
    assert (block_m, signal.tolist()) == (64, [threshold, threshold, threshold, 0])


def test_k_grouped_forms(place):
    sizes = [128, 0, 256]
    x, w, start, layout = randn(K, M), randn(K, N), randn(3, M, N, dtype=torch.float32), integers(sizes)
    expected = start + torch.stack(
        [a.float().T @ b.float() for a, b in zip(x.split(sizes), w.split(sizes), strict=True)]
    )
    by_rows = [utils.per_channel_cast_to_fp8(each, False) for each in (x, w)]
    flat = [(torch.cat([part.T.flatten() for part in data.split(sizes)]), scales.T) for data, scales in by_rows]
    calls = [
        ((sizes, layout), {}),
        ((), {"ks_cpu": sizes, "grouped_layout": layout}),
        ((), {"ks": sizes, "ks_tensor": layout}),
        ((None, layout.cumsum(0).int()), {"use_psum_layout": True}),
    ]
    forms = [("bf16_gemm_tn", (x, w)), ("fp8_gemm_tn", by_rows), ("fp8_gemm_nt", flat)]
    for (name, operands), (groups, keywords) in itertools.product(forms, calls):
        d = start.clone()
        getattr(deep_gemm, f"k_grouped_{name}_contiguous")(*operands, d, *groups, c=d, **keywords)
        assert calc_diff(d, expected) < (1e-3 if "fp8" in name else 1e-9)
    with pytest.raises(InvalidArgumentError, match="do not fit K = 384"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*flat, d, [128, 128, 256], layout, d)


@pytest.mark.parametrize("expr", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr"])
def test_einsums(place, expr):
    extents = {"b": 256, "h": 2, "r": 384, "d": 128}
    x, y, z = (randn(*map(extents.get, axes)) for axes in expr.replace("->", ",").split(","))
    expected = torch.einsum(expr, x.float(), y.float())
    for use_cublaslt in (False, True):
        deep_gemm.einsum(expr, x, y, z.zero_(), use_cublaslt=use_cublaslt)
        assert calc_diff(z, expected) < 1e-5
    if expr.endswith("hdr"):
        casts = (utils.per_channel_cast_to_fp8(each.flatten(1), False) for each in (x, y))
        a, b = (tuple(part.unflatten(1, (2, -1)) for part in pair) for pair in casts)
        deep_gemm.fp8_einsum(expr, a, b, z.zero_(), z, recipe=(1, 1, 128))
    else:
        deep_gemm.fp8_einsum(
            expr, utils.per_token_cast_to_fp8(x, True), utils.per_block_cast_to_fp8(y, True), z.zero_()
        )
    assert calc_diff(z, expected) < 1e-3


@pytest.mark.parametrize("rows", [4, 32, 128, 4096])
@pytest.mark.parametrize(("h", "r", "d"), [(128, 512, 128), (8, 4096, 1024)])
def test_bf16_einsums_give_the_bits_of_cublas(gpu, rows, h, r, d):
    with torch.device(gpu):
        y = randn(h, d, r + 128)[:, :, :r]
        for expr, inner, outer in [("bhr,hdr->bhd", r, d), ("bhd,hdr->bhr", d, r)]:
            x, z = randn(rows, h, inner), randn(rows, h, outer)
            deep_gemm.einsum(expr, x, y, z)
            assert calc_diff(z, torch.einsum(expr, x, y)) < 1e-10


def test_the_sum_over_batches_and_the_prenorm_product(place):
    a, b, d = randn(40, 64, 64), randn(40, 128, 64), torch.ones(64, 128)
    deep_gemm.einsum("bmk,bnk->mn", a, b, d, c=d)
    assert calc_diff(d, 1 + torch.einsum("bmk,bnk->mn", a.float(), b.float())) < 1e-9
    x, w = randn(13, 1024), randn(24, 1024, dtype=torch.float32)
    for splits in (None, 3):
        d, squares = (torch.empty([splits] * bool(splits) + shape) for shape in ([13, 24], [13]))
        deep_gemm.tf32_hc_prenorm_gemm(x, w, d, squares, num_splits=splits)
        assert calc_diff(d.view(-1, 13, 24).sum(0), x.double() @ w.double().T) < 1e-7
        assert calc_diff(squares.view(-1, 13).sum(0), x.double().square().sum(1)) < 1e-12


def reference_logits(q, keys, scales, weights):
    return torch.einsum("sh,shk->sk", weights, (q.float() @ keys.float().T).relu()) * scales


def test_prefill_logits_in_every_dialect(place):
    q, weights = randn(9, 32, 64).to(torch.float8_e4m3fn), randn(9, 32, dtype=torch.float32)
    kv, starts, ends = (
        utils.per_custom_dims_cast_to_fp8(randn(300, 64), (0,), False),
        integers([20] * 9),
        integers([270] * 9),
    )
    expected, tensors = reference_logits(q, *kv, weights)[:, 20:270], (kv, weights, starts, ends)
    plain = deep_gemm.fp8_mqa_logits(q, *tensors)
    assert (plain.shape, plain.stride(0), int(plain.isinf().sum())) == ((9, 300), 512, 9 * 50)
    named = {"q": (q, None), "kv": kv, "weights": weights, "cu_seq_len_k_start": starts, "cu_seq_len_k_end": ends}
    for found, dtype in [
        (plain[:, 20:270], torch.float32),
        (deep_gemm.fp8_mqa_logits(q, *tensors, False)[:, 20:270], torch.float32),
        (deep_gemm.fp8_fp4_mqa_logits((q, None), *tensors, False, 250, torch.bfloat16), torch.bfloat16),
        (
            deep_gemm.fp8_fp4_mqa_logits(
                (q, None), *tensors, 250, deep_gemm.get_mqa_logits_metadata(starts, ends, 300, 32)
            ),
            torch.float32,
        ),
        (deep_gemm.fp8_fp4_mqa_logits((q, None), *tensors, 250, torch.bfloat16, None), torch.bfloat16),
        (deep_gemm.fp8_fp4_mqa_logits(**named, max_seqlen_k=250, out=torch.empty(9, 250)), torch.float32),
    ]:
        assert found.dtype == dtype
        assert calc_diff(found, expected) < 5e-6
    assert deep_gemm.fp8_fp4_mqa_logits((q, None), *tensors, np.int64(250)).shape == (9, 250)
    for unclear in [(torch.tensor(250),), (250, 250), ("250",)]:
        with pytest.raises(ValueError, match="no clear meaning"):
            deep_gemm.fp8_mqa_logits(q, *tensors, *unclear)


def test_paged_logits_in_every_dialect(place):
    q, weights = randn(1, 2, 64, 128).to(torch.float8_e4m3fn), randn(2, 64, dtype=torch.float32)
    keys, scales = utils.per_custom_dims_cast_to_fp8(randn(128, 128), (0,), False)
    cache = (
        torch.cat([keys.view(torch.uint8).view(4, -1), scales.view(torch.uint8).view(4, -1)], 1)
        .flip(0)
        .view(4, 32, 1, 132)
    )
    expected, table = reference_logits(q[0], keys, scales, weights), integers([[3, 2, 1, 0]])
    for lengths, rest, keywords in [
        (integers([100]), (True,), {}),
        (integers([[99, 100]]), (False, torch.bfloat16, None), {}),
        (integers([[99, 100]]), (), {"logits_dtype": torch.float32, "indices": None, "clean_logits": False}),
    ]:
        schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 32, 66)
        found = deep_gemm.fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, lengths, table, schedule, 128, *rest, **keywords
        )
        assert (schedule.shape, found.shape) == ((67, 2), (2, 128))
        assert calc_diff(found[:, :99], expected[:, :99]) < 5e-6
        assert rest != (True,) or found.isinf().sum(1).tolist() == [29, 28]


def test_what_is_not_offered_says_why():
    x = torch.zeros(8, 128, dtype=torch.bfloat16)
    for call, reason in [
        (lambda: deep_gemm.einsum("ab,bc->ac", x, x, x), "is not offered"),
        (lambda: deep_gemm.nvfp4_mega_moe(x), "only on the B200"),
    ]:
        with pytest.raises(NotImplementedError, match=reason):
            call()


def test_the_top_level_name_is_the_same_package_and_starts_nothing():
    run_python(f"""
        import sys
        sys.path.insert(0, "{ROOT}/bindings/deep_gemm")
        import deep_gemm, ferrogemm.deep_gemm as ours
        from deep_gemm.testing.numeric import calc_diff
        from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor, set_mk_alignment_for_contiguous_layout

        set_mk_alignment_for_contiguous_layout(32)
        deep_gemm.use_deterministic_algorithms(True), deep_gemm.set_tc_util(90)
        assert deep_gemm is ours and ours.get_mk_alignment_for_contiguous_layout() == 32
        assert ours.get_deterministic_algorithms()
        assert "torch" not in sys.modules and "libcuda" not in open("/proc/self/maps").read()
    """)


def test_the_testing_helpers(monkeypatch, capsys):
    x = torch.tensor([0.0, 1.0])
    assert (calc_diff(x, x), calc_diff(x, -x), calc_diff(0 * x, 0 * x), testing.count_bytes(x, (x, None), None)) == (
        0,
        2,
        0,
        16,
    )
    with pytest.raises(AssertionError, match=r"zeros: 1 elements differ .* \(0,\)"):
        testing.assert_bitwise_equal(x, torch.tensor([-0.0, 1.0]), "zeros")
    monkeypatch.setenv("HIDDEN", "1")
    assert testing.ignore_env("HIDDEN", lambda: True)(lambda: os.environ.get("HIDDEN"))() is None
    assert os.environ["HIDDEN"] == "1"
    assert [testing.test_filter(condition)(lambda: 7)() for condition in (lambda: True, lambda: False)] == [7, None]
    assert "left out" in capsys.readouterr().out


def test_bench_kineto_times_our_call_under_any_name(gpu):
    with torch.device(gpu):
        x, d = randn(2048, 2048), randn(2048, 2048)
        named, unnamed = testing.bench_kineto(
            lambda: deep_gemm.bf16_gemm_nt(x, x, d), ("fg_wide", "clean_logits"), 5, True
        )
        assert named == pytest.approx(unnamed)
        assert 1e-5 < named < 1e-2
        theirs, missing = testing.bench_kineto(
            lambda: deep_gemm.cublaslt_gemm_nt(x, x, d), ("nvjet", "no such kernel"), 5
        )
        assert (theirs > 1e-5, missing) == (True, 0)
        assert 1e-5 < testing.bench(lambda: deep_gemm.bf16_gemm_nt(x, x, d), high_precision=True) < 1e-2
