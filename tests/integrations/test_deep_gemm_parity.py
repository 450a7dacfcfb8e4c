"""What DeepGEMM 2.9.4 does besides multiplying. tools/deep_gemm_parity.py compares with the real one."""

import pytest

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Options, Tensor, UnsupportedError, deep_gemm

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _place(device):
    torch.manual_seed(0)
    with torch.device("cpu" if device == CPU else "cuda"):
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (128, 2048)])
def test_a_row_has_the_same_bits_in_any_batch_by_default(n, k):
    x, w = randn(300, k), randn(n, k)
    (data, scales), weights = deep_gemm.per_token_cast_to_fp8(x, False), deep_gemm.per_block_cast_to_fp8(w, False)

    def first_rows(m):
        outputs = torch.empty(2, m, n)
        deep_gemm.fp8_gemm_nt((data[:m], scales[:m]), weights, outputs[0])
        deep_gemm.bf16_gemm_nt(x[:m], w, outputs[1])
        return outputs[:, 0]

    assert all(torch.equal(first_rows(m), first_rows(300)) for m in (1, 5, 16, 64))


def test_the_default_forbids_the_split_and_nothing_else():
    def kernel(options, m, n, weights=DType.E4M3, block=(128, 128)):
        a = Tensor(0, DType.E4M3, (m, 7168)), Tensor(0, DType.F32, (m, 56))
        b = Tensor(0, weights, (n, 7168)), Tensor(0, DType.F32, (-(-n // block[0]), 7168 // block[1]))
        context = Context.model("h100", path="hopper")
        return ferrogemm.explain_gemm(a, b, Tensor(0, DType.BF16, (m, n)), options=options, context=context)

    default, fp4 = deep_gemm._settings.options, (16, 32768, DType.E2M1, (1, 32))
    assert "split K" not in kernel(default, 1, 576).text
    assert kernel(default, *fp4) == kernel(Options(), *fp4) != kernel(Options(batch_invariant=True), *fp4)
    deep_gemm.use_deterministic_algorithms(False)
    assert "split K" in kernel(deep_gemm._settings.options, 1, 576).text
    deep_gemm.use_deterministic_algorithms(True)
    assert deep_gemm._settings.options.batch_invariant


@pytest.mark.parametrize("ids", [[0] * 100 + [-1] * 28, [-1] * 128 + [1] * 3 + [-1] * 700, [-1] * 256])
@pytest.mark.parametrize("ensure", [False, True])
def test_every_row_without_a_group_is_zeroed(ids, ensure):
    ids, w = torch.tensor(ids, dtype=torch.int32), torch.ones(2, 136, 128).bfloat16()
    x, expected = torch.where(ids < 0, torch.nan, 1.0)[:, None].repeat(1, 128).bfloat16(), 128.0 * (ids >= 0)
    quantised = deep_gemm.per_token_cast_to_fp8(x, True), deep_gemm.per_block_cast_to_fp8(w, True)
    for product, operands in (
        (deep_gemm.m_grouped_bf16_gemm_nt_contiguous, (x, w)),
        (deep_gemm.m_grouped_fp8_gemm_nt_contiguous, quantised),
    ):
        product(*operands, d := randn(len(ids), 136), ids, ensure_zero_padding=ensure)
        assert (d == expected[:, None]).all()


def test_the_alignment_is_one_that_engines_can_use():
    assert {deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(m) for m in (None, 1, 37, 4096)} == {128}


def test_the_casts_keep_the_floor_and_fill_packed_scales_with_ones():
    assert (
        deep_gemm.per_token_cast_to_fp8(torch.full((1, 128), 448.0), True, use_packed_ue8m0=True)[1].item()
        == 0x7F7F7F7F
    )
    assert deep_gemm.per_token_cast_to_fp4(torch.full((1, 64), 12.0), True, 32, True)[1].item() == 0x7F7F8080
    data, scales = deep_gemm.per_token_cast_to_fp8(torch.full((1, 128), 1e-11), False)
    assert (data.float().sum().item(), scales.item()) == (0, pytest.approx(1e-4 / 448))


def test_a_scale_is_divided_as_torch_does_it_here():
    x = torch.rand(128, 4096) + 1
    assert torch.equal(deep_gemm.per_channel_cast_to_fp8(x, False)[1][0], x.amax(0) / 448.0)
    assert torch.equal(deep_gemm.per_token_cast_to_fp8(x.T, False)[1][:, 0], x.amax(0) / torch.tensor([448.0]))


def test_ties_in_nvfp4():
    values = torch.tensor([[0.25, 0.75, 1.25, 1.75, -2.5, -3.5, 5, 6] * 8])
    codes, scales = deep_gemm.per_token_cast_to_nvfp4(2 * values, use_packed_e4m3=True, global_scale=2.0)
    restored = deep_gemm.cast_back_from_fp4(codes, deep_gemm.unpack_e4m3_sf_from_int(scales), 16)
    assert restored.tolist() == [[0, 1, 1, 2, -2, -4, 4, 6] * 8]


def test_packed_scales_of_groups():
    pack, scales = (
        deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
        2.0 ** torch.arange(1.0, 8)[:, None].repeat(1, 4),
    )
    words = [0x83828180 - 2**32, 0x84, 0x8685]
    sizes, ends = torch.tensor([640, 0, 256], dtype=torch.int32), torch.tensor([600, 640, 770], dtype=torch.int32)
    assert pack(scales, sizes, [640, 0, 256], 128, 128)[:, 0].tolist() == words
    assert (
        pack(scales, ends, ks_cpu=[640, 0, 256], gran_k=128, k_alignment=128, use_psum_layout=True)[:, 3].tolist()
        == words
    )
    assert (
        pack(scales, ends, None, 128, 128, True)[:, 0].tolist()
        == pack(scales, sizes, None, 128, 128)[:, 0].tolist()
        == [*words, 0]
    )
    by_rows = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(torch.ones(256, 1), ends.new_tensor([2, 129]))
    assert by_rows[:, 0].nonzero().flatten().tolist() == [0, 1, 128]


def test_k_grouped_scales_of_the_whole():
    x, d = randn(512, 64).round(), torch.empty(2, 64, 64)
    operand, ends = deep_gemm.per_channel_cast_to_fp8(x, True), torch.tensor([100, 400], dtype=torch.int32)
    deep_gemm.set_mk_alignment_for_contiguous_layout(256)
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(operand, operand, d, None, ends, use_psum_layout=True)
    assert torch.equal(d, torch.stack([part.T @ part for part in (x[:100].float(), x[256:400].float())]))
    with pytest.raises(InvalidArgumentError, match="cast each group by itself"):
        deep_gemm.k_grouped_fp8_gemm_tn_contiguous(operand, operand, d, [100, 300], ends.new_tensor([100, 300]))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_symmetric_products(batch):
    a, b, square, wide = (
        randn(*batch, 8, 24).round(),
        randn(*batch, 8, 16).round(),
        randn(*batch, 8, 8),
        randn(*batch, 8, 16),
    )
    deep_gemm.batched_syrk(a, square), deep_gemm.batched_symm(square, b, wide)
    assert torch.equal(square, a @ a.mT)
    assert torch.equal(wide, (square.float() @ b.float()).bfloat16())
    with pytest.raises(InvalidArgumentError, match="must be"):
        deep_gemm.batched_syrk(a, wide)


def test_epilogues_and_other_names():
    a, d = torch.ones(2, 4, 8).bfloat16(), randn(2, 4, 2)
    deep_gemm.einsum("bhr,hdr->bhd", a, a.transpose(0, 1), d, None, deep_gemm.epilogue.Identity())
    assert (d == 8).all()
    with pytest.raises(InvalidArgumentError, match=r"must come from deep_gemm\.epilogue"):
        deep_gemm.einsum("bhr,hdr->bhd", a, a.transpose(0, 1), d, None, object())
    for refused in (
        lambda: deep_gemm.legacy,
        lambda: deep_gemm.fp8_fp4_mega_moe_inference,
    ):
        with pytest.raises(UnsupportedError, match="not offered"):
            refused()
    assert deep_gemm.destroy_localizer() is None
    assert deep_gemm.locality_domain.empty_per_domain((3, 4), torch.int8).shape == (2, 3, 4)
