"""A sum that shares a register bank with its product costs a long product 3%, and ptxas does not report it."""

import pytest
from support.cubins import instructions_in, newest_cubin

FFMA = 0x223


def additions_in(cubin):
    """The (product, sum) registers of each FFMA that adds to a sum in place."""
    for low, high in instructions_in(cubin):
        result, product, addend = low >> 16 & 255, low >> 24 & 255, high & 255
        if low & 0xFFF == FFMA and result == addend:
            yield product, addend


LARGEST = ["wide_128x224", "wide_128x256", "wide_192x128"]
KERNELS = [name + variant for name in ("wide_128x128", "wide_128x192", *LARGEST) for variant in ("", "_dense")]


@pytest.mark.parametrize("kernel", KERNELS + [name + "_grouped" for name in LARGEST] + ["gated_128x256"])
def test_sums_and_products_lie_in_different_banks(kernel):
    additions = list(additions_in(newest_cubin(kernel, "sm_90a")))
    assert len(additions) >= 64  # a whole K block
    assert sum(product % 2 == addend % 2 for product, addend in additions) < len(additions) / 3
