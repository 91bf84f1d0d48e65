"""Projects a run onto more cores than there are: each work item is timed on one core, and the times are scheduled.

A projection is an upper bound on the speed. It leaves out the traffic between the cores' caches, a lower clock with
all cores busy, and the time that sleeping threads take to wake.
"""

from __future__ import annotations

import ctypes
import heapq
import itertools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import typical
from convplan.codegen.runtime.pool import GUEST, Job, JobStep

_ITEM = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 5)  # (arguments, item, thread, first image, images)


class Part(NamedTuple):
    """One call of a run. Its name and bytes stand for the work in it that is no network's step."""

    run: Callable[[], object]
    name: str = "a copy"
    bytes: int = 0


class TimedStage(NamedTuple):
    """Work items that lie between two barriers."""

    name: str  # of the layer or the network's step that it belongs to
    seconds: Sequence[float]  # of each item
    threads: int
    bytes: float  # its share of the operands of that layer or step


class Timed(NamedTuple):
    stages: list[TimedStage]
    outside: float  # the seconds in Python and in other libraries


class Assumptions(NamedTuple):
    barrier: float  # seconds
    bandwidth: float  # bytes in a second, of all cores together


class Projection(NamedTuple):
    seconds: float
    work: dict[str, float]  # the seconds of all items, by the name of their stages
    lost: dict[tuple[str, str], float]  # the seconds beyond an even share of the work, by that name and their cause
    barriers: int


def time_items(parts: Sequence[Part]) -> Timed:
    """Run the parts, with all their work items on this thread."""
    stages: list[TimedStage] = []
    overhead, in_jobs, start = _call_seconds(), 0.0, time.perf_counter()

    def stand_in(job: Job) -> None:
        nonlocal in_jobs
        entered, steps = time.perf_counter(), job.steps
        owners: Sequence[Any] = job.owners or [None] * len(steps)
        totals = defaultdict[Any, float](float)
        timed = [_item_seconds(step, overhead) for step in steps]
        for owner, seconds in zip(owners, timed, strict=True):
            totals[owner] += seconds.sum()
        for owner, seconds in zip(owners, timed, strict=True):
            report = owner and owner.report
            name, size = (report.work, typical(report.traffic)) if report else (part.name, part.bytes)
            if len(seconds):
                stages.append(TimedStage(name, seconds.tolist(), job.threads, size * seconds.sum() / totals[owner]))
        in_jobs += time.perf_counter() - entered

    GUEST.stand_in = stand_in
    try:
        for part in parts:
            part.run()
    finally:
        GUEST.stand_in = None
    return Timed(stages, time.perf_counter() - start - in_jobs)


def median_of(runs: Sequence[Timed]) -> Timed:
    """Each item's median time. Only the runs with the last one's items count, since a first call may do more."""

    def outline(run: Timed) -> list[int]:
        return [len(stage.seconds) for stage in run.stages]

    runs = [run for run in runs if outline(run) == outline(runs[-1])]
    stages = [
        same[0]._replace(seconds=np.median([stage.seconds for stage in same], axis=0).tolist())
        for same in zip(*(run.stages for run in runs), strict=True)
    ]
    return Timed(stages, statistics.median(run.outside for run in runs))


def project(stages: Sequence[TimedStage], threads: int, assumed: Assumptions) -> Projection:
    work, lost, barriers = defaultdict[str, float](float), defaultdict[tuple[str, str], float](float), 0
    for name, seconds, stage_threads, size in stages:
        work[name] += sum(seconds)
        if threads == 1:
            continue
        width = min(stage_threads, len(seconds))
        busy = makespan(seconds, width)
        if width < threads:
            cause = f"work for only {width} of the threads"
        else:
            cause = f"{len(seconds)} items that end apart"
        lost[name, cause] += busy - sum(seconds) / threads
        lost[name, "bandwidth"] += max(size / assumed.bandwidth - busy, 0)
        if stage_threads > 1:
            lost[name, "barriers"] += assumed.barrier
            barriers += 1
    return Projection(sum(work.values()) / threads + sum(lost.values()), work, lost, barriers)


def makespan(seconds: Sequence[float], width: int) -> float:
    """When the last item ends. As in the runtime, a thread empties its own share, and then those after it."""
    edges = [len(seconds) * thread // width for thread in range(width + 1)]
    shares = [deque(seconds[start:stop]) for start, stop in itertools.pairwise(edges)]
    free = [(0.0, thread, thread) for thread in range(width)]  # when, who, and the share that it is at
    for _ in seconds:
        now, thread, share = free[0]
        while not shares[share]:
            share = (share + 1) % width
        heapq.heapreplace(free, (now + shares[share].popleft(), thread, share))
    return max(free)[0]


def _item_seconds(step: JobStep, overhead: float) -> Any:
    """Every item runs as thread 0, whose private scratch then stays in cache as each core's own would."""
    function, clock = _ITEM(step.function), time.perf_counter
    _, arguments, items, first, images = step
    marks = [clock()]
    for item in range(items):
        function(arguments, item, 0, first, images)
        marks.append(clock())
    return np.maximum(np.diff(marks) - overhead, 1e-9)


def _call_seconds() -> float:
    """What timing an item adds to it, as found on a function that does next to nothing."""
    nothing = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
    assert nothing
    return float(np.median(_item_seconds(JobStep(nothing, 1 << 40, 200, 0, 1), 0)))
