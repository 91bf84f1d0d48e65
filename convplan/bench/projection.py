"""Projects a run onto more cores than there are: each work item is timed on one core, and the times are scheduled.

A projection is an upper bound on the speed. It leaves out the traffic between the cores' caches, a lower clock with
all cores busy, and the time that sleeping threads take to wake.
"""

from __future__ import annotations

import heapq
import itertools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import typical
from convplan.codegen.runtime.pool import GUEST, Job
from convplan.codegen.runtime.stopwatch import item_seconds


class Part(NamedTuple):
    """One call of a run. Its name and bytes stand for the work in it that is no network's step."""

    run: Callable[[], object]
    name: str = "a copy"
    bytes: int = 0


class TimedStage(NamedTuple):
    name: str  # of the layer or the network's step that it belongs to
    seconds: Sequence[float]  # of each item
    threads: int
    bytes: float  # its share of the operands of that layer or step
    joins: bool = False  # no barrier lies between it and the stage before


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
    in_jobs, start = 0.0, time.perf_counter()

    def stand_in(job: Job) -> None:
        nonlocal in_jobs
        entered, steps = time.perf_counter(), job.steps
        reports: Sequence[Any] = job.reports or [None] * len(steps)
        timed, totals, joins = item_seconds(steps), defaultdict[int, float](float), False
        for report, seconds in zip(reports, timed, strict=True):
            totals[id(report)] += seconds.sum()
        for step, report, seconds in zip(steps, reports, timed, strict=True):
            joins = joins and bool(step.joins)  # a step without items passes its barrier on
            name, size = (report.work, typical(report.traffic)) if report else (part.name, part.bytes)
            if len(seconds):
                own_bytes = float(size * seconds.sum() / totals[id(report)])
                stages.append(TimedStage(name, seconds.tolist(), job.threads, own_bytes, joins))
                joins = True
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
    groups: list[list[TimedStage]] = []  # the stages between two barriers
    for stage in stages:
        work[stage.name] += sum(stage.seconds)
        if not stage.joins:
            groups.append([])
        groups[-1].append(stage)
    for group in groups if threads > 1 else ():
        main = max(group, key=lambda stage: sum(stage.seconds))
        width = min(main.threads, len(main.seconds))
        cause = (
            f"work for only {width} of the threads" if width < threads else f"{len(main.seconds)} items that end apart"
        )
        busy = makespan([stage.seconds for stage in group], main.threads)
        lost[main.name, cause] += busy - sum(sum(stage.seconds) for stage in group) / threads
        lost[main.name, "bandwidth"] += max(sum(stage.bytes for stage in group) / assumed.bandwidth - busy, 0)
        if main.threads > 1:
            lost[main.name, "barriers"] += assumed.barrier
            barriers += 1
    return Projection(sum(work.values()) / threads + sum(lost.values()), work, lost, barriers)


def makespan(group: Sequence[Sequence[float]], threads: int) -> float:
    """When the last item of some stages ends, if the threads take them as they do in the runtime.

    A thread empties its own share of a stage, then those after it, and then goes on to the next stage.
    """
    ends, earlier_shares = [0.0] * threads, 0
    for seconds in group:
        width = min(len(seconds), threads)
        edges = [len(seconds) * place // width for place in range(width + 1)]
        shares = [deque(seconds[start:stop]) for start, stop in itertools.pairwise(edges)]
        first = earlier_shares if width < threads else 0
        owners = [(first + place) % threads for place in range(width)]
        free = sorted((ends[thread], thread, place) for place, thread in enumerate(owners))  # when, who, which share
        for _ in seconds:
            now, thread, place = free[0]
            while not shares[place]:
                place = (place + 1) % width
            ends[thread] = now + shares[place].popleft()
            heapq.heapreplace(free, (ends[thread], thread, place))
        earlier_shares += width
    return max(ends)
