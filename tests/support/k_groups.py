"""Products grouped along K, with exact results."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Operand, Options, Packing

from .formats import decode, dequantize, encode
from .groups import ends_of, integers
from .memory import Placed, aligned_column_major, row_major, transposed, with_workspace
from .products import cdiv


class KGrouped:
    """Columns between the groups, and `spare` more after them, hold NaN. `layout` may also be "by_groups"."""

    def __init__(
        self, device, sizes, m, n, *, data=DType.E4M3, layout=transposed, alignment=1, output=DType.F32, spare=8
    ):
        self.device, self.output, random = device, output, np.random.default_rng([m, n])
        self.ends, self.spare = ends_of(sizes, alignment), spare
        self.placed, self.operands, parts = [], [], []
        for rows in (m, n):
            values = [random.integers(-3, 4, (rows, size)) for size in sizes]
            scales = [
                random.choice([0.5, 1, 1.5] if data == DType.E4M3 else [1], (rows, cdiv(size, 128))) for size in sizes
            ]
            parts.append([dequantize(*pair, 1) for pair in zip(values, scales, strict=True)])
            scales = np.hstack(scales)
            # Without a spare column, they could be taken for scales on the grid.
            fits_grid = scales.shape[1] == cdiv(self.ends[-1] + spare, 128) and layout != "by_groups"
            if fits_grid and any((self.ends - sizes) % 128):
                scales = np.pad(scales, [(0, 0), (0, 1)], constant_values=1)
            self.operands.append(self._place(values, scales, data, layout))
        self.product = np.stack([a @ b.T for a, b in zip(*parts, strict=True)])
        self.start = random.integers(-9, 10, self.product.shape)
        self.d = Placed(device, encode(self.start, output), output)

    def _place(self, values, scales, data, layout):
        rows, by_groups = len(scales), layout == "by_groups"
        bits = ~np.zeros((rows, self.ends[-1] + self.spare), encode([0], data).dtype)
        for group, end in zip(values, self.ends, strict=True):
            begin = end - group.shape[1]
            target = (
                bits.ravel()[begin * rows : end * rows].reshape(rows, -1 if group.size else 0)
                if by_groups
                else bits[:, begin:end]
            )
            target[...] = encode(group, data)
        self.placed.append(Placed(self.device, bits, data, row_major if by_groups else layout))
        if data != DType.E4M3:
            return self.placed[-1].tensor
        self.placed.append(Placed(self.device, encode(scales, DType.F32), DType.F32, aligned_column_major))
        return Operand(
            self.placed[-2].tensor, self.placed[-1].tensor, packing=Packing.BY_GROUPS if by_groups else Packing.PLAIN
        )

    def check(self, kind, values, *, accumulate=True, alignment=0, alpha=1, index_type=DType.I32, **options):
        self.d.write(encode(self.start, self.output)) if accumulate else self.d.poison()
        layout = integers(self.device, values, dtype=index_type)
        keywords = {
            kind: layout.tensor,
            "c": self.d.tensor if accumulate else None,
            "alignment": alignment,
            "alpha": alpha,
        }
        functions = ferrogemm.k_grouped_gemm, ferrogemm.explain_k_grouped_gemm
        with_workspace(self.device, *functions, *self.operands, self.d.tensor, **keywords, options=Options(**options))
        self.verify(alpha * self.product + accumulate * self.start, f"{kind} {options}")

    def verify(self, exact, label=""):
        np.testing.assert_array_equal(self.d.values(), decode(encode(exact, self.output), self.output), err_msg=label)
