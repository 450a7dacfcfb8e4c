"""Indexer problems whose exact logits FP32 can hold. Keys that no query sees hold NaN."""

import numpy as np

import ferrogemm
from ferrogemm import DType, Options

from .formats import decode, encode
from .groups import integers
from .memory import POISON, Placed, padded


def packed(shape):
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


class Logits:
    def __init__(self, device, queries_shape, keys_shape, width, output):
        self.device, self.output, self.random = device, output, np.random.default_rng(queries_shape)
        self.queries, self.keys = (self.random.integers(-3, 4, shape) for shape in (queries_shape, keys_shape))
        self.weights, self.scales = (
            self.random.integers(-4, 5, queries_shape[:-1]) / 2,
            self.random.choice([0.5, 1, 1.5], keys_shape[:-1]),
        )
        self.logits = Placed(device, encode(np.zeros((*queries_shape[:-2], width)), output), output, padded(1, 3))

    def place(self, is_seen):
        keys = np.where(is_seen[..., None], encode(self.keys, DType.E4M3), POISON)
        scales = np.where(is_seen, encode(self.scales, DType.F32), 2**32 - 1)
        self.inputs = [
            Placed(self.device, encode(self.queries, DType.E4M3), DType.E4M3, packed),
            Placed(self.device, keys, DType.E4M3, padded(16, 16)),
            Placed(self.device, scales, DType.F32, padded(4)),
            Placed(self.device, encode(self.weights, DType.F32), DType.F32, padded(1, 1)),
        ]

    def arguments(self):
        return [placed.tensor for placed in (*self.inputs, self.logits)]

    def verify(self, exact, is_live, fill):
        expected = decode(encode(exact, self.output), self.output)
        np.testing.assert_array_equal(self.logits.values(), np.where(is_live, expected, -np.inf if fill else np.nan))


def exact_logits(queries, weights, keys, scales):
    return np.einsum("sh,shk->sk", weights, np.maximum(queries.astype(float) @ keys.T, 0)) * scales


class Windowed(Logits):
    def __init__(self, device, starts, ends, keys, *, heads=64, size=128, width=None, output=DType.F32):
        super().__init__(device, (len(ends), heads, size), (keys, size), width or keys, output)
        self.starts, self.edges = np.array(starts, np.int64), [integers(device, edges) for edges in (starts, ends)]
        self.in_window = (np.arange(keys) >= self.starts[:, None]) & (np.arange(keys) < np.array(ends)[:, None])
        self.exact = exact_logits(self.queries, self.weights, self.keys, self.scales)
        self.place(self.in_window.any(0))

    def check(self, *, compressed=False, fill=False, **options):
        self.logits.poison()
        starts, ends = (placed.tensor for placed in self.edges)
        ferrogemm.indexer_logits(
            *self.arguments(), starts=starts, ends=ends, compressed=compressed, fill=fill, options=Options(**options)
        )
        keys = np.arange(self.logits.tensor.shape[1]) + compressed * self.starts[:, None]
        exact, in_window = (
            np.take_along_axis(np.pad(table, [(0, 0), (1, 1)]), keys.clip(-1, len(self.keys)) + 1, 1)
            for table in (self.exact, self.in_window)
        )
        self.verify(exact, in_window, fill)


class Paged(Logits):
    def __init__(self, device, lengths, *, page=64, heads=64, size=128, output=DType.F32):
        lengths = np.array(lengths)
        used = -(-lengths.max(1).clip(0) // page)
        self.width = max(used.max(), 1) * page
        super().__init__(device, (*lengths.shape, heads, size), (used.sum() + 1, page, size), self.width, output)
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

    def launch(self, schedule=None, *, fill=False, stream=None, context=None, **options):
        integer_tensors = {
            "lengths": self.lengths.tensor,
            "page_table": self.page_table.tensor,
            "schedule": schedule and schedule.tensor,
        }
        ferrogemm.paged_indexer_logits(
            *self.arguments(), **integer_tensors, fill=fill, stream=stream, context=context, options=Options(**options)
        )

    def check(self, schedule=None, *, fill=False, **options):
        self.logits.poison()
        self.launch(schedule, fill=fill, **options)
        self.verify(self.exact, self.is_live, fill)
