"""Timing on a noisy machine: contenders take turns, and only times from the same round are compared."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from convplan.tuning.other_programs import LoadWatch

_BATCH_SECONDS = 0.0005  # long enough to hide the clock, and the wait for a GPU
_TURN_SECONDS = 0.004
_LEAST_GAIN = 0.02
LEAST_ROUNDS = 5  # the fewest rounds that can show a gain
# The pause before a turn, which lets the previous contender's spinning threads fall asleep.
REST_SECONDS = 0.01
LONG_REST_SECONDS = 0.25  # ONNX Runtime's threads spin for much longer


class Contender:
    """A function to be timed. Each round of a race gives it one turn."""

    def __init__(self, run: Callable[[], object], synchronize: Callable[[], object] = lambda: None) -> None:
        """`run` may only enqueue its work, if `synchronize` waits for it."""
        self._run = run
        self._synchronize = synchronize
        self._repeats = 1  # runs in a batch

    def turn(self) -> float:
        """Seconds for one run: the best of a few batches, after one that warms the caches and sizes the others."""
        best = self._batch()
        deadline = time.perf_counter() + _TURN_SECONDS
        while True:
            self._repeats = math.ceil(_BATCH_SECONDS / best)
            best = min(best, self._batch())
            if time.perf_counter() >= deadline:
                return best

    def _batch(self) -> float:
        self._synchronize()
        start = time.perf_counter()
        for _ in range(self._repeats):
            self._run()
        self._synchronize()
        return max(time.perf_counter() - start, 1e-7) / self._repeats


class BestOf(Contender):
    """A contender whose turn is the fastest of a fixed number of calls, for calls that are slow or change state."""

    def __init__(self, calls: int, run: Callable[[], object]) -> None:
        super().__init__(run)
        self._calls = calls

    def turn(self) -> float:
        return min(self._batch() for _ in range(self._calls))


class Race(NamedTuple):
    turns: dict[Any, list[float]]  # each contender's seconds in each round, by its name
    disturbed: bool  # whether other programs kept the cores busy

    @property
    def seconds(self) -> dict[Any, float]:
        """Each contender's median turn."""
        return {name: statistics.median(turns) for name, turns in self.turns.items()}


def race(
    runs: Mapping[Any, Contender | Callable[[], object]], threads: int, rounds: int = 5, rest: float = REST_SECONDS
) -> Race:
    """Time the named functions in interleaved rounds, and watch for other programs on the cores of their `threads`."""
    contenders = [run if isinstance(run, Contender) else Contender(run) for run in runs.values()]
    watch = LoadWatch(threads)
    turns = take_turns(contenders, rounds, rest=rest)
    return Race(dict(zip(runs, turns, strict=True)), watch.is_disturbed())


def take_turns(
    contenders: Sequence[Contender], rounds: int, *, deadline: float = math.inf, least: int = 1, rest: float = 0
) -> list[list[float]]:
    """Each contender's seconds in each round. After `least` rounds, it stops before `deadline` (a `perf_counter`)."""
    turns: list[list[float]] = [[] for _ in contenders]
    for number in range(rounds):
        start = time.perf_counter()
        # The order rotates, so that nobody always follows the same rival.
        for place in range(len(contenders)):
            i = (number + place) % len(contenders)
            if rest:
                time.sleep(rest)
            turns[i].append(contenders[i].turn())
        now = time.perf_counter()
        round_seconds = now - start
        if number + 1 >= least and now + round_seconds > deadline:
            break
    return turns


def ratio(turns: Sequence[float], baseline: Sequence[float]) -> float:
    """A contender's time over the baseline's: the median of the rounds' ratios."""
    return statistics.median(ours / theirs for ours, theirs in zip(turns, baseline, strict=True))


def spread(turns: Sequence[float]) -> float | None:
    """The turns' median deviation from their median, as a share of the median."""
    usual = statistics.median(turns)
    return statistics.median(abs(each / usual - 1) for each in turns) if len(turns) > 1 else None


def standard_error(deviation: float, rounds: int) -> float:
    """The standard error of a median of this many rounds, given their median deviation."""
    return 1.88 * deviation / math.sqrt(rounds)


def is_clear_gain(turns: Sequence[float], baseline: Sequence[float]) -> bool:
    """Whether a contender is faster by enough to matter, and by more than the rounds' scatter can explain."""
    gains = [math.log(theirs / ours) for ours, theirs in zip(turns, baseline, strict=True)]
    gain = statistics.median(gains)
    scatter = statistics.median(abs(each - gain) for each in gains)
    return len(gains) >= LEAST_ROUNDS and gain > max(_LEAST_GAIN, 2.5 * standard_error(scatter, len(gains)))
