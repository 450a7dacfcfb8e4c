"""Many threads, and many calls."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda
from support.experts import Layer
from support.layers import blank
from support.processes import link_program, run
from support.products import Product

import ferrogemm
from ferrogemm import CPU, Context, DType, Options

THREADS = 16


def test_sixteen_threads_share_a_context_on_streams_of_their_own(device):
    context, start = Context.cpu(1) if device == CPU else Context.cuda(device), threading.Barrier(THREADS)
    rounds = 2 if device == CPU else 500
    # Each sums into its output, so that one wrong call of any shows at the end.
    products = [Product(device, 1 + 19 * i, 264, 512, types={"d": DType.F32}) for i in range(THREADS)]
    layers = [Layer(device, tokens=1 + 3 * i) for i in range(THREADS)]
    jobs = []
    for product, layer in zip(products, layers, strict=True):
        product.d.write(0)
        given = layer.arguments() | {"options": Options(dependent_launch=True), "context": context}
        workspace = blank(device, ferrogemm.explain_moe(**given).workspace_bytes, DType.UE8M0)
        jobs.append((product, given, workspace, None if device == CPU else cuda.new_stream()))

    def work(job):
        product, given, workspace, stream = job
        start.wait()
        for _ in range(rounds):
            product.launch(stream=stream, context=context, replacing={"c": product.d.tensor}, dependent_launch=True)
            ferrogemm.moe(**given, workspace=workspace.tensor, stream=stream)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, jobs))
    for product, layer in zip(products, layers, strict=True):
        assert (product.d.values() == rounds * (product.operand_values("a") @ product.operand_values("b").T)).all()
        layer.verify()


@pytest.mark.parametrize("driver", ["stand_in_driver", "gpu"])
def test_a_million_calls_leave_memory_flat(request, driver, tmp_path):
    if driver == "gpu" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("other workers would change the card's free memory")
    environment = request.getfixturevalue(driver) or {}
    output = run(link_program("tests/native/endurance.c", tmp_path), **environment, STAND_IN_QUIET="1")
    device, host = map(int, re.search(r"device=(\S+) host=(\S+)", output).groups())
    print(output)
    assert device == 0
    assert host < 1024
