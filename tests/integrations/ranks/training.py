"""One rank of test_distributed.py's checks of training. Each compares with one process that has all the data."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ferrogemm.torch as fg
from ferrogemm import InvalidArgumentError, Operand, Router, UnsupportedError, quantize
from ferrogemm.distributed import ExpertParallel

H, TOP_K = 256, 3


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(found, expected, limit):
    found, expected = whole(found).detach().double(), expected.detach().double()
    assert found.shape == expected.shape
    assert (found - expected).norm() <= limit * expected.norm(), (found - expected).norm() / expected.norm()


def assert_same_gradients(model, reference, limit):
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(found.grad, expected.grad, limit)


def new_mlp(width):
    return torch.nn.Sequential(fg.Linear(H, width), torch.nn.GELU(), fg.Linear(width, H))


def check_tensor_parallelism(mesh):
    """A shard of 96 rows has other blocks of scales than the whole."""
    for shard, limit in (128, 2e-5), (96, 0.06):
        reference, x, gradient = (
            new_mlp(shard * mesh.size()),
            torch.randn(70, H, requires_grad=True),
            torch.randn(70, H),
        )
        model = parallelize_module(copy.deepcopy(reference), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        own = x.detach().requires_grad_()
        with CommDebugMode() as transfers:
            found = model(own)
            found.backward(gradient)
        assert transfers.get_total_counts() == 2 * (mesh.size() > 1), transfers.get_comm_counts()
        (expected := reference(x)).backward(gradient)
        assert_close(found, expected, limit), assert_close(own.grad, x.grad, limit)
        assert_same_gradients(model, reference, limit)


def check_sharded_operators(mesh):
    def spread(tensor, placement=Replicate()):  # noqa: B008
        if isinstance(tensor, Operand):
            return tensor._replace(data=spread(tensor.data, placement), scales=spread(tensor.scales, placement))
        local = tensor.chunk(mesh.size(), placement.dim)[mesh.get_local_rank()] if placement.is_shard() else tensor
        return DTensor.from_local(local.contiguous(), mesh, [placement])

    def check(function, *arguments, lies, **keywords):
        """Each argument comes with its placement. The call moves nothing, and any gradient is right."""
        (first, first_placement), *others = arguments
        inputs = [
            each.detach().requires_grad_(each.dtype == torch.float32)
            for each in (spread(first, first_placement), first)
        ]
        with CommDebugMode() as transfers:
            found = function(
                inputs[0],
                *(spread(*each) for each in others),
                **{name: spread(*each) for name, each in keywords.items()},
            )
        expected = function(
            inputs[1], *(each[0] for each in others), **{name: each[0] for name, each in keywords.items()}
        )
        assert mesh.size() == 1 or (found.placements, transfers.get_total_counts()) == ((lies,), 0), found.placements
        assert_close(found, expected, 1e-5)
        if function in (fg.linear, fg.mlp):
            whole(found).square().sum().backward(), expected.square().sum().backward()
            assert_close(inputs[0].grad, inputs[1].grad, 2e-3)

    wide, every = 128 * mesh.size(), Replicate()
    x, bias = torch.randn(12, wide), torch.randn(wide)
    fp4 = quantize(
        torch.randn(wide, wide), Operand(torch.empty(wide, wide // 2, dtype=torch.int8), torch.empty(wide, wide // 32))
    )
    for weights in fg.quantize(torch.randn(wide, wide), (128, 128)), fp4, torch.randn(wide, wide).bfloat16():
        check(fg.linear, (x, Shard(0)), (weights, every), lies=Shard(0))
        check(fg.linear, (x, every), (weights, Shard(0)), bias=(bias, Shard(0)), lies=Shard(1))
        check(fg.linear, (x, Shard(1)), (weights, Shard(1)), bias=(bias, every), lies=Partial())
    gate, up, down = (fg.quantize(torch.randn(3, wide, wide) / 16, (128, 128)) for _ in range(3))
    ids, shares = torch.randint(3, (12, 2)), torch.rand(12, 2)
    check(
        fg.moe,
        (x, every),
        (ids, every),
        (shares, every),
        (gate, Shard(1)),
        (down, Shard(2)),
        up=(up, Shard(1)),
        lies=Partial(),
    )
    check(
        fg.moe,
        (x, Shard(0)),
        (ids, Shard(0)),
        (shares, Shard(0)),
        (gate, every),
        (down, every),
        up=(up, every),
        lies=Shard(0),
    )
    gate, up, down = (each._replace(data=each.data[0], scales=each.scales[0]) for each in (gate, up, down))
    check(fg.mlp, (x, every), (gate, Shard(0)), (down, Shard(1)), up=(up, Shard(0)), lies=Partial())

    def grouped(rows, weights, sizes):
        return fg.grouped_gemm(rows, weights, sizes=sizes, dtype=torch.float32)

    experts, sizes = torch.randn(3, wide, wide).bfloat16(), torch.tensor([5, 0, 6])
    check(grouped, (x.bfloat16(), every), (experts, Shard(1)), (sizes, every), lies=Shard(1))
    check(
        lambda rows, matrix: fg.choose_experts(rows, Router(weights=matrix), 2)[1],
        (x, Shard(0)),
        (experts[0, :8], every),
        lies=Shard(0),
    )

    if mesh.size() == 1:
        return
    # A rank's 100 rows would pass for a block of its own.
    values = torch.randn(100 * mesh.size(), wide) * torch.logspace(0, 3, 100 * mesh.size())[:, None]
    with pytest.warns(match="would cut its scale blocks"):
        codes = fg.quantize(spread(values, Shard(0)), (128, 128))
    assert_close(fg.linear(spread(x), codes), fg.linear(x, fg.quantize(values, (128, 128))), 1e-5)
    cut = codes._replace(data=spread(codes.data.to_local(), Shard(0)))
    # gloo refuses to gather FP8, and NCCL does it.
    with pytest.warns(match="would cut its scale blocks"), contextlib.suppress(RuntimeError):
        assert_close(fg.linear(spread(x), cut), fg.linear(x, fg.quantize(values, (128, 128))), 1e-5)


class Layer(torch.nn.Module):
    def __init__(self, experts, fp8=True):
        super().__init__()
        self.first, self.experts = fg.Linear(H, H), fg.Experts(experts, H, 96, fp8=fp8)

    def forward(self, x, ids, shares):
        return self.experts(self.first(x), ids, shares)


def routed(tokens, experts):
    return (
        torch.randn(tokens, H),
        torch.randint(-1, experts + 1, (tokens, TOP_K)),
        torch.rand(tokens, TOP_K),
        torch.randn(tokens, H),
    )


def backward_of(model, x, ids, shares, gradient):
    x, shares = x.clone().requires_grad_(), shares.clone().requires_grad_()
    (y := model(x, ids, shares)).backward(gradient)
    return y, x.grad, shares.grad


def check_fully_sharded(mesh):
    reference, batches = Layer(6), [routed(128, 6) for _ in range(mesh.size())]
    model = copy.deepcopy(reference)
    for module in model.first, model.experts, model:
        fully_shard(module, mesh=mesh)
    found, expected = backward_of(model, *batches[mesh.get_rank()]), [backward_of(reference, *each) for each in batches]
    assert all(map(torch.equal, found, expected[mesh.get_rank()]))
    for each in reference.parameters():
        each.grad /= mesh.size()
    assert_same_gradients(model, reference, 1e-6)


def check_expert_parallelism(mesh):
    counts = [37, 0, 1, 40][: mesh.size()]
    for fp8, is_compiled in (True, False), (False, False), (True, True), (False, True):
        reference, everyones = Layer(2 * mesh.size(), fp8).experts, routed(sum(counts), 2 * mesh.size())
        model = parallelize_module(copy.deepcopy(reference), mesh, ExpertParallel(capacity=40))
        layer = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
        found = backward_of(layer, *(each.split(counts)[mesh.get_rank()] for each in everyones))
        # The ranks' parts of a token's gradient travel in BF16.
        for own, expected, limit in zip(found, backward_of(reference, *everyones), (1e-6, 4e-3, 1e-5), strict=True):
            assert_close(own, expected.split(counts)[mesh.get_rank()], limit)
        assert_same_gradients(model, reference, 1e-5)
        assert len(model.down_proj.to_local()) == 2
    with pytest.raises(InvalidArgumentError, match=r"capacity is 40, but must be .* this rank's 41 tokens"):
        model(*routed(41, 2)[:3])
    with pytest.raises(InvalidArgumentError, match="not a Linear"):
        parallelize_module(fg.Linear(H, H), mesh, ExpertParallel(capacity=40))
    reference.down_proj = torch.nn.Parameter(distribute_tensor(reference.down_proj, mesh, [Shard(2)]))
    with pytest.raises(UnsupportedError, match=r"only as ferrogemm\.distributed\.ExpertParallel"):
        reference(*routed(4, 2)[:3])


def check_training(device_type):
    mesh = init_device_mesh(device_type, (dist.get_world_size(),))
    for check in check_tensor_parallelism, check_sharded_operators, check_fully_sharded, check_expert_parallelism:
        torch.manual_seed(0)
        check(mesh)
