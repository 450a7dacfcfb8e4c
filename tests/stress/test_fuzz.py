"""Garbled arguments and shapes files get an error, and never a panic. FERROGEMM_TEST_FUZZ is the number of rounds."""

import collections
import os
import random
import re
import sys
import time

import pytest
from support.processes import PYTHON_PATH, ROOT, run

import ferrogemm
from ferrogemm import Context, DType, Tensor
from ferrogemm.bench.shapes import BenchError
from ferrogemm.bench.tables import read_shapes

ROUNDS = int(os.environ.get("FERROGEMM_TEST_FUZZ", "60000"))
TABLES = [
    b'Shapes\n\nname,op,groups,M,N,K\n"q, k",masked,8,16,"4,096",7168\nup,dense,1,1,576,512\n',
    "\ufeffm;n;k;suite\r\n1;4\xa0096;7168,0;mine\r\n".encode(),
    b"k\tn\tm\n128\t64\t3\n",
]
PIECES = [
    *(bytes([byte]) for byte in b"\0\r\n\t ,;\"'._-+0e\xff\x85"),
    b"9" * 5000,
    b"x" * 140_000,
    "\u0663\xb2\u2028".encode(),
    b"m,n,k\n",
]


def test_the_entry_points_validate_plan_and_prepare_without_a_panic(stand_in_driver):
    output = run(
        sys.executable,
        ROOT / "tests/stress/fuzz_entry_points.py",
        ROUNDS,
        PYTHONPATH=PYTHON_PATH,
        STAND_IN_QUIET="1",
        **stand_in_driver,
    )
    accepted, refused = map(int, re.search(r"accepted=(\d+) refused=(\d+)", output).groups())
    assert min(accepted, refused) > ROUNDS / 10


def test_a_garbled_shapes_file_is_read_or_refused_with_its_name(tmp_path):
    draw, path, outcomes = random.Random(ROUNDS), tmp_path / "shapes.csv", collections.Counter()
    for _ in range(ROUNDS // 10):
        table = bytearray(draw.choice(TABLES))
        for _ in range(draw.randint(1, 4)):
            start = draw.randrange(len(table) + 1)
            table[start : start + draw.choice([0, 0, 1, 5])] = draw.choice([*PIECES, b"", draw.randbytes(1)])
        path.write_bytes(table)
        try:
            outcomes[all(0 < min(shape.m, shape.n, shape.k) <= 2**30 for shape in read_shapes(path))] += 1
        except BenchError as error:
            outcomes["refused" if str(error).startswith(str(path)) else str(error)] += 1
    assert set(outcomes) == {True, "refused"}


def half(*shape, dtype=DType.BF16):
    return Tensor(0, dtype, shape)


@pytest.mark.parametrize(
    ("explain", "arguments", "limit"),
    [
        (ferrogemm.explain_gemm, {"a": half(2**30 + 1, 8), "b": half(8, 8), "d": half(2**30 + 1, 8)}, "largest extent"),
        (
            ferrogemm.explain_gemm,
            {"a": half(2**30, 8), "b": half(2**30, 8), "d": half(2**30, 2**30)},
            "overflows the address space",
        ),
        (
            ferrogemm.explain_masked_gemm,
            {
                "a": half(16385, 1, 8),
                "b": half(16385, 8, 8),
                "d": half(16385, 1, 8),
                "counts": half(16385, dtype=DType.I32),
            },
            "16384",
        ),
        (
            ferrogemm.explain_quantize,
            {
                "values": half(2**30, 128),
                "output": (half(2**30, 128, dtype=DType.E4M3), half(2**30, 1, dtype=DType.F32)),
            },
            "too large for one call",
        ),
        (
            ferrogemm.explain_indexer_logits,
            {"queries": half(1, 65, 128, dtype=DType.E4M3), "keys": half(8, 128, dtype=DType.E4M3)}
            | {"key_scales": half(8, dtype=DType.F32), "weights": half(1, 65), "logits": half(1, 8)}
            | {"ends": half(1, dtype=DType.I32)},
            "64",
        ),
    ],
)
def test_sizes_past_the_limits_are_refused_at_once(explain, arguments, limit):
    start = time.process_time()
    with pytest.raises((ferrogemm.InvalidArgumentError, ferrogemm.UnsupportedError), match=limit):
        explain(**arguments, context=Context.model("h200"))
    assert time.process_time() - start < 0.5
