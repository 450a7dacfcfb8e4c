"""The expert-parallel layer, the Mega MoE calls and sharded training, in real processes. Rank 1 has no tokens."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import LIBRARY, ROOT, run

import ferrogemm


def check_ranks(ranks, backend, folder):
    pytest.importorskip("torch")
    environment = {"PYTHONPATH": str(LIBRARY.parents[1]), "OMP_NUM_THREADS": "1"}
    environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")

    def one_rank(rank):
        script = ROOT / "tests/integrations/ranks/expert_parallel.py"
        return run(sys.executable, script, rank, ranks, folder / "meeting", backend, **environment)

    with ThreadPoolExecutor(ranks) as pool:
        assert all("ok" in output.splitlines() for output in pool.map(one_rank, range(ranks)))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_agree_with_a_layer_that_has_every_expert(ranks, tmp_path):
    check_ranks(ranks, "gloo", tmp_path)


@pytest.mark.usefixtures("gpu")
def test_on_nccl_with_the_gpus_at_hand(tmp_path):
    check_ranks(min(ferrogemm.device_count(), 4), "nccl", tmp_path)
