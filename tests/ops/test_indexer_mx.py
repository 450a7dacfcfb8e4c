"""The indexer on MXFP8 and MXFP4, and on lists of blocks."""

import numpy as np
import pytest
from support.groups import INT_MAX, INT_MIN, integers
from support.logits import Paged, Windowed

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, UnsupportedError

FORMS = [
    {"mx": DType.E2M1, "heads": 64, "size": 128},
    {"mx": DType.E2M1, "heads": 21, "size": 64, "output": DType.BF16},
    {"mx": DType.E4M3, "heads": 32, "size": 128},
    {"mx": DType.E4M3, "heads": 5, "size": 32, "output": DType.F16},
]
STARTS, ENDS = np.arange(37) * 7 - 3, np.arange(37) * 29
LENGTHS = [[700, 701], [0, 0], [1, 65], [128, 127]]


def lists(*shape, below):
    blocks = np.random.default_rng(0).integers(-1, below + 1, shape)
    blocks[..., 3], blocks[..., 5] = INT_MAX, INT_MIN
    return blocks


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"compressed": True, "fill": True}, {"batch_invariant": True, "sm_budget": 3}])
def test_windows(device, form, options):
    Windowed(device, STARTS, ENDS, 1000, **form).check(**options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("page", [16, 64])
def test_pages(device, form, page):
    problem = Paged(device, LENGTHS, page=page, **form)
    problem.check(), problem.check(problem.schedule(132), fill=True)


@pytest.mark.parametrize("mx", [DType.E2M1, DType.E4M3])
@pytest.mark.parametrize("heads", [7, 32, 64])
@pytest.mark.parametrize("depth", [1, 2, 3, 5])
def test_any_number_of_queries_for_each_request(device, mx, heads, depth):
    lengths = np.array([[1500], [0], [130]]) + np.arange(depth)
    for output, page in [(DType.F32, 64), (DType.BF16, 32)]:
        Paged(device, lengths, page=page, mx=mx, heads=heads, output=output, wild="keys").check(sm_budget=2)


@pytest.mark.parametrize("wild", ["queries", "keys"])
@pytest.mark.parametrize("mx", [DType.E2M1, DType.E4M3])
def test_scales_far_apart_lose_nothing(device, mx, wild):
    Windowed(device, STARTS, ENDS, 1000, mx=mx, wild=wild).check()


@pytest.mark.parametrize("form", [*FORMS, {}])
@pytest.mark.parametrize("block_size", [1, 8, 128])
def test_listed_blocks(device, form, block_size):
    windowed = Windowed(device, STARTS, ENDS, 1000, width=40 * block_size + 3, **form)
    windowed.check_listed(blocks := lists(37, 40, below=1000 // block_size), block_size)
    windowed.check_listed(blocks, block_size, follow_start=True, fill=True)
    Paged(device, LENGTHS, **form).check_listed(lists(4, 2, 40, below=300 // block_size), block_size)


def test_hopper_folds_many_fp4_queries_for_its_fp8_kernel():
    def plan(count, **options):
        problem = Windowed(CPU, [0] * count, [9] * count, 256, mx=DType.E2M1)
        given = problem.keywords(**options) | {"ends": problem.edges[1].tensor}
        return ferrogemm.explain_indexer_logits(
            *problem.arguments(), **given, context=Context.model("h100", path="hopper")
        )

    assert (plan(8).path, plan(8).workspace_bytes > 256 * 128) == ("hopper", True)
    assert plan(1).workspace_bytes == plan(8, batch_invariant=True).workspace_bytes == 0


def test_bad_arguments():
    problem, blocks = Windowed(CPU, [0], [9], 64, mx=DType.E2M1), integers(CPU, [[0]])
    for changes, message in [
        ({"query_scales": None}, "E2M1"),
        ({"query_scales": blocks.tensor}, "query_scales has"),
        ({"blocks": blocks.tensor, "block_size": 3}, "blocks of 3 keys"),
        ({"blocks": blocks.tensor, "block_size": 8, "compressed": True}, "compressed"),
        ({"block_size": 8}, "blocks"),
    ]:
        with pytest.raises((InvalidArgumentError, UnsupportedError), match=message):
            problem.launch(**problem.keywords() | changes)
        assert problem.logits.is_untouched()
