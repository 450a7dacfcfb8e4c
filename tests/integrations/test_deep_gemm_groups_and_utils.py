"""DeepGEMM's grouped products and helpers, on torch tensors."""

import socket

import pytest
from support.groups import ends_of, ids_of
from support.processes import run_python

from ferrogemm import CPU, InvalidArgumentError, deep_gemm
from ferrogemm.deep_gemm import locality_domain, utils

torch = pytest.importorskip("torch")
SIZES, N, K = [130, 0, 7], 136, 384


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    yield lambda *shape: torch.randn(shape, device="cpu" if device == CPU else device, dtype=torch.bfloat16)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("alignment", [128, 16])
def test_contiguous(randn, alignment):
    assert deep_gemm.get_m_alignment_for_contiguous_layout() == 128
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    x, w = randn(len(ids_of(SIZES, alignment)), K), randn(len(SIZES), N, K)
    ids, ends = (
        torch.tensor(layout(SIZES, alignment), dtype=torch.int32, device=x.device) for layout in (ids_of, ends_of)
    )
    expected = torch.einsum("mk,mnk->mn", x.float(), w.float()[ids.long()]) * (ids >= 0)[:, None]
    a, b = utils.per_token_cast_to_fp8(x, False), utils.per_block_cast_to_fp8(w, False)
    for keywords in [{"grouped_layout": ids}, {"m_indices": ids}, {"grouped_layout": ends, "use_psum_layout": True}]:
        d = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, **keywords)
        assert relative_error(d, expected) < 0.045
        assert (d[ids < 0] == 0).all()


def test_masked(randn):
    x, w = randn(2, 64, K), randn(2, N, K)
    a, b = utils.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True), utils.per_block_cast_to_fp8(w, True)
    d, counts = x.new_full((2, 64, N), 7), torch.tensor([9, 0], dtype=torch.int32, device=x.device)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, masked_m=counts, expected_m=0)
    assert relative_error(d[0, :9], x[0, :9].float() @ w[0].float().T) < 0.045
    assert (d.flatten(0, 1)[9:] == 7).all()


@pytest.mark.parametrize(("gran_k", "packed"), [(128, False), (32, True)])
def test_casts_and_their_inverses(randn, gran_k, packed):
    x = randn(6, 200)
    for cast, back, limit in [
        (utils.per_token_cast_to_fp8, utils.cast_back_from_fp8, 0.03),
        (utils.per_token_cast_to_fp4, utils.cast_back_from_fp4, 0.15),
    ]:
        assert relative_error(back(*cast(x, packed, gran_k, packed), gran_k, packed), x) < limit
    data, scales = utils.per_channel_cast_to_fp8(x, False, 2)
    assert relative_error(data.float() * scales.repeat_interleave(2, 0), x) < 0.03


def test_custom_dims_drop_an_axis_of_one_and_cast_back(randn):
    x = randn(5, 1, 3, 7)
    data, scales = utils.per_custom_dims_cast_to_fp8(x, (1, -1), False)
    assert scales.shape == (7,)
    assert torch.allclose(scales, x.float().abs().amax((0, 2)) / 448)
    assert relative_error(data.float() * scales, x) < 0.03
    matrix = randn(4, 300)
    assert (
        relative_error(utils.cast_back_from_fp8(*utils.per_custom_dims_cast_to_fp8(matrix, (0,), False)), matrix) < 0.03
    )
    data, scales = utils.per_token_cast_to_fp4(matrix[:1], False)
    assert torch.equal(utils.cast_back_from_fp4(data, scales[0]), utils.cast_back_from_fp4(data, scales))


def test_pack_and_unpack_take_views(randn):
    scales = utils.ceil_to_ue8m0(randn(8, 6)).T
    packed = utils.pack_ue8m0_to_int(scales)
    assert torch.equal(packed.view(torch.uint8).int(), scales.log2().round().int() + 127)
    assert torch.equal(utils.unpack_ue8m0_from_int(packed.T.contiguous().T), scales)
    assert utils.ceil_to_ue8m0(torch.tensor([1024.0, 1024.0001, -3, 0])).tolist() == [1024, 2048, 4, 2.0**-126]


def test_layouts(randn):
    scales = utils.ceil_to_ue8m0(randn(2, 5, 7))
    aligned, packed = (
        utils.get_mn_major_tma_aligned_tensor(scales),
        utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
    )
    assert (aligned.stride(), packed.stride(), utils.get_tma_aligned_size(5, 4)) == ((56, 1, 8), (16, 1, 8), 8)
    assert torch.equal(aligned, scales)
    assert torch.equal(packed, utils.pack_ue8m0_to_int(scales))
    assert deep_gemm.transform_sf_into_required_layout(aligned, 5, 896, (1, 128, 128), 2, True) is aligned
    assert deep_gemm.transform_sf_into_required_layout(scales, 640, 896, (1, 128, 128), 2, False) is scales
    with pytest.raises(InvalidArgumentError, match=r"needs \[2, 5, 28\]"):
        deep_gemm.transform_sf_into_required_layout(scales, 5, 896, (1, 32), 2)
    by_k = scales[0].T
    grouped = utils.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(by_k, None, [640, 0, 256], 128)
    assert torch.equal(grouped, torch.cat([utils.pack_ue8m0_to_int(part.T).T for part in by_k.split([5, 2])]))


def test_nvfp4_and_transposing(randn):
    x = randn(4, 64)
    data, packed = utils.per_token_cast_to_nvfp4(x, use_packed_ue4m3=True)
    scales = utils.unpack_ue4m3_from_int(packed)
    assert relative_error(utils.cast_back_from_fp4(data, scales, 16), x) < 0.15
    assert torch.equal(utils.transform_ue4m3_sf_into_required_layout(scales, 4), packed)
    codes, transposed = (
        utils.cast_back_from_fp4(each, scales.new_ones(len(each))) for each in (data, utils.transpose_packed_fp4(data))
    )
    assert torch.equal(codes.T, transposed)


def test_localize(randn):
    weights = randn(3, 4, 5)
    assert torch.equal(locality_domain.localize(weights), torch.stack(weights.chunk(2, -2)))
    assert not locality_domain.is_localization_available()
    for bad, message in [(randn(), "0 axes"), (randn(3, 4), "even extent")]:
        with pytest.raises(InvalidArgumentError, match=message):
            locality_domain.localize(bad)


def test_two_processes_gather_uneven_parts():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    code = """
        import os, torch
        from ferrogemm.deep_gemm import utils

        rank, size, group = utils.init_dist(int(os.fork() == 0), 2)
        gathered = utils.uneven_all_gather(torch.full((1, 1 + rank), rank), 1, group)
        assert (size, gathered.tolist()) == (2, [[0, 1, 1]])
        utils.dist.dist_print("gathered", once_in_node=True)
        torch.distributed.destroy_process_group()
        assert rank or os.wait()[1] == 0
    """
    assert run_python(code, MASTER_PORT=str(port), CUDA_VISIBLE_DEVICES="").count("gathered") == 1
