"""Times entrants against each other. On a GPU their calls are replayed from graphs, which leaves out the host."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]
_ROUNDS = 5


class Clock:
    """If `isolated`, an ordinary kernel follows each call so that none overlaps the next, and its time is taken off."""

    def __init__(self, on_gpu: bool, isolated: bool) -> None:
        self.on_gpu, self.isolated, self.tick = on_gpu, isolated, torch.zeros(1)
        self.stream = torch.cuda.Stream() if on_gpu else None

    def microseconds(self, recordings: dict[str, Call], repeats: int) -> dict[str, float]:
        """For one call of each recording, which holds `repeats` calls."""
        replays = recordings | ({"": self.record([lambda: None], repeats)} if self.isolated else {})
        once = {name: self._milliseconds(replay, 2) for name, replay in replays.items()}
        # Long calls meet the power limit, which takes time to settle.
        round_ms = 80 if self.on_gpu and max(once.values(), default=0) / repeats > 0.03 else 12
        names, samples = list(replays), {name: list[float]() for name in replays}
        for turn in range(_ROUNDS if names else 0):
            # The order turns, so that no entrant always runs hottest.
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                samples[name].append(self._milliseconds(replays[name], max(1, round(round_ms / once[name]))))
        medians = {name: statistics.median(each) * 1e3 / repeats for name, each in samples.items()}
        pause = medians.pop("", 0.0)
        return {name: max(median - pause, 0.01) for name, median in medians.items()}

    def record(self, calls: Sequence[Call], repeats: int) -> Call:
        """The calls take turns, `repeats` of them in all."""

        def run() -> None:
            for call in itertools.islice(itertools.cycle(calls), repeats):
                call()
                if self.isolated:
                    self.tick.add_(1)

        if not self.on_gpu:
            return run
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            run()  # libraries set themselves up for a stream on first use
            graph.capture_begin()
            try:
                run()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        replay: Call = graph.replay
        return replay

    def _milliseconds(self, replay: Call, times: int) -> float:
        if self.on_gpu:
            return replay_milliseconds(replay, times)
        began = time.perf_counter()
        for _ in range(times):
            replay()
        return (time.perf_counter() - began) * 1e3 / times


def replay_milliseconds(replay: Call, times: int) -> float:
    """Of one replay on the current stream, by the GPU's clock."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(times):
        replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / times
