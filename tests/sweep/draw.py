"""Random sizes, types, layouts and options, weighted towards the edges of tiles and the tuned kernels."""

import contextlib
import random

import numpy as np
from support.formats import GGUF_BYTES, GGUF_VALUES
from support.groups import INT_MAX, INT_MIN
from support.memory import padded, transposed
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, WEIGHT_ONLY, format_of

from ferrogemm import CPU, DType, UnsupportedError

FLOATS = [DType.BF16, DType.BF16, DType.F16, DType.F32]
SCALES = [DType.F32, DType.F32, DType.F32, DType.BF16, DType.F16, DType.UE8M0, DType.UE8M0X4]


class Draw(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        self.device, self.arrays = device, np.random.default_rng(seed)
        # One odd operand is enough for the portable kernels, so most problems have none.
        self.is_tidy = self.chance(0.7)

    def chance(self, probability):
        return self.random() < probability

    def size(self, most, multiple=1, least=0):
        edge = self.choice([8, 16, 64, 128, 128, 256])
        near_edge = edge * self.randint(1, max(most // edge, 1)) + self.choice([0, 0, 0, -1, 1])
        size = self.choices([0, int(most ** self.random()), self.randint(1, most), near_edge], [1, 25, 25, 50])[0]
        return -(-max(min(size, most), least) // multiple) * multiple

    def hostile(self, values, probability=0.1):
        """Integers, of which some are replaced by ones that no engine should pass."""
        values = np.asarray(values, np.int64)
        bad = self.arrays.choice([INT_MIN, -2, -1, values.max(initial=0) + 1, 2**16, 2**30, INT_MAX], values.shape)
        return np.where(self.arrays.random(values.shape) < self.choice([0, probability]), bad, values)

    def any_layout(self):
        """Any order of the axes, with gaps, and perhaps backwards."""
        seed = self.random()

        def strides(shape):
            draw, found = random.Random(seed), [0] * len(shape)
            reach = draw.choice([1, 1, 1, 2])
            for axis in draw.sample(range(len(shape)), len(shape)):
                found[axis] = reach * draw.choice([1, 1, 1, -1])
                reach = max(reach * shape[axis], 1) + draw.choice([0, 1, -reach * shape[axis] % 16])
            return tuple(found)

        return strides

    def layout(self):
        """For what the tuned kernels take in any layout."""
        return self.choice([padded(1), padded(8), self.any_layout()])

    def operand_layout(self, dtype, may_transpose=True):
        if dtype in GGUF_BYTES:
            return padded(GGUF_BYTES[dtype], self.choice([0, 0, GGUF_BYTES[dtype]]))
        if may_transpose and dtype != DType.E2M1 and self.chance(0.25):
            return transposed if self.is_tidy else self.any_layout()
        return padded(16, self.choice([0, 0, 48])) if self.is_tidy else padded(1, self.choice([0, 0, 1, 3]))

    def options(self):
        flags = ("dependent_launch", "constant_weights", "batch_invariant", "trust_pointers")
        budget = self.choice([0, 0, 0, 0, 1, 2, 3, 129, self.randint(1, 140)])
        return {flag: self.chance(0.3) for flag in flags} | {"sm_budget": budget}

    def operands(self):
        """The name of a format, the keywords of a Product in it, and what K must be a multiple of."""
        name = self.choice([*["", "", "16bit"] * 3, *KERNEL_FORMATS])
        keywords = dict(KERNEL_FORMATS[name])
        step = GGUF_VALUES.get(keywords.get("gguf"), {"int4": 8, "mxfp4": 2, "nvfp4": 2}.get(name, 1))
        if name == "16bit":
            keywords["data"] = self.choice([DType.BF16, DType.F16])
        elif name.startswith("fp4"):
            keywords["fp4"], step = ("repacked", 32) if self.chance(0.3) else (True, 16 if self.is_tidy else 2)
        if has_fp4_tokens := name in ("fp4x32", "scales1x32") and self.chance(0.4):
            keywords["fp4_tokens"], step = True, max(step, 2)
        b_type = keywords.get("gguf", DType.E2M1 if "fp4" in keywords else DType.E4M3)
        b_type = WEIGHT_ONLY[name][0] if name in WEIGHT_ONLY else b_type
        keywords["layouts"] = {
            "a": self.operand_layout(DType.E2M1 if has_fp4_tokens else DType.E4M3),
            "b": self.operand_layout(b_type),
        }
        keywords["layouts"] |= {name: self.layout() for name in ("a_scales", "b_scales", "c", "d", "bias")}
        keywords["offsets"] = {
            name: self.choice([0, 0, 0, 1, 3]) for name in ("a_scales", "b_scales", "c", "d", "bias")
        }
        keywords["offsets"] |= {side: self.choice([0, 0, 16] if self.is_tidy else [0, 2, 6]) for side in "ab"}
        keywords["types"] = {"a_scales": self.choice(SCALES), "b_scales": self.choice(SCALES)}
        return name, keywords, step

    def run(self, check, operands=None):
        """Calls `check` with options, and on a GPU at times again with a forced kernel, which may decline."""
        check(self.options())
        if self.device != CPU and operands is not None and self.chance(0.5):
            kernel = self.choice([name for name in PRODUCT_KERNELS if format_of(name) == operands])
            setting = self.choice(
                ["", "", f",split={self.randint(1, 8)}", ",stages=2", ",share=weights", ",share=tokens"]
            )
            with contextlib.suppress(UnsupportedError):
                check(self.options() | {"kernel": kernel + setting})
