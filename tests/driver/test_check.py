"""The command's self-test of a card."""

from support.processes import run

from ferrogemm._abi import OPERATIONS


def names_in(report, verdict):
    return {line.split()[1].rstrip(",") for line in report.splitlines() if line.startswith(verdict)}


def test_a_card_passes_every_operation(gpu_path, command):
    report = run(command, "check")
    assert names_in(report, "ok") == {name.removeprefix("fg_") for name in OPERATIONS}
    assert gpu_path in report
    assert "checks passed" in report


def test_a_card_that_computes_nothing_fails_every_one(stand_in_driver, command):
    report = run(command, "check", expect=1, **stand_in_driver, STAND_IN_QUIET="1")
    assert names_in(report, "FAILED") == {name.removeprefix("fg_") for name in OPERATIONS}
    assert not names_in(report, "ok")
    assert "Stand-in" in report
