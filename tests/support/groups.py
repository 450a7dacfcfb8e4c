"""Grouped products with exact results, whose dead rows hold garbage."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Options

from .formats import decode, encode
from .memory import POISON, Placed, aligned_column_major, row_major, with_workspace
from .products import Product

DEAD = -1
INT_MAX, INT_MIN = 2**31 - 1, -(2**31)


def integers(device, values, layout=row_major, dtype=DType.I32):
    size = dtype.bits // 8
    return Placed(device, np.asarray(values, np.int64).astype(f"i{size}").view(f"u{size}"), dtype, layout)


def ids_of(sizes, alignment=1):
    return np.array([row for group, size in enumerate(sizes) for row in [group] * size + [DEAD] * (-size % alignment)])


def ends_of(sizes, alignment):
    padded = -(-np.array(sizes) // alignment) * alignment
    return np.cumsum(padded) - padded + sizes


class Grouped:
    """`ids` is the truth: the group of each row, [M] or for a masked product [G, capacity]."""

    def __init__(self, device, ids, groups, n, k, *, output=DType.BF16, bias=None, alpha=1, layouts=(), **keywords):
        self.device, self.ids, self.output, self.alpha = device, np.asarray(ids), output, alpha
        *batch, m = self.ids.shape
        layouts = {"a_scales": aligned_column_major} | dict(layouts)
        self.tokens = Product(device, m, 0, k, batch=batch, layouts=layouts, **keywords)
        keywords["types"] = keywords.get("types", {}) | ({"bias": bias} if bias else {})
        self.weights = Product(device, 0, n, k, batch=(groups,), layouts=layouts, **keywords)
        self.bias = {"bias": self.weights.placed["bias"].tensor} if bias else {}
        for name in {"a", "a_scales"} & set(self.tokens.placed):
            placed = self.tokens.placed[name]
            garbage = np.iinfo(placed.bits_type).max
            placed.write(np.where(self.ids[..., None] == DEAD, garbage, placed.bits()))
        self.d = Placed(device, encode(np.zeros((*batch, m, n)), output), output, layouts.get("d", row_major))
        a, b = self.tokens.operand_values("a"), self.weights.operand_values("b")
        self.exact = np.zeros((*batch, m, n))
        for group in np.unique(self.ids[self.ids != DEAD]):
            self.exact[self.ids == group] = alpha * a[self.ids == group] @ b[group].T + (
                self.weights.values["bias"][group] if bias else 0
            )

    @classmethod
    def masked(cls, device, counts, capacity, n, k, **keywords):
        ids = np.where(np.arange(capacity) < np.array(counts)[:, None], np.arange(len(counts))[:, None], DEAD)
        return cls(device, ids, len(counts), n, k, **keywords)

    def arguments(self):
        return self.tokens.arguments()["a"], self.weights.arguments()["b"], self.d.tensor

    def launch(self, kind, layout, *, options=(), **keywords):
        name = "masked_gemm" if kind == "counts" else "grouped_gemm"
        functions = getattr(ferrogemm, name), getattr(ferrogemm, f"explain_{name}")
        with_workspace(
            self.device,
            *functions,
            *self.arguments(),
            **{kind: layout.tensor},
            options=Options(**dict(options)),
            alpha=self.alpha,
            **keywords | self.bias,
        )

    def verify(self, zeroed_alignment=None, label=""):
        written = live = self.ids != DEAD
        if zeroed_alignment:
            blocks = np.arange(len(live)) // zeroed_alignment
            written = np.isin(blocks, blocks[live])
        bits = self.d.bits()
        assert (bits[~written].view(np.uint8) == POISON).all(), f"dead rows were written {label}"
        expected = decode(encode(self.exact[written], self.output), self.output)
        np.testing.assert_array_equal(decode(bits[written], self.output), expected, err_msg=label)

    def check(self, kind, values, index_type=DType.I32, **keywords):
        layout = integers(self.device, values, dtype=index_type)
        self.d.poison()
        self.launch(kind, layout, **keywords)
        self.verify(keywords.get("alignment", 128) if keywords.get("zero_padding") else None, f"{kind} {keywords}")


def check_signals(product, counts, **keywords):
    _, capacity, n = product.exact.shape
    live = np.arange(0, capacity, 64) < np.array(counts)[:, None]
    signal = integers(product.device, [5] * (live.size + 3))
    product.check("counts", counts, signal=signal.tensor, **keywords)
    assert signal.bits().tolist() == [*(5 + n * live.ravel()), 5, 5, 5]
