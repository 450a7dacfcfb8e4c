"""Products whose exact result FP32 can hold, so that any order of summation must give the same bits."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Operand, Options

from .formats import decode, dequantize, encode
from .memory import Placed, row_major, with_workspace

TYPES = {"a": DType.E4M3, "b": DType.E4M3, "a_scales": DType.F32, "b_scales": DType.F32, "d": DType.BF16}

# By the end of the kernels' names, the keywords of a Product that they take.
FORMATS = {
    "": {},
    "scales1x128": {"blocks": (1, 1)},
    "scales32x32": {"blocks": (1, 32), "block_k": 32},
    "scales1x32": {"blocks": (1, 1), "block_k": 32},
    "16bit": {"data": DType.BF16},
}


def format_of(kernel):
    return "".join(kernel.split(",")[0].split("_")[2:])


def cdiv(a, b):
    return -(-a // b)


class Product:
    """Small random integers with varied scales. Dictionaries by tensor name override values, types and layouts."""

    def __init__(
        self,
        device,
        m,
        n,
        k,
        *,
        batch=(),
        data=DType.E4M3,
        blocks=(1, 128),
        block_k=128,
        values=(),
        types=(),
        layouts=(),
        offsets=(),
    ):
        random, self.device, self.blocks, self.block_k = np.random.default_rng([m, n, k]), device, blocks, block_k
        self.types = TYPES | dict(types) | {"a": data, "b": data}
        if data != DType.E4M3:
            del self.types["a_scales"], self.types["b_scales"]
        shapes = {"a": (m, k), "b": (n, k), "c": (m, n), "d": (m, n), "bias": (n,)}
        shapes |= {
            f"{side}_scales": (cdiv(rows, block), cdiv(k, block_k))
            for side, rows, block in zip("ab", (m, n), blocks, strict=True)
        }
        self.values, self.placed = {}, {}
        for name, dtype in self.types.items():
            shape = (*batch, *shapes[name])
            if name in dict(values):
                given = np.asarray(values[name], np.float64)
                self.values[name] = given if given.ndim == len(shapes[name]) else np.broadcast_to(given, shape)
            elif name.endswith("scales"):
                choices = [0.5, 1, 2] + ([0.75, 1.5] if dtype in (DType.F32, DType.BF16) else [])
                self.values[name] = random.choice(choices, shape)
            else:
                self.values[name] = random.integers(-3, 4, shape, np.int8)
            layout, offset = dict(layouts).get(name, row_major), dict(offsets).get(name, 0)
            self.placed[name] = Placed(device, encode(self.values[name], dtype), dtype, layout, offset)
        self.d = self.placed["d"]
        self.d.poison()
        self._expected = None

    @classmethod
    def of_ones(cls, device, m, n, k, values=(), **keywords):
        return cls(
            device, m, n, k, values=dict.fromkeys(("a", "b", "a_scales", "b_scales"), 1) | dict(values), **keywords
        )

    def arguments(self, tensors=()):
        tensors = {name: placed.tensor for name, placed in self.placed.items()} | dict(tensors)
        for side, block in zip("ab", self.blocks, strict=True):
            tensors[side] = Operand(tensors[side], tensors.pop(f"{side}_scales", None), block, self.block_k)
        return tensors

    def launch(self, *, stream=None, context=None, replacing=(), **options):
        keywords = self.arguments(replacing) | {"options": Options(**options), "stream": stream, "context": context}
        with_workspace(self.device, ferrogemm.gemm, ferrogemm.explain_gemm, **keywords)

    def run(self, **options):
        self.d.poison()
        self.launch(**options)
        return self.d.values()

    def explain(self, **options):
        return ferrogemm.explain_gemm(**self.arguments(), options=Options(**options))

    def operand_values(self, side):
        if f"{side}_scales" not in self.values:
            return self.values[side].astype(np.float64)
        return dequantize(self.values[side], self.values[f"{side}_scales"], self.blocks["ab".index(side)], self.block_k)

    def expected(self):
        if self._expected is None:
            exact = self.operand_values("a") @ self.operand_values("b").swapaxes(-1, -2) + self.values.get("c", 0)
            if "bias" in self.values:
                exact = exact + self.values["bias"][..., None, :]
            self._expected = decode(encode(exact, self.types["d"]), self.types["d"])
        return self._expected

    def verify(self, label=""):
        found = self.d.values()
        np.testing.assert_array_equal(found, np.broadcast_to(self.expected(), found.shape), err_msg=label)

    def check(self, **options):
        self.d.poison()
        self.launch(**options)
        self.verify(str(options))
