"""The expert-parallel layer and DeepGEMM's Mega MoE calls, in real processes on gloo. Rank 1 has no tokens."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import LIBRARY, ROOT, run


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_agree_with_a_layer_that_has_every_expert(ranks, tmp_path):
    pytest.importorskip("torch")
    environment = {"PYTHONPATH": str(LIBRARY.parents[1]), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def one_rank(rank):
        return run(
            sys.executable, ROOT / "tests/ranks/expert_parallel.py", rank, ranks, tmp_path / "meeting", **environment
        )

    with ThreadPoolExecutor(ranks) as pool:
        assert all("ok" in output.splitlines() for output in pool.map(one_rank, range(ranks)))
