"""What vLLM 0.35 and SGLang 1.0 ask of `deep_gemm` on Hopper, in their order and with their keywords."""

import pytest

from ferrogemm import CPU, deep_gemm
from ferrogemm.deep_gemm.testing import calc_diff

torch = pytest.importorskip("torch")
EXPERTS, N, K = 4, 256, 384


@pytest.fixture
def _engine(device):
    torch.manual_seed(0), deep_gemm.set_pdl(True)
    with torch.device("cpu" if device == CPU else device):
        yield


in_an_engine = pytest.mark.usefixtures("_engine")


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def tokens(x, power_of_two=False):
    data, scales = deep_gemm.per_token_cast_to_fp8(x, power_of_two)
    return data, deep_gemm.utils.layout.get_mn_major_tma_aligned_tensor(scales)


def vllm_weights(w):
    data, scales = deep_gemm.per_block_cast_to_fp8(w, True)
    sizes = {"mn": w.shape[1], "k": w.shape[2], "recipe": (1, 128, 128), "num_groups": len(w)}
    return data, deep_gemm.transform_sf_into_required_layout(sf=scales, **sizes, is_sfa=False, disable_ue8m0_cast=False)


@in_an_engine
def test_vllms_linear_layer_and_output_projection():
    x, w, d = randn(33, 2, K), randn(2, N, K), randn(33, 2, N)
    weights, expected = vllm_weights(w), torch.einsum("bhr,hdr->bhd", x.float(), w.float())
    deep_gemm.fp8_gemm_nt(tokens(x[:, 0], True), (weights[0][0], weights[1][0]), d[:, 0], disable_ue8m0_cast=False)
    assert calc_diff(d[:, 0], expected[:, 0]) < 1e-3
    deep_gemm.fp8_einsum("bhr,hdr->bhd", deep_gemm.per_token_cast_to_fp8(x, True), weights, d, recipe=(1, 128, 128))
    assert calc_diff(d, expected) < 1e-3


@in_an_engine
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_contiguous_experts_at_the_offered_alignment_with_padding_left_unset(engine):
    counts, w = [21, 0, 3, 40], randn(EXPERTS, N, K)
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128
    alignment = deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(
        *(64, EXPERTS) if engine == "vllm" else (16,)
    )
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    rows = [row for expert, count in enumerate(counts) for row in [expert] * count + [-1] * (-count % alignment)]
    ids = torch.tensor(rows + [-1] * 200, dtype=torch.int32)
    x, d, live = randn(len(ids), K), randn(len(ids), N), ids >= 0
    x[~live] = torch.nan
    if engine == "vllm":
        padded = torch.tensor([count + -count % alignment for count in counts])
        ends = (padded.cumsum(0) - padded + torch.tensor(counts)).int()
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            tokens(x, True), vllm_weights(w), d, ends, use_psum_layout=True, disable_ue8m0_cast=False
        )
    else:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(tokens(x), deep_gemm.per_block_cast_to_fp8(w, False), d, ids)
    assert calc_diff(d[live], torch.einsum("mk,mnk->mn", x[live].float(), w[ids[live]].float())) < 1e-3


@in_an_engine
def test_masked_experts_with_sms_set_aside_for_communication():
    x, w, counts = randn(EXPERTS, 128, K), randn(EXPERTS, N, K), torch.tensor([70, 0, 1, 128], dtype=torch.int32)
    live, expected = torch.arange(128) < counts[:, None], x.float() @ w.float().mT
    operands, signal = (tokens(x), vllm_weights(w)), torch.zeros(EXPERTS * 2, dtype=torch.int32)
    deep_gemm.set_num_sms(max(deep_gemm.get_num_sms() - 3, 1))
    for name, keywords in [
        ("m_grouped_fp8_gemm_nt_masked", {"disable_ue8m0_cast": False}),
        ("fp8_m_grouped_gemm_nt_masked", {"enable_overlap": True, "max_block_n": 160, "signal": signal}),
    ]:
        d = randn(EXPERTS, 128, N)
        returned = getattr(deep_gemm, name)(*operands, d, counts, 50, **keywords)
        assert calc_diff(d[live], expected[live]) < 1e-3
    block_m, threshold = returned
    assert torch.equal(signal.view(EXPERTS, -1) == threshold, live[:, ::block_m])


@in_an_engine
def test_sglangs_warm_up_over_every_m():
    (data, scales), weights = (
        deep_gemm.per_token_cast_to_fp8(randn(140, K), False),
        deep_gemm.per_block_cast_to_fp8(randn(N, K), False),
    )
    whole, d = randn(140, N), randn(140, N)
    deep_gemm.fp8_gemm_nt((data, scales), weights, whole)
    for m in range(1, 141):
        deep_gemm.fp8_gemm_nt((data[:m], scales[:m]), weights, d[:m], recipe=(1, 128, 128))
        assert calc_diff(d[:m], whole[:m]) < 1e-5


@in_an_engine
def test_sglangs_batch_invariant_mode():
    x, w, whole, first = randn(200, 2048), randn(2048, N), randn(200, N), randn(1, N)
    deep_gemm.use_deterministic_algorithms(True)
    deep_gemm.bf16_gemm_nn(x, w, whole), deep_gemm.bf16_gemm_nn(x[:1], w, first)
    assert torch.equal(whole[:1], first)
    assert calc_diff(whole, x.float() @ w.float()) < 1e-5


@in_an_engine
def test_vllms_indexer_with_four_speculated_tokens_and_short_pages():
    q, weights, keys = randn(1, 4, 64, 128).to(torch.float8_e4m3fn), torch.rand(4, 64), tokens(randn(64, 128))
    expected = torch.einsum("sh,shk->sk", weights, (q[0].float() @ keys[0].float().T).relu()) * keys[1].T
    cache = torch.cat([part.contiguous().view(2, -1).view(torch.uint8) for part in keys], 1).view(2, 32, 1, 132)
    lengths, table = torch.arange(60, 64, dtype=torch.int32)[None], torch.tensor([[0, 1]], dtype=torch.int32)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 32, 132 // 2)
    for found in [
        deep_gemm.fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, lengths, table, schedule, 64, logits_dtype=torch.float32
        ),
        deep_gemm.fp8_fp4_mqa_logits(
            (q[0], None), keys, weights, 0 * lengths[0], lengths[0], 64, logits_dtype=torch.float32
        ),
    ]:
        assert calc_diff(found[:, :60], expected[:, :60]) < 1e-6


@in_an_engine
@pytest.mark.parametrize("is_plain", [True, False])
def test_deepseek_v4s_gate(is_plain):
    x, weight, bias, image_bias = randn(9, 256), randn(16, 256) / 8, torch.rand(16), torch.rand(16)
    rows, table, copies = (
        torch.arange(9),
        torch.rand(9, 16).topk(3).indices,
        torch.arange(17, dtype=torch.int32) % 3 + 1,
    )
    given = {"mask": rows != 4, "image_bias": image_bias, "image_token_mask": rows % 2 == 1}
    given |= {"fix_routing_mask": rows > 6, "unmapped_topk_idx": table.clone()}
    given |= {"to_physical_map": torch.arange(51, dtype=torch.int32).view(17, 3), "logical_count": copies}
    ids, weights = deep_gemm.bf16_mega_gate(
        x, weight, 3, not is_plain, 1, 2.5, 5, bias=bias, **{} if is_plain else given
    )
    assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
    for row, scores in enumerate(torch.nn.functional.softplus(x.float() @ weight.float().T).sqrt()):
        chosen = (scores + (bias if is_plain or row % 2 == 0 else image_bias)).topk(3).indices
        chosen = chosen if is_plain or row <= 6 else table[row]
        expected = chosen.tolist(), (2.5 * scores[chosen] / scores[chosen].sum()).tolist()
        if not is_plain:
            assert given["unmapped_topk_idx"][row].tolist() == (expected[0] if row != 4 else [-1] * 3)
            placed = [3 * each + (5 + 23333 * row) % (each % 3 + 1) for each in (*expected[0], 16)]
            expected = (placed, [*expected[1], 1]) if row != 4 else ([-1] * 4, [0] * 4)
        assert (ids[row].tolist(), weights[row].tolist()) == (expected[0], pytest.approx(expected[1], 1e-4))


def test_what_the_engines_probe_for_and_ferrogemm_lacks_looks_absent():
    assert not [name for name in ("NVFP4SymmBuffer", "nvfp4_mega_moe", "get_compile_mode") if hasattr(deep_gemm, name)]
