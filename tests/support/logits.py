"""Indexer problems whose exact logits FP32 can hold. Keys that no query sees hold NaN."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Options

from .formats import E2M1_VALUES, decode, encode
from .groups import integers
from .memory import POISON, Placed, padded


def packed(shape):
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


class Logits:
    """`mx` is the type of codes with a scale for each 32. In a head of the `wild` side, those are far apart."""

    def __init__(self, device, queries_shape, keys_shape, width, output=DType.F32, mx=None, wild=None):
        self.device, self.output, self.random = device, output, np.random.default_rng(queries_shape)
        self.dtype, shapes = mx or DType.E4M3, (queries_shape, keys_shape)
        self.codes = [self.random.choice(E2M1_VALUES if mx == DType.E2M1 else range(-3, 4), shape) for shape in shapes]
        (self.queries, self.keys), self.words = self.codes, None
        self.weights, self.scales = (
            self.random.integers(-4, 5, queries_shape[:-1]) / 2,
            self.random.choice([1] if mx else [0.5, 1, 1.5], keys_shape[:-1]),
        )
        if mx:
            powers = [self.random.integers(0, 2, (*shape[:-1], shape[-1] // 32)) for shape in shapes]
            powers[1] += self.random.integers(-4, 4, (*keys_shape[:-1], 1))
            if wild:
                # The huge block meets zeros, so all that is left is what a fold would lose.
                side = ["queries", "keys"].index(wild)
                powers[side].reshape(-1, powers[side].shape[-1])[-1, 0] += 30
                self.codes[1 - side][..., :32] = 0
            self.words = [encode(2.0**each, DType.UE8M0X4)[..., 0] for each in powers]
            self.queries, self.keys = (
                each * 2.0 ** by.repeat(32, -1) for each, by in zip(self.codes, powers, strict=True)
            )
        self.logits = Placed(device, encode(np.zeros((*queries_shape[:-2], width)), output), output, padded(1, 3))

    def place(self, is_seen):
        queries, keys = (encode(codes, self.dtype) for codes in self.codes)
        scales, scale_type = (
            (self.words[1], DType.UE8M0X4) if self.words else (encode(self.scales, DType.F32), DType.F32)
        )
        self.inputs = [
            Placed(self.device, queries, self.dtype, packed),
            Placed(self.device, np.where(is_seen[..., None], keys, POISON), self.dtype, padded(16, 16)),
            Placed(self.device, np.where(is_seen, scales, 2**32 - 1), scale_type, padded(4)),
            Placed(self.device, encode(self.weights, DType.F32), DType.F32, padded(1, 1)),
        ]
        self.query_scales = self.words and Placed(self.device, self.words[0], DType.UE8M0X4, padded(1, 2))

    def keywords(self, **options):
        return {"query_scales": self.query_scales and self.query_scales.tensor, "options": Options(**options)}

    def verify_listed(self, blocks, block_size, starts, ends, in_window, shift, fill):
        """For a sparse indexer."""
        columns = np.arange(self.logits.shape[-1])
        entries = np.pad(blocks, [(0, 0)] * (blocks.ndim - 1) + [(0, len(columns))])[..., columns // block_size]
        keys = entries * block_size + columns % block_size + shift * (starts[..., None] % block_size)
        counts = np.minimum(-((starts - ends)[..., None] // block_size), blocks.shape[-1])
        exact = np.where(of_keys(in_window, keys), of_keys(self.exact, keys), -np.inf)
        self.verify(exact, columns < counts * block_size, fill)

    def arguments(self):
        return [placed.tensor for placed in (*self.inputs, self.logits)]

    def verify(self, exact, is_live, fill):
        expected = decode(encode(exact, self.output), self.output)
        np.testing.assert_array_equal(self.logits.values(), np.where(is_live, expected, -np.inf if fill else np.nan))


def of_keys(table, keys):
    """0 for a key that does not exist."""
    grown = np.pad(table, [(0, 0)] * (table.ndim - 1) + [(1, 1)])
    return np.take_along_axis(grown, keys.clip(-1, table.shape[-1]) + 1, -1)


def exact_logits(queries, weights, keys, scales):
    return np.einsum("sh,shk->sk", weights, np.maximum(queries.astype(float) @ keys.T, 0)) * scales


class Windowed(Logits):
    def __init__(self, device, starts, ends, keys, *, heads=64, size=128, width=None, **form):
        super().__init__(device, (len(ends), heads, size), (keys, size), width or keys, **form)
        self.starts, self.ends = np.array([starts, ends], np.int64)
        self.edges = [integers(device, edges) for edges in (starts, ends)]
        self.in_window = (np.arange(keys) >= self.starts[:, None]) & (np.arange(keys) < np.array(ends)[:, None])
        self.exact = exact_logits(self.queries, self.weights, self.keys, self.scales)
        self.place(self.in_window.any(0))

    def launch(self, **keywords):
        self.logits.poison()
        given = dict(zip(("starts", "ends"), (placed.tensor for placed in self.edges), strict=True)) | keywords
        # Without it, a call takes another way.
        needed = ferrogemm.explain_indexer_logits(*self.arguments(), **given).workspace_bytes
        workspace = Placed(self.device, np.full(needed, POISON, np.uint8), DType.UE8M0)
        ferrogemm.indexer_logits(*self.arguments(), **given, workspace=workspace.tensor if needed else None)
        workspace.bits()

    def check(self, *, compressed=False, fill=False, **options):
        self.launch(compressed=compressed, fill=fill, **self.keywords(**options))
        keys = np.arange(self.logits.tensor.shape[1]) + compressed * self.starts[:, None]
        self.verify(of_keys(self.exact, keys), of_keys(self.in_window, keys), fill)

    def check_listed(self, blocks, block_size, *, follow_start=False, fill=False, **options):
        lists = integers(self.device, blocks)
        sparse = {"blocks": lists.tensor, "block_size": block_size, "blocks_follow_start": follow_start}
        self.launch(**sparse, fill=fill, **self.keywords(**options))
        self.verify_listed(blocks, block_size, self.starts, self.ends, self.in_window, follow_start, fill)


class Paged(Logits):
    def __init__(self, device, lengths, *, page=64, heads=64, size=128, **form):
        self.ends = lengths = np.array(lengths)
        used = -(-lengths.max(1).clip(0) // page)
        self.width = max(used.max(), 1) * page
        super().__init__(device, (*lengths.shape, heads, size), (used.sum() + 1, page, size), self.width, **form)
        self.table = np.full((len(lengths), self.width // page), 2**31 - 1)
        self.table[np.arange(self.width // page) < used[:, None]] = self.random.permutation(used.sum())
        self.is_live, is_seen = np.arange(self.width) < lengths[..., None], np.zeros(self.scales.shape, bool)
        self.exact = np.zeros(self.is_live.shape)
        for request in np.flatnonzero(used):
            pages, count = self.table[request, : used[request]], used[request] * page
            is_seen[pages] = self.is_live[request, :, :count].any(0).reshape(-1, page)
            self.exact[request, :, :count] = exact_logits(
                self.queries[request],
                self.weights[request],
                self.keys[pages].reshape(-1, size),
                self.scales[pages].ravel(),
            )
        self.lengths, self.page_table = integers(device, lengths), integers(device, self.table)
        self.place(is_seen)

    def schedule(self, parts):
        schedule = integers(self.device, np.full((parts + 1, 2), -1))
        ferrogemm.indexer_schedule(self.lengths.tensor, schedule.tensor)
        return schedule

    def launch(self, schedule=None, *, fill=False, stream=None, context=None, sparse=(), **options):
        integer_tensors = {
            "lengths": self.lengths.tensor,
            "page_table": self.page_table.tensor,
            "schedule": schedule and schedule.tensor,
        }
        ferrogemm.paged_indexer_logits(
            *self.arguments(),
            **integer_tensors | dict(sparse),
            fill=fill,
            stream=stream,
            context=context,
            **self.keywords(**options),
        )

    def check(self, schedule=None, *, fill=False, **options):
        self.logits.poison()
        self.launch(schedule, fill=fill, **options)
        self.verify(self.exact, self.is_live, fill)

    def check_listed(self, blocks, block_size, *, fill=False, **options):
        self.logits.poison()
        lists = integers(self.device, blocks)
        self.launch(fill=fill, sparse={"blocks": lists.tensor, "block_size": block_size}, **options)
        self.verify_listed(blocks, block_size, 0 * self.ends, self.ends, self.is_live, False, fill)
