"""Random calls of the indexer, with exact results."""

import numpy as np
from support.groups import INT_MAX, integers
from support.logits import Paged, Windowed

from ferrogemm import DType

from .draw import FLOATS


def query_format(draw):
    heads = draw.choice([64, 64, 32, 16, draw.randint(1, 64)])
    mx = draw.choice([None, None, DType.E4M3, DType.E2M1])
    size = draw.choice([128, 128, 64, 64 if mx == DType.E2M1 else 32])
    return {"heads": heads, "size": size, "output": draw.choice(FLOATS), "mx": mx}


def lists(draw, queries, keys):
    block_size = 2 ** draw.randint(0, 7)
    return draw.hostile(
        draw.arrays.integers(0, keys // block_size + 1, (*queries, draw.size(100, least=1)))
    ), block_size


def windowed(draw):
    queries, keys = draw.size(70, least=1), draw.size(1500, least=1)
    starts = draw.arrays.integers(0, keys, queries) * draw.chance(0.7)
    ends = draw.hostile(starts + draw.arrays.integers(0, keys, queries))
    width = draw.choice([keys, draw.size(1500, least=1)])
    problem = Windowed(draw.device, draw.hostile(starts), ends, keys, width=width, **query_format(draw))
    problem.check(compressed=draw.chance(0.5), fill=draw.chance(0.5), **draw.options())
    problem.check_listed(*lists(draw, [queries], keys), follow_start=draw.chance(0.5), fill=draw.chance(0.5))


def paged(draw):
    requests, depth, page = draw.size(12, least=1), draw.randint(1, 5), draw.choice([16, 32, 48, 64, 64, 256])
    lengths = np.array([[draw.size(1200)] for _ in range(requests)]) + draw.arrays.integers(-3, 3, (requests, depth))
    problem = Paged(draw.device, lengths, page=page, **query_format(draw))
    is_lost = draw.arrays.random(problem.table.shape) < draw.choice([0, 0.1])
    table = np.where(is_lost, draw.choice([-1, len(problem.keys), INT_MAX]), problem.table)
    problem.page_table = integers(draw.device, table)
    problem.exact *= np.repeat(~is_lost, page, 1)[:, None]
    garbage = integers(draw.device, draw.hostile(draw.arrays.integers(0, 9, (20, 2))))
    schedule = draw.choice([None, problem.schedule(draw.choice([132, draw.randint(1, 200)])), garbage])
    problem.check(schedule, fill=draw.chance(0.5), **draw.options())
    problem.check_listed(*lists(draw, lengths.shape, problem.width), fill=draw.chance(0.5))
