"""The indexer's logits, over windows and over pages, and their schedule."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from support import cuda
from support.groups import INT_MAX, INT_MIN, integers
from support.logits import Paged, Windowed
from support.memory import Placed

import ferrogemm
from ferrogemm import CPU, Context, DType, InvalidArgumentError, Tensor, UnsupportedError


@pytest.mark.parametrize("heads", [16, 32, 64, 5])
@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 50])
def test_heads_sizes_and_query_counts(device, heads, size, rows):
    starts = np.arange(rows) * 7 % 150
    problem = Windowed(device, starts, starts + 333 - np.arange(rows), 500, heads=heads, size=size)
    problem.check(fill=True)
    problem.check(compressed=True, sm_budget=2)


@pytest.mark.parametrize("output", [DType.F32, DType.BF16, DType.F16])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("width", [100, 2049, 2500])
def test_empty_hostile_and_cut_windows(device, output, compressed, fill, width):
    starts, ends = (
        [0, 5, 900, -3, INT_MIN, INT_MAX, 2000, 64, 1000],
        [2049, 5, 100, 40, 70, INT_MAX, INT_MAX, 128, INT_MIN],
    )
    Windowed(device, starts, ends, 2100, heads=32, width=width, output=output).check(compressed=compressed, fill=fill)


def test_chunks_of_rows_give_the_same_bits(device):
    problem = Windowed(device, [0] * 40, [700] * 40, 700)
    problem.inputs[3].write(problem.random.random(problem.weights.shape, np.float32).view(np.uint32))
    queries, keys, scales, weights, logits = problem.arguments()
    results = []
    for rows in (40, 3, 2, 1):
        queries, weights, logits, ends = (
            replace(each, shape=(rows, *each.shape[1:])) for each in (queries, weights, logits, problem.edges[1].tensor)
        )
        problem.logits.poison()
        ferrogemm.indexer_logits(queries, keys, scales, weights, logits, ends=ends)
        results.append(problem.logits.values()[0])
    assert all((results[0] == other).all() for other in results[1:])


@pytest.mark.parametrize("page", [16, 32, 48, 64, 256])
@pytest.mark.parametrize(("depth", "heads"), [(1, 64), (2, 64), (3, 64), (4, 32), (5, 16), (5, 64), (7, 64)])
def test_page_sizes_and_speculation_depths(device, page, depth, heads):
    lengths = np.array([700, 0, 1, 64, 257, 2300])[:, None] + np.arange(1 - depth, 1)
    problem = Paged(device, lengths, page=page, heads=heads, output=DType.BF16 if page == 32 else DType.F32)
    problem.check(problem.schedule(132), fill=True)
    problem.check(problem.schedule(5), sm_budget=2)
    problem.check(fill=True)


@pytest.mark.parametrize(("requests", "length"), [(32, 0), (64, 0), (1, 1), (4096, 1), (20000, 1)])
def test_batches_that_broke_other_libraries(device, requests, length):
    problem = Paged(device, [[length]] * requests, page=16, heads=16, size=32)
    problem.check(problem.schedule(132))


@pytest.mark.parametrize("parts", [1, 7, 132, 300])
@pytest.mark.parametrize("requests", [0, 1, 9, 1000])
def test_the_schedule_shares_segments_out_evenly(device, parts, requests):
    lengths = np.random.default_rng(requests).choice([-4, 0, 1, 256, 257, 9000], (requests, 2))
    given, schedule = integers(device, lengths), integers(device, np.full((parts + 1, 2), -1))
    ferrogemm.indexer_schedule(given.tensor, schedule.tensor)
    segments = [[request, index] for request, row in enumerate(lengths) for index in range(-(-max(row) // 256))]
    starts = np.cumsum([0, *sorted(map(len, np.array_split(np.arange(len(segments)), parts)))])
    assert schedule.bits().tolist() == [[*segments, [requests, 0]][start] for start in starts]


def test_a_stale_or_random_schedule_changes_nothing(device):
    problem = Paged(device, [[257], [3000], [0], [900]])
    problem.check(Paged(device, [[256], [10], [5000], [0]]).schedule(132), fill=True)
    for seed in range(4):
        garbage = np.random.default_rng(seed).choice([INT_MIN, -1, 0, 1, 2, 3, 4, 9, INT_MAX], (20, 2))
        problem.check(integers(device, garbage), fill=True)


def test_bad_page_numbers_give_zeros_and_long_lengths_stop_at_the_table(device):
    problem = Paged(device, [[256], [256]])
    problem.table[0, 1:] = [-1, INT_MAX, len(problem.keys)]
    problem.page_table.write(problem.table.astype(np.int32).view(np.uint32))
    problem.lengths.write(INT_MAX)
    problem.exact[0, :, 64:] = 0
    problem.check(problem.schedule(132))


def test_a_graph_follows_new_lengths_from_a_late_writer(gpu):
    problem, stream, context = Paged(gpu, [[1000, 1001], [77, 78]]), cuda.new_stream(), Context.cuda(gpu)
    later, schedule = Placed(gpu, problem.lengths.bits(), DType.I32), problem.schedule(132)
    problem.lengths.write(0), problem.logits.poison()
    cuda.late_copy(stream, milliseconds=0)
    with cuda.capture(stream) as replay:
        cuda.late_copy(stream, problem.lengths.base, later.base, later.host.size, milliseconds=1)
        ferrogemm.indexer_schedule(problem.lengths.tensor, schedule.tensor, stream=stream, context=context)
        cuda.late_copy(stream, problem.lengths.base, later.base, later.host.size, milliseconds=1)
        problem.launch(schedule, stream=stream, context=context, dependent_launch=True)
    for _ in range(20):
        replay()
    problem.verify(problem.exact, problem.is_live, False)


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_thousand_replays_after_late_writers_of_every_input(gpu, depth):
    problem, stream = Paged(gpu, [[9000] * depth, [77] * depth, [3000] * depth]), cuda.new_stream()
    schedule, inputs = problem.schedule(132), [*problem.inputs[:4], problem.page_table]
    with contextlib.ExitStack() as stack:
        saved = [stack.enter_context(cuda.filled(placed.host.size, 0)) for placed in inputs]
        zeros = stack.enter_context(cuda.filled(max(placed.host.size for placed in inputs), 0))
        for placed, copy in zip(inputs, saved, strict=True):
            cuda.copy_on_stream(stream, copy, placed.base, placed.host.size)
        cuda.late_copy(stream, milliseconds=0)
        for placed, copy in zip(inputs, saved, strict=True):
            with cuda.capture(stream) as replay:
                cuda.copy_on_stream(stream, placed.base, zeros, placed.host.size)
                cuda.late_copy(stream, placed.base, copy, placed.host.size, milliseconds=0.05)
                problem.launch(schedule, stream=stream, context=Context.cuda(gpu), dependent_launch=True)
            for _ in range(200):
                replay()
                assert np.array_equal(problem.logits.values()[problem.is_live], problem.exact[problem.is_live])


def test_integers_that_end_at_an_unmapped_page(gpu):
    problem = Paged(gpu, [[1]])
    with cuda.before_unmapped_page(np.array([1], np.int32)) as last_word:
        problem.lengths.tensor = replace(problem.lengths.tensor, address=last_word)
        problem.check(problem.schedule(132))


def test_a_page_past_four_gibibytes(gpu):
    problem, pages, pitch = Paged(gpu, [[64]]), 4200, 1 << 20
    keys = problem.inputs[1]
    with cuda.filled(pages * pitch, 0) as memory:
        last = memory + (pages - 1) * pitch
        cuda.upload(last, keys.bits()[0]), cuda.upload(last + 8192, problem.inputs[2].bits()[0])
        keys.tensor = Tensor(memory, DType.E4M3, (pages, 64, 128), (pitch, 128, 1), gpu)
        problem.inputs[2].tensor = Tensor(memory + 8192, DType.F32, (pages, 64), (pitch // 4, 1), gpu)
        problem.page_table.write(pages - 1)
        problem.check()


def test_no_keys_and_no_queries(device):
    Windowed(device, [0, 0], [5, 0], 0, width=4).check(fill=True)
    Windowed(device, [], [], 10).check()


def test_the_paged_query():
    problem = Paged(CPU, [[64]])
    problem.logits.poison()
    tables = {"lengths": problem.lengths.tensor, "page_table": problem.page_table.tensor}
    plan = ferrogemm.explain_paged_indexer_logits(
        *problem.arguments(), **tables, context=Context.model("a100", path="portable16")
    )
    assert plan.kernel == "portable_logits"
    assert problem.logits.is_untouched()


def test_bad_arguments():
    problem = Windowed(CPU, [0], [9], 64)
    arguments = dict(zip(("queries", "keys", "key_scales", "weights", "logits"), problem.arguments(), strict=True))
    arguments["ends"] = problem.edges[1].tensor
    wide_heads = {"queries": Tensor(0, DType.E4M3, (1, 64, 256)), "keys": Tensor(0, DType.E4M3, (64, 256))}
    for changes, error, message in [
        ({"weights": Tensor(0, DType.F32, (1, 32))}, InvalidArgumentError, r"weights .* \[S, H\], here \[1, 64\]"),
        ({"ends": Tensor(0, DType.F32, (1,))}, InvalidArgumentError, "ends has type F32"),
        ({"keys": Tensor(0, DType.E4M3, (1, 64, 128))}, InvalidArgumentError, r"must be \[S, H, D\], \[keys, D\]"),
        (wide_heads, UnsupportedError, "64 heads of 256"),
        ({"key_scales": Tensor(4, DType.F32, (64,))}, UnsupportedError, "key_scales is at 0x4"),
    ]:
        with pytest.raises(error, match=message):
            ferrogemm.explain_indexer_logits(**arguments | changes, context=Context.model("h100", path="hopper"))
    with pytest.raises(InvalidArgumentError, match="logits overlaps queries"):
        ferrogemm.indexer_logits(
            **arguments | {"logits": Tensor(arguments["queries"].address + 8188, DType.F32, (1, 1))}
        )
