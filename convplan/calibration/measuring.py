"""Times the machine's own limits, and then as many plans as the budget allows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convplan.calibration.sample import SampledPass, cases
from convplan.codegen.compiling.workshop import Workshop
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.cpu_pass import image_entry
from convplan.layouts.elements import FLOAT32
from convplan.memory.device import HOST
from convplan.planning.planner import PassPlanner
from convplan.problem.kinds import operation_of
from convplan.problem.operation import PlanOptions
from convplan.solvers.cost.cpu import Costs
from convplan.tuning import roofs, timing
from convplan.tuning.search import Knobs, Search
from convplan.tuning.trial_tensors import TrialTensors
from convplan.tuning.trials import trial_layer

_PLANS = 7  # timed for each case
_ROUNDS = 5
_CASES_AT_ONCE = 8  # this many are compiled on all cores, and then timed while the helper processes are idle
_WAKING_SECONDS = 0.5
_NEARLY = 1.2  # a run of the peak within this factor of its usual time shows that all cores are at work
_MOST_COPIED = 512 << 20
_ATTEMPTS = 3  # tries at an undisturbed bandwidth, since every estimate rests on it


class Timed(NamedTuple):
    """Several plans for one case, timed in turns."""

    case: SampledPass
    plans: list[Knobs]
    cycles: list[float]
    spreads: list[float | None]
    disturbed: bool = False


def planner_of(case: SampledPass, target: CpuTarget, threads: int) -> PassPlanner:
    options = PlanOptions(target, threads, "auto", False, case.input_density, case.precision)
    return PassPlanner(operation_of(case.descriptor), case.pass_name, options)


class Clock:
    """Measures in cycles, by racing a loop of multiply-adds at the peak rate against the code that is timed.

    So a machine whose speed drifts, as a shared one's does, gives the same counts throughout.
    """

    def __init__(self, target: CpuTarget, threads: int) -> None:
        atom = roofs.atom_of(target, "float32", "float32")
        run, operations = roofs.arithmetic_roof(target, atom, threads)
        instructions = operations / 2 / (target.vector_bytes // FLOAT32.size)
        self._cycles = Costs(target, threads).products(atom, instructions) / threads
        self._peak, self._threads = timing.Contender(run), threads
        self._turns: list[float] = []
        self._wait_for_all_cores(as_fast_as=0)

    @property
    def hertz(self) -> float:
        return self._cycles / statistics.median(self._turns)

    def cycles(self, contenders: Sequence[timing.Contender]) -> tuple[list[float], list[float | None], bool]:
        """Each contender's cycles and the spread of its turns, and whether other programs disturbed the race."""
        self._wait_for_all_cores(as_fast_as=_NEARLY * self._cycles / self.hertz)
        race = timing.race({"peak": self._peak, **dict(enumerate(contenders))}, self._threads, _ROUNDS, rest=0)
        peak, *turns = race.turns.values()
        self._turns += peak
        first = self._cycles * timing.ratio(turns[0], peak)
        cycles = [first * timing.ratio(own, turns[0]) for own in turns]
        return cycles, [timing.spread(own) for own in turns], race.disturbed

    def _wait_for_all_cores(self, as_fast_as: float) -> None:
        """Run the peak until it is at full speed. After a sleep, a system may keep all threads on one core at first."""
        deadline = time.perf_counter() + _WAKING_SECONDS
        while (seconds := self._peak.turn()) > as_fast_as and time.perf_counter() < deadline:
            pass
        self._turns.append(seconds)


def with_measured_bandwidths(target: CpuTarget, threads: int, clock: Clock) -> tuple[CpuTarget, bool]:
    """The target with the bandwidths that plain copies reach, and whether other programs disturbed a copy."""
    in_l3 = min(max(target.l3 // 3, 3 * target.l2 * threads), _MOST_COPIED)
    in_memory = max(min(6 * target.l3, _MOST_COPIED), in_l3)
    speeds, is_any_disturbed = [], False
    for size in (in_l3, in_memory):
        copy = timing.Contender(roofs.bandwidth_roof(target, size, threads))
        for _ in range(_ATTEMPTS):
            (cycles,), _spreads, disturbed = clock.cycles([copy])
            if not disturbed:
                break
        is_any_disturbed |= disturbed
        speeds.append(float(f"{size / threads / cycles:.3g}"))
    roofs.bandwidth_roof.cache_clear()
    return dataclasses.replace(target, l3_bytes_per_cycle=speeds[0], memory_bytes_per_cycle=speeds[1]), is_any_disturbed


def timed_cases(target: CpuTarget, threads: int, clock: Clock, deadline: float) -> Iterator[Timed]:
    """Time one batch of cases, and then more for as long as they end before `deadline` (a `perf_counter`)."""
    endless = cases()
    with Workshop(threads) as workshop:
        while True:
            start = time.perf_counter()
            batch = list(itertools.islice(endless, _CASES_AT_ONCE))
            planners = [planner_of(case, target, threads) for case in batch]
            plans = []
            for planner in planners:
                plans.append(_unlike_plans(planner))
                workshop.order(functools.partial(image_entry, planner, knobs) for knobs in plans[-1])
            workshop.finish("compiling kernels")
            yield from map(functools.partial(_timed, clock), batch, planners, plans)
            now = time.perf_counter()
            if now + (now - start) > deadline:
                return


def _unlike_plans(planner: PassPlanner) -> list[Knobs]:
    """The plans that the tuner would try first: the best by estimate, and then good ones that differ from it."""
    search, best = Search(planner), planner.best()
    found: list[Knobs] = []
    while len(found) < _PLANS and (knobs := search.next(best)):
        found.append(knobs)
        search.exclude(knobs)
    return found


def _timed(clock: Clock, case: SampledPass, planner: PassPlanner, plans: list[Knobs]) -> Timed:
    with contextlib.ExitStack() as stack:
        layers = [stack.enter_context(trial_layer(planner, knobs, HOST)) for knobs in plans]
        tensors = TrialTensors(layers[0], case.pass_name, planner.roles, case.input_density)
        return Timed(case, plans, *clock.cycles([tensors.contender(layer) for layer in layers]))
