"""What DeepGEMM itself has only on Blackwell, in its own calls and layouts."""

import pytest
from support.streams import SETTINGS, Boundary

from ferrogemm import CPU, InvalidArgumentError, UnsupportedError, deep_gemm
from ferrogemm.deep_gemm import epilogue
from ferrogemm.deep_gemm.testing import calc_diff

torch = pytest.importorskip("torch")
M, N, K = 144, 256, 384
CASTS = {"fp8": deep_gemm.per_token_cast_to_fp8, "fp4": deep_gemm.per_token_cast_to_fp4}


@pytest.fixture(autouse=True)
def _place(device):
    torch.manual_seed(0)
    with torch.device("cpu" if device == CPU else "cuda"):
        yield


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def exact(*shape):
    """Values that both formats hold, with scales that differ between blocks."""
    powers = 2.0 ** torch.randint(2, (*shape[:-1], shape[-1] // 32))
    return (torch.randint(-3, 4, shape) * powers.repeat_interleave(32, -1)).bfloat16()


def mx(values, form="fp8"):
    return tuple(part.unflatten(0, values.shape[:-1]) for part in CASTS[form](values.flatten(0, -2), True, 32, True))


def test_fp4_tokens_and_alpha():
    x, w, d = exact(2, M, K), exact(2, N, K), torch.empty(2, M, N)
    expected = x.float() @ w.float().mT
    deep_gemm.fp8_fp4_gemm_nt(mx(x[0], "fp4"), mx(w[0], "fp4"), d[0], alpha=0.5)
    deep_gemm.bf16_gemm_nt(x[1], w[1], d[1], epilogue=epilogue.Alpha(0.5))
    assert torch.equal(2 * d, expected)
    deep_gemm.m_grouped_fp4_gemm_nt_masked(mx(x, "fp4"), mx(w, "fp4"), d, integers([M, M]), M)
    assert torch.equal(d, expected)


def test_fp8_output_with_a_clamp_and_a_count():
    x, w, count = exact(M, K), exact(N, K), integers([7])
    sums, found = (x.float() @ w.float().T).bfloat16(), [torch.zeros_like(part) for part in mx(exact(M, N))]
    deep_gemm.fp8_gemm_nt(
        mx(x), mx(w), found[0], recipe=(1, 1, 32), epilogue=epilogue.FP8CastWithClamp(found[1], 300, count)
    )
    assert all(
        torch.equal(*(each.float() for each in pair)) for pair in zip(found, mx(sums.clamp(-300, 300)), strict=True)
    )
    assert count == (sums.abs() > 300).sum()
    with pytest.raises(UnsupportedError, match="dense products and einsums"):
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(x, w[None], tuple(found), integers([0] * M))


@pytest.mark.parametrize("is_tiled", [False, True])
def test_an_einsum_writes_the_next_layers_input_as_vllm_asks(is_tiled):
    x, w, z = exact(M, 3, K), exact(3, N, K), torch.empty(M, 3, N, dtype=torch.float8_e4m3fn)
    codes, words = mx(torch.einsum("bhr,hdr->bhd", x.float(), w.float()).bfloat16().flatten(1))
    scales = torch.zeros((2, 6, 128) if is_tiled else (M, 6), dtype=torch.int32)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", mx(x), mx(w), (z, scales), recipe=(1, 1, 32), use_128x4_sfd_layout=is_tiled)
    by_rows = scales.view(2, 6, 32, 4).permute(0, 3, 2, 1).reshape(256, 6)[:M] if is_tiled else scales
    assert torch.equal(z.flatten(1).float(), codes.float())
    assert torch.equal(by_rows, words)


def test_stochastic_rounding():
    x, w, d = exact(M, K), exact(N, K), torch.empty(M, N, dtype=torch.bfloat16)
    deep_gemm.bf16_gemm_nt(x, w, d, epilogue=epilogue.BF16StochasticRounding())
    sums = x.float() @ w.float().T
    assert not torch.equal(d, sums.bfloat16())
    assert calc_diff(d, sums) < 1e-5


@pytest.mark.parametrize(("form", "block_k"), [("fp8", 128), ("fp8", 32), ("fp4", 32)])
@pytest.mark.parametrize("by_ends", [False, True])
def test_packed_scales_of_groups_along_k(form, block_k, by_ends):
    sizes, d = [640, 0, 128, 256], torch.empty(4, M, N)
    values, layout = [exact(rows, 1024) for rows in (M, N)], integers([640, 640, 768, 1024] if by_ends else sizes)
    operands = []
    for data, scales in (CASTS[form](each, True, block_k) for each in values):
        words = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
            scales.T, integers(sizes), sizes, block_k, 128
        )
        operands.append((data if form == "fp4" else data.T.contiguous(), words))
    product = (
        deep_gemm.k_grouped_fp4_gemm_nt_contiguous if form == "fp4" else deep_gemm.k_grouped_fp8_gemm_tn_contiguous
    )
    product(*operands, d, sizes, layout, None, (1, 1, block_k), "mn", by_ends, epilogue.Identity())
    parts = zip(*(each.float().split(sizes, 1) for each in values), strict=True)
    assert torch.equal(d, torch.stack([a @ b.T for a, b in parts]))


def in_pages(codes, words):
    pages = [part.view(torch.uint8).reshape(len(codes) // 64, -1) for part in (codes, words)]
    return torch.cat(pages, 1).view(len(codes) // 64, 64, 1, -1)


@pytest.mark.parametrize("form", CASTS)
def test_the_indexer_dense_paged_and_sparse(form):
    q, keys, weights = exact(9, 32, 128), exact(256, 128), torch.randint(-2, 3, (9, 32)).float()
    (queries, query_words), (codes, key_words) = (
        (data, words[..., 0]) for data, words in (mx(q, form), mx(keys, form))
    )
    ends, table = integers(range(30, 256, 27)), integers([[3, 2, 1, 0]] * 9)
    expected = torch.einsum("sh,shk->sk", weights, (q.float() @ keys.float().T).relu())
    expected[torch.arange(256) >= ends[:, None]] = -torch.inf
    given, paged = ((queries, query_words), (codes, key_words)), (queries[:, None], query_words[:, None])
    cache = in_pages(codes, key_words.contiguous()).flip(0)
    assert torch.equal(deep_gemm.fp8_fp4_mqa_logits(*given, weights, 0 * ends, ends), expected)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends[:, None], 64, 132)
    assert torch.equal(
        deep_gemm.fp8_fp4_paged_mqa_logits(paged, cache, weights, ends[:, None], table, schedule, 256, True), expected
    )

    blocks = integers([[0, 3, 9]] * 9)
    listed = expected.view(9, -1, 8)[:, blocks[0]].flatten(1).bfloat16()
    metadata = deep_gemm.get_sparse_mqa_logits_metadata(0 * ends, ends, 256, blocks, codes.dtype, 8)
    assert torch.equal(deep_gemm.fp8_fp4_sparse_mqa_logits(*given, weights.bfloat16(), metadata, 3, 8), listed)
    with pytest.raises(InvalidArgumentError, match="made for other queries"):
        deep_gemm.fp8_fp4_sparse_mqa_logits(*given, weights, metadata, 4, 8)
    metadata = deep_gemm.get_paged_sparse_mqa_logits_metadata(
        ends, table, integers(range(9)), 64, blocks, codes.dtype, 8
    )
    assert torch.equal(
        deep_gemm.fp8_fp4_paged_sparse_mqa_logits(paged, cache, weights.bfloat16(), metadata, 3, 8), listed
    )


@pytest.mark.parametrize("shifted", [False, True])
def test_mega_mhc(shifted):
    boundary = Boundary(CPU, 70, 256, shifted=shifted)
    given = {name: torch.tensor(values).float() for name, values in boundary.values.items()}
    x, residual, norm = (given[name].bfloat16() for name in ("x", "residual", "norm_weights"))
    (streams, y), (pre, post), comb = (
        map(torch.empty_like, (residual, x)),
        torch.empty(2, 70, 4, 1),
        torch.empty(70, 4, 4),
    )
    codes, words = map(torch.empty_like, mx(x))
    shared, settings = torch.zeros(2, 256, dtype=torch.int32).T, list(SETTINGS.values())
    inputs = (
        x,
        residual,
        given["pre_mix"][..., None] if shifted else None,
        given["post_mix"][..., None],
        given["comb_mix"],
    )
    weights = given["weights"], given["mix_scales"], given["mix_biases"]
    quantised = {"y_fp8": codes, "y_routed_sf": words, "y_shared_sf": shared[:70], "shared_sf_block_m": 64}
    deep_gemm.mega_mhc(
        *inputs, *weights, 4, *settings[:5], norm, *settings[5:], streams, pre, post, comb, y, **quantised
    )
    for found, expected in zip((streams, pre[..., 0], post[..., 0], comb, y), boundary.expected(), strict=True):
        assert calc_diff(found, torch.tensor(expected)) < 1e-5
    assert (torch.equal(codes.float(), mx(y)[0].float()), torch.equal(words, mx(y)[1])) == (True, True)
    assert torch.equal(shared[[0, 4, 1, 128, 148]], words[[0, 1, 32, 64, 69]])
