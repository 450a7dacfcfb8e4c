"""A sum that shares a register bank with its product costs a long product 3%, and ptxas does not report it."""

import shutil
import struct
from pathlib import Path

import pytest

FFMA = 0x223


def additions_in(cubin):
    """The (product, sum) registers of each FFMA that adds to a sum in place."""
    code = cubin.read_bytes()
    for low, high in struct.iter_unpack("<QQ", code[: len(code) // 16 * 16]):
        result, product, addend = low >> 16 & 255, low >> 24 & 255, high & 255
        if low & 0xFFF == FFMA and result == addend:
            yield product, addend


@pytest.mark.parametrize("kernel", ["wide_128x128", "wide_128x192", "wide_128x224", "wide_128x256", "wide_192x128"])
def test_sums_and_products_lie_in_different_banks(kernel):
    command = shutil.which("ferrogemm") or pytest.skip("the ferrogemm command is not on PATH")
    cubins = list(Path(command).parent.glob(f"build/ferrogemm-*/out/{kernel}.sm_90a.cubin")) or pytest.skip(
        "no build folder"
    )
    additions = list(additions_in(max(cubins, key=lambda cubin: cubin.stat().st_mtime)))
    assert len(additions) > 64
    assert sum(product % 2 == addend % 2 for product, addend in additions) < len(additions) / 3
