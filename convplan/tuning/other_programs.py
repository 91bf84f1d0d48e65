"""Notices other programs on this process's cores.

Taking turns does not cancel them: threads that wait for each other lose far more than a fair share, so a busy machine
changes which plan or library wins.
"""

from __future__ import annotations

import math
import os
import time
from typing import NamedTuple

BUSY = "other programs kept the processor busy"

# The cores' worth of work that is let pass: a twentieth of them, within these bounds.
_LEAST_LOAD, _MOST_LOAD = 0.1, 0.5


class _Reading(NamedTuple):
    """Seconds so far. The last two are summed over the cores."""

    cores: int
    tick: float  # what the system counts in
    now: float
    own: float
    working: float
    resting: float


class LoadWatch:
    """Over the time since it was made, for work that uses this many threads."""

    def __init__(self, threads: int) -> None:
        self._threads, self._start = threads, _reading()

    def is_disturbed(self) -> bool:
        """False where the system does not tell."""
        start, end = self._start, _reading()
        if not start or not end or start.cores != end.cores:
            return False
        seconds = end.now - start.now
        # Work is sampled and rest is timed, and a sandbox may fake either. So both must show the others' work.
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
