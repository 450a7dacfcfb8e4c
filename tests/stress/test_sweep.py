"""Random valid problems of every operation, between guard bytes. A seed is the same problem on every device.

FERROGEMM_TEST_SWEEP is how many to run, such as 20000, or a range of seeds, such as 1234:1235.
"""

import faulthandler
import os
import sys

import pytest
from support import cuda
from sweep import SHARES
from sweep.draw import Draw

SEEDS = range(*map(int, os.environ.get("FERROGEMM_TEST_SWEEP", "400").split(":")))
SEEDS_IN_A_TEST = 20
HANG_SECONDS = 120


@pytest.fixture
def _watchdog():
    """A kernel that hangs never returns to Python."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def run_problem(seed, device):
    draw = Draw(seed, device)
    (problem,) = draw.choices(list(SHARES), list(SHARES.values()))
    try:
        problem(draw)
    except Exception as error:
        raise AssertionError(f"seed {seed}, {problem.__name__}: {error}") from error


@pytest.mark.usefixtures("_watchdog")
@pytest.mark.parametrize("first", SEEDS[::SEEDS_IN_A_TEST])
def test_random_problems(device, first):
    for seed in range(first, min(first + SEEDS_IN_A_TEST, SEEDS.stop)):
        run_problem(seed, device)


@pytest.mark.usefixtures("_watchdog")
@pytest.mark.parametrize("first", range(0, 600, SEEDS_IN_A_TEST))
def test_problems_that_come_again_at_other_addresses(gpu, first, monkeypatch):
    """From the third time on, a context moves the launches that it remembers."""
    allocate, free, held = cuda.allocate, cuda.free, []
    # Nothing is freed meanwhile, and each tensor moves by a distance of its own.
    monkeypatch.setattr(cuda, "free", held.append)
    monkeypatch.setattr(cuda, "allocate", lambda size: allocate(size + 512 * (len(held) % 7)))
    for seed in range(first, first + SEEDS_IN_A_TEST):
        for _ in range(3):
            run_problem(seed, gpu)
        while held:
            free(held.pop())
