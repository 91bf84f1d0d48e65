"""Notices other programs on this process's cores.

Interleaved rounds do not cancel their effect: threads that wait for each other lose far more than a fair share,
so a busy machine changes which plan or library wins.
"""

from __future__ import annotations

import math
import os
import time
from typing import NamedTuple

BUSY = "other programs kept the processor busy"

# Other programs may use a twentieth of the cores without disturbing a timing. These bound that allowance, in cores.
_LEAST_LOAD, _MOST_LOAD = 0.1, 0.5


class _Reading(NamedTuple):
    """The system's counters at one moment, in seconds. `working` and `resting` are summed over the cores."""

    cores: int
    tick: float  # the counters' resolution
    now: float
    own: float
    working: float
    resting: float


class LoadWatch:
    """Watches the load on the cores from the moment of its creation, while work on `threads` threads is timed."""

    def __init__(self, threads: int) -> None:
        self._threads, self._start = threads, _reading()

    def is_disturbed(self) -> bool:
        """Whether other programs have kept the cores busy so far. False on systems that do not report it."""
        start, end = self._start, _reading()
        if not start or not end or start.cores != end.cores:
            return False
        seconds = end.now - start.now
        # Linux samples busy time and measures idle time, and a sandbox may fake either. So both must show the load.
        working = min(end.working - start.working, end.cores * seconds - (end.resting - start.resting))
        others = working - (end.own - start.own)
        spare = max(end.cores - self._threads, 0) / 2  # the other half may share a physical core with ours
        harmless = spare + min(max(end.cores / 20, _LEAST_LOAD), _MOST_LOAD)
        rounding = 2 * end.tick * math.sqrt(end.cores)
        return others > harmless * seconds + rounding


def _reading() -> _Reading | None:
    try:
        with open("/proc/stat") as file:
            lines = [line.split() for line in file if line.startswith("cpu")]
        ours, tick = {f"cpu{core}" for core in os.sched_getaffinity(0)}, 1 / os.sysconf("SC_CLK_TCK")
        counts = [[int(word) for word in words[1:9]] for words in lines if words[0] in ours]
        user, nice, system, idle, waiting, hard, soft, stolen = (tick * sum(each) for each in zip(*counts, strict=True))
    except (OSError, AttributeError, ValueError):  # not Linux
        return None
    working, resting = user + nice + system + hard + soft, idle + waiting + stolen
    return _Reading(len(counts), tick, time.perf_counter(), time.process_time(), working, resting)
