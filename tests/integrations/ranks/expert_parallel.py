"""One rank of test_distributed.py. usage: expert_parallel.py RANK RANKS MEETING_FILE gloo|nccl"""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from training import check_training

import ferrogemm
from ferrogemm import deep_gemm
from ferrogemm.deep_gemm.testing import calc_diff
from ferrogemm.distributed import expert_parallel_moe

RANK, RANKS = map(int, sys.argv[1:3])
EXPERTS, TOP_K, H, WIDTH = 3 * RANKS, 4, 256, 96
OWN = slice(3 * RANK, 3 * RANK + 3)


def own(weights, experts=OWN):
    return tuple(part[experts] for part in weights) if isinstance(weights, tuple) else weights[experts]


def routed(tokens):
    """Some choices are no expert."""
    return torch.randn(tokens, H).bfloat16(), torch.randint(-1, EXPERTS + 1, (tokens, TOP_K)), torch.rand(tokens, TOP_K)


def assert_close(found, expected, limit):
    assert found.shape == expected.shape
    assert not expected.any() or calc_diff(found, expected) < limit, calc_diff(found, expected)


def check_against_one_rank(layer, tokens):
    x, ids, shares = routed(tokens)
    fp8 = [deep_gemm.per_block_cast_to_fp8(weights, False) for weights in layer]
    codes, scales = deep_gemm.per_token_cast_to_fp8(x, False)
    for given, weights, choices in [
        (x, layer, ids),
        (x, fp8, ids.int()),
        ((codes, scales.T.contiguous().T), fp8, ids * 0),
    ]:
        expected, loads = (
            ferrogemm.moe(given, choices, shares, *weights, torch.empty(tokens, H)),
            torch.zeros(2, 3).int(),
        )
        for capacity, expert_loads in zip((None, 37), loads, strict=True):
            found, keywords = torch.full((tokens, H), torch.nan), {"capacity": capacity, "expert_loads": expert_loads}
            expert_parallel_moe(given, choices, shares, *map(own, weights), found, **keywords)
            assert torch.allclose(found, expected, atol=1e-2 if found.is_cuda else 1e-5)
        assert torch.equal(*loads)
    with pytest.raises(ferrogemm.InvalidArgumentError, match="this rank's 3 tokens"):
        expert_parallel_moe(*routed(3), *map(own, layer), torch.empty(3, H), capacity=2)


def check_a_graph_follows_new_routing(layer):
    fp8, inputs, y = (
        [deep_gemm.per_block_cast_to_fp8(weights, False) for weights in layer],
        routed(9),
        torch.empty(9, H),
    )
    expert_parallel_moe(*inputs, *map(own, fp8), y, capacity=16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        expert_parallel_moe(*inputs, *map(own, fp8), y, capacity=16)
    for _ in range(3):
        torch._foreach_copy_(inputs, routed(9)), graph.replay()
        assert torch.allclose(y, ferrogemm.moe(*inputs, *fp8, torch.empty(9, H)), atol=1e-2)


def check_that_a_refusal_reaches_every_rank(layer):
    def refused(words):
        return pytest.raises(ferrogemm.InvalidArgumentError, match="rank 0 were refused" if RANK else words)

    (x, ids, shares), (gate_up, down), y = routed(2), map(own, layer), torch.empty(2, H)
    good = {"tokens": x, "ids": ids, "weights": shares, "gate_up": gate_up, "down": down, "output": y}
    for bad, words in [
        ({"weights": shares[:1]}, "weights has shape"),
        ({"ids": ids.cpu().numpy()}, "ids is a ndarray"),
        ({"output": ferrogemm.Tensor.of(y)}, "output is a Tensor, but must be a torch tensor"),
        ({"expert_loads": torch.zeros(3, dtype=torch.uint32)}, "expert_loads must be"),
    ]:
        with refused(words):
            expert_parallel_moe(**good | ({} if RANK else bad))
    buffer = deep_gemm.SymmBuffer(dist.group.WORLD, EXPERTS, 2, TOP_K, H, WIDTH, mma_type="bf16xbf16")
    with refused("no equal share"):
        deep_gemm.bf16_mega_moe(y, gate_up if RANK else gate_up[:1], down, buffer)


def plain_mega_moe(x, ids, shares, layer, limit):
    is_live = (ids >= 0) & (ids < EXPERTS)
    gate, up = torch.einsum("th,tkih->tki", x.float(), layer[0].float()[ids * is_live]).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) * (shares * is_live)[..., None]
    return torch.einsum("tki,tkhi->th", hidden, layer[1].float()[ids * is_live])


def restored(pairs, layer, block):
    return [
        ferrogemm.dequantize(ferrogemm.Operand(*pair, *block), torch.empty(like.shape))
        for pair, like in zip(pairs, layer, strict=True)
    ]


def check_mega_moe(layer, tokens):
    x, ids, shares = routed(tokens)
    loads, expected_loads = torch.ones(3, dtype=torch.int32), (ids.flatten()[:, None] == torch.arange(EXPERTS)).sum(0)
    dist.all_reduce(expected_loads)
    fp4 = [deep_gemm.per_token_cast_to_fp4(weights, True, 32, True) for weights in layer]
    mxfp8 = [deep_gemm.per_token_cast_to_fp8(weights, True, 32, True) for weights in layer]
    for mma_type, function, weights, values, limit in [
        ("bf16xbf16", deep_gemm.bf16_mega_moe, layer, layer, 1e-5),
        ("fp8xfp4", deep_gemm.fp8_fp4_mega_moe, fp4, restored(fp4, layer, (1, 32)), 3e-3),
        ("fp8xfp8", deep_gemm.fp8_fp4_mega_moe, mxfp8, restored(mxfp8, layer, (1, 32)), 3e-3),
    ]:
        buffer = deep_gemm.get_symm_buffer_for_mega_moe(
            dist.group.WORLD, EXPERTS, 64, TOP_K, H, WIDTH, 1, mma_type=mma_type
        )
        if buffer.x_sf is None:
            buffer.x[:tokens] = x
        else:
            buffer.x[:tokens], buffer.x_sf[:tokens] = deep_gemm.per_token_cast_to_fp8(x, False)
        buffer.topk_idx[:tokens], buffer.topk_weights[:tokens] = ids, shares
        y = torch.full((tokens, H), torch.nan, dtype=torch.bfloat16)
        # Expert 0 also serves as the shared one.
        routed_weights, shared = (
            deep_gemm.transform_weights_for_mega_moe(*(own(each, part) for each in weights)) for part in (OWN, 0)
        )
        function(y, *routed_weights, buffer, *shared, loads, activation_clamp=1.5)
        choices = torch.nn.functional.pad(ids, (0, 1)), torch.nn.functional.pad(shares, (0, 1), value=1)
        assert_close(y, plain_mega_moe(x, *choices, values, 1.5), limit)
        buffer.destroy()
    assert torch.equal(loads, 1 + 3 * expected_loads[OWN].int())


def check_sglangs_mega_moe(tokens):
    x, ids, shares = routed(tokens)
    dist.broadcast(weights := torch.randn(EXPERTS, 3 * H, H) / 16, 0)
    layer = (weights * torch.arange(1, 7).repeat_interleave(128)[:, None] / 4).split([2 * H, H], 1)
    fp8, y = [deep_gemm.per_block_cast_to_fp8(each, False) for each in layer], torch.empty_like(x)
    (gate_up, scales), down = map(own, fp8)
    interleaved = gate_up.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3)
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(dist.group.WORLD, EXPERTS, 64, TOP_K, H, H, use_fp8_dispatch=True)
    parts = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    assert buffer.buffer.nbytes >= sum(part.nbytes for part in parts)
    deep_gemm.mega_moe_pre_dispatch_sm90(x, ids, shares, *parts, tokens, routed_scaling_factor=2.5)
    deep_gemm.fp8_mega_moe(y, (interleaved, scales), down, buffer, recipe=(128, 128, 128), activation_clamp=1.5)
    assert_close(y, plain_mega_moe(x, ids, 2.5 * shares, restored(fp8, layer, (128, 128)), 1.5), 3e-3)


def main():
    patience = datetime.timedelta(seconds=120)
    if sys.argv[4] == "nccl":
        torch.cuda.set_device(RANK), torch.set_default_device("cuda")
    dist.init_process_group(sys.argv[4], f"file://{sys.argv[3]}", patience, RANKS, RANK)
    torch.manual_seed(0)
    layer = [(torch.randn(EXPERTS, *shape) / 16).bfloat16() for shape in ((2 * WIDTH, H), (H, WIDTH))]
    torch.manual_seed(1 + RANK)
    check_that_a_refusal_reaches_every_rank(layer)
    for tokens in ((37, 0, 1, 5)[RANK], 0):
        check_against_one_rank(layer, tokens)
        check_mega_moe(layer, tokens), check_sglangs_mega_moe(tokens)
    if sys.argv[4] == "nccl":
        check_a_graph_follows_new_routing(layer)
    check_training(layer[0].device.type)
    # A rank that left while another still read from it would end that one.
    dist.barrier()
    dist.destroy_process_group()
    print("ok")


if __name__ == "__main__":
    main()
