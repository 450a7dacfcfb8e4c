"""Room for a product's E4M3 output, and the bits that NumPy gives it."""

import numpy as np

import ferrogemm
from ferrogemm import DType

from .formats import E4M3_VALUES, dequantize, encode
from .layers import blank, floats
from .memory import Placed, row_major, with_workspace
from .products import cdiv
from .quantized import reference


class Fp8Output:
    def __init__(self, product, scale_type=DType.UE8M0X4, *, tiled=False, layout=row_major, scale_layout=row_major):
        self.product, self.tiled, device = product, tiled, product.device
        *batch, m, n = product.d.shape
        self.data, self.count = (
            Placed(device, np.zeros(product.d.shape, "u1"), DType.E4M3, layout),
            blank(device, 1, DType.I32),
        )
        shape = (cdiv(m, 128), 512 * cdiv(n, 128)) if tiled else (m, cdiv(n, 32))
        self.scales = floats(device, np.ones((*batch, *shape)), scale_type, scale_layout)

    def launch(self, **keywords):
        self.data.poison(), self.scales.poison(), self.count.poison()
        outputs = {"d": self.data.tensor, "d_scales": self.scales.tensor, "clamped_count": self.count.tensor}
        given = self.product.arguments() | outputs | {"tiled_scales": self.tiled, "alpha": self.product.alpha}
        with_workspace(self.product.device, ferrogemm.gemm, ferrogemm.explain_gemm, **given | keywords)

    def values(self):
        """For FP32 scales."""
        return dequantize(E4M3_VALUES[self.data.bits()], self.scales.values(), 1, 32)

    def check(self, clamp=0, **keywords):
        self.launch(clamp=clamp, **keywords)
        sums, bound = np.broadcast_to(self.product.expected(), self.data.shape), np.float32(clamp or np.inf)
        assert "clamped_count" in keywords or self.count.bits() == (np.abs(sums) > bound).sum()
        if not sums.size:
            return
        scales, code_values = reference(sums.clip(-bound, bound), (1, 32), DType.E4M3, True)
        expected = encode(scales, self.scales.tensor.dtype)
        if self.scales.tensor.dtype == DType.UE8M0X4:
            expected.view(np.uint8)[..., scales.shape[-1] :] = 0
        np.testing.assert_array_equal(E4M3_VALUES[self.data.bits()], code_values)
        np.testing.assert_array_equal(self.scales.bits(), in_tiles(expected) if self.tiled else expected)


def in_tiles(words):
    """cuBLASLt's 128x4 layout. Rows that do not exist keep their poison."""
    *batch, m, width = words.shape
    grown = np.pad(words, [(0, 0)] * len(batch) + [(0, -m % 128), (0, 0)], constant_values=2**32 - 1)
    return grown.reshape(*batch, -1, 4, 32, width).swapaxes(-1, -3).reshape(*batch, -1, 128 * width)
