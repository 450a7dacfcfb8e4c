"""Products whose exact result FP32 can hold, so that any order of summation must give the same bits."""

import re

import numpy as np

import ferrogemm
from ferrogemm import DType, Operand, Options, Packing

from .formats import E2M1_VALUES, GGUF_KINDS, GGUF_VALUES, decode, dequantize, encode, random_gguf
from .memory import Placed, padded, row_major, with_workspace

TYPES = {"a": DType.E4M3, "b": DType.E4M3, "a_scales": DType.F32, "b_scales": DType.F32, "d": DType.BF16}

# By the end of the kernels' names, the keywords of a Product that they take.
FORMATS = {
    "": {},
    "scales1x128": {"blocks": (1, 1)},
    "scales32x32": {"blocks": (1, 32), "block_k": 32},
    "scales1x32": {"blocks": (1, 1), "block_k": 32},
    "16bit": {"data": DType.BF16},
}
KERNEL_FORMATS = FORMATS | {"fp4": {"fp4": True}, "fp4x32": {"fp4": True, "block_k": 32}}
GGUF_KERNELS = {
    "gguf" + dtype.name[5:].lower().removesuffix("_0").replace("_", "").replace("mx", ""): dtype for dtype in GGUF_KINDS
}
KERNEL_FORMATS |= {name: {"gguf": dtype} for name, dtype in GGUF_KERNELS.items()}
# Weights that meet BF16 tokens: their type, their block, and any type that their scales must have.
WEIGHT_ONLY = {
    "e4m3": (DType.E4M3, (64, 96), None),
    "int8": (DType.I8, (1, 64), None),
    "int4": (DType.U4X8, (1, 32), None),
    "mxfp4": (DType.E2M1, (1, 32), DType.UE8M0),
    "nvfp4": (DType.E2M1, (1, 16), DType.E4M3),
}
KERNEL_FORMATS |= {name: {"codes": name} for name in WEIGHT_ONLY}
# The others are for an expert's first product or a linear layer, or take only packed scales.
PRODUCT_KERNELS = [name for name in ferrogemm.kernel_names() if not re.match("gated|portable_8x|sm120.*fp4$", name)]


def tuned_for(kernel):
    return {"portable": None, "sm120": "sm120"}.get(kernel.split("_")[0], "hopper")


def whole_k(k, gguf=None, **_):
    """The next that weights of this format can have."""
    return k + -k % GGUF_VALUES.get(gguf, 1)


def scale_type_for(name, wanted):
    """That one, if the tuned kernels take it."""
    if name in ("int4", "int8", "fp8_channels") and wanted in (DType.UE8M0, DType.UE8M0X4):
        return DType.BF16
    return (name in WEIGHT_ONLY and WEIGHT_ONLY[name][2]) or wanted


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
        fp4=False,
        fp4_tokens=False,
        gguf=None,
        codes=None,
        alpha=1,
        values=(),
        types=(),
        layouts=(),
        offsets=(),
    ):
        random, self.device, self.alpha = np.random.default_rng([m, n, k]), device, alpha
        data, k = DType.BF16 if gguf or codes else data, whole_k(k, gguf)
        self.blocks = {"a": (blocks[0], block_k), "b": (1, 32) if fp4 or gguf else (blocks[1], block_k)}
        self.types = TYPES | {"a": data, "b": data} | ({"b": DType.E2M1, "b_scales": DType.UE8M0} if fp4 else {})
        self.types |= {name: dtype for name, dtype in dict(types).items() if name not in ("a", "b")}
        layouts = ({"b": padded(16)} if fp4 else {}) | dict(layouts)
        if fp4_tokens:
            self.types["a"] = DType.E2M1
        if data != DType.E4M3:
            del self.types["a_scales"], self.types["b_scales"]
        if codes:
            self.types["b"], self.blocks["b"], _ = WEIGHT_ONLY[codes]
            self.types["b_scales"] = scale_type_for(codes, dict(types).get("b_scales", DType.BF16))
            layouts = {"b": padded(16)} | layouts
        shapes = {"a": (m, k), "b": (n, k), "c": (m, n), "d": (m, n), "bias": (n,)}
        shapes |= {f"{side}_scales": tuple(map(cdiv, shapes[side], block)) for side, block in self.blocks.items()}
        self.values, self.placed = {}, {}
        for name, dtype in self.types.items():
            shape = (*batch, *shapes[name])
            if name in dict(values):
                given = np.asarray(values[name], np.float64)
                self.values[name] = given if given.ndim == len(shapes[name]) else np.broadcast_to(given, shape)
            elif name.endswith("scales"):
                choices = [3 if dtype == DType.E4M3 else 0.5, 1, 2] + (
                    [0.75, 1.5] if dtype in (DType.F32, DType.BF16, DType.F16) else []
                )
                self.values[name] = random.choice(choices, shape)
            elif dtype == DType.U4X8:
                self.values[name] = random.integers(-8, 8, shape, np.int8)
            elif dtype == DType.E2M1:
                self.values[name] = random.choice(E2M1_VALUES, shape)
            else:
                self.values[name] = random.integers(-3, 4, shape, np.int8)
            layout, offset = layouts.get(name, row_major), dict(offsets).get(name, 0)
            self.placed[name] = Placed(device, encode(self.values[name], dtype), dtype, layout, offset)
        if gguf:
            stored, self.values["b"] = random_gguf(random, gguf, self.values["b"].shape, (-1, 2))
            self.placed["b"] = Placed(device, stored, gguf, layouts.get("b", row_major), dict(offsets).get("b", 0))
        self.d = self.placed["d"]
        self.d.poison()
        self._expected = None
        self.packings = {"a": Packing.PLAIN, "b": Packing.PLAIN}
        if fp4 == "repacked":
            self.packings["b"] = ferrogemm.repack_fp4(self.arguments()["b"], self.placed["b"].tensor).packing

    @classmethod
    def of_ones(cls, device, m, n, k, values=(), **keywords):
        return cls(
            device, m, n, k, values=dict.fromkeys(("a", "b", "a_scales", "b_scales"), 1) | dict(values), **keywords
        )

    def arguments(self, tensors=()):
        tensors = {name: placed.tensor for name, placed in self.placed.items()} | dict(tensors)
        for side, block in self.blocks.items():
            tensors[side] = Operand(tensors[side], tensors.pop(f"{side}_scales", None), *block, self.packings[side])
        return tensors

    def launch(self, *, stream=None, context=None, replacing=(), **options):
        keywords = self.arguments(replacing) | {"options": Options(**options), "stream": stream, "context": context}
        with_workspace(self.device, ferrogemm.gemm, ferrogemm.explain_gemm, **keywords, alpha=self.alpha)

    def run(self, **options):
        self.d.poison()
        self.launch(**options)
        return self.d.values()

    def explain(self, **options):
        return ferrogemm.explain_gemm(**self.arguments(), options=Options(**options))

    def operand_values(self, side):
        if f"{side}_scales" not in self.values:
            return self.values[side].astype(np.float64)
        return dequantize(self.values[side], self.values[f"{side}_scales"], *self.blocks[side])

    def expected(self):
        if self._expected is None:
            exact = self.operand_values("a") @ self.operand_values("b").swapaxes(-1, -2)
            exact = self.alpha * exact + self.values.get("c", 0)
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
