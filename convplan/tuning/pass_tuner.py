"""Tunes one pass: heats against the heuristics' choice, then a final that the winner has to win clearly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convplan.execution.layer import Layer
from convplan.layouts.errors import UnsupportedError
from convplan.planning.planner import PassPlanner
from convplan.planning.saved import warn
from convplan.tuning import timing
from convplan.tuning.search import Knobs, Search
from convplan.tuning.trial_tensors import TrialTensors

_FINALISTS = 3
_FINAL_ROUNDS = 25
_FINAL_SHARE = 0.3  # of the time, at most
_CLOSE = 1.1  # times the leader's time: worth more rounds


@dataclass(eq=False)
class TimedPlan:
    knobs: Knobs
    ratio: float  # of its time to that of the heuristics' choice
    layer: Layer
    contender: timing.Contender


class PassTuner:
    def __init__(self, planner: PassPlanner, default: Knobs, build: Callable[[Knobs], Layer]) -> None:
        self._planner, self._build = planner, build
        start, layer = time.perf_counter(), build(default)
        built = time.perf_counter()
        self._tensors = TrialTensors(layer, planner.pass_name, planner.roles)
        self.default = self.winner = TimedPlan(default, 1.0, layer, self._tensors.contender(layer))
        filled = time.perf_counter()
        self.timed, self._default_turns = [self.default], [self.default.contender.turn()]
        self._finalists: list[TimedPlan] = []
        # First guesses at how long things take.
        self._turn_seconds, self._check_seconds = time.perf_counter() - filled, 4 * (filled - built)
        self._heat_seconds = built - start + 3 * self._turn_seconds

    @property
    def default_seconds(self) -> float:
        return statistics.median(self._default_turns)

    @property
    def leader(self) -> TimedPlan:
        return min(self.timed, key=lambda plan: plan.ratio)

    def run_heats(self, seeds: Sequence[Knobs], deadline: float, report: Callable[[], None]) -> None:
        """Time `seeds` and then what the search offers, leaving room for the final before the deadline."""
        final = min(_FINAL_SHARE * (deadline - time.perf_counter()), _FINAL_ROUNDS * _FINALISTS * self._turn_seconds)
        deadline -= max(final, 12 * self._turn_seconds) + self._check_seconds
        if time.perf_counter() + self._heat_seconds > deadline:
            return
        search, waiting = Search(self._planner), [knobs for knobs in seeds if knobs != self.default.knobs]
        search.exclude(self.default.knobs)
        while (start := time.perf_counter()) + self._heat_seconds < deadline:
            knobs = waiting.pop() if waiting else search.next(self.leader.knobs)
            if knobs is None:
                break
            search.exclude(knobs)
            self._heat(knobs, deadline, knobs in seeds)
            self._heat_seconds = max(time.perf_counter() - start, 0.8 * self._heat_seconds)
            report()

    def run_final(self, deadline: float) -> None:
        """Time the best afresh, because the heats favour whoever was lucky in them."""
        deadline -= self._check_seconds
        places = int((deadline - time.perf_counter()) / (7 * self._turn_seconds)) - 1
        finalists = self._finalists[: max(places, 1)]
        if not finalists:
            return
        contenders = [plan.contender for plan in (self.default, *finalists)]
        baseline, *turns = timing.race(contenders, _FINAL_ROUNDS, deadline=deadline)
        for plan, own in zip(finalists, turns, strict=True):
            plan.ratio = timing.ratio(own, baseline)
        clear = [plan for plan, own in zip(finalists, turns, strict=True) if timing.is_clear_gain(own, baseline)]
        expected = self._tensors.results(self.default.layer) if clear else {}
        for plan in sorted(clear, key=lambda plan: plan.ratio):
            if self._tensors.agree(self._tensors.results(plan.layer), expected):
                self.winner = plan
                return
            self.timed.remove(plan)
            self._finalists.remove(plan)
            warn(f"{plan.layer.plan} is left out: on {plan.layer.descriptor} it disagrees with the default plan")
            plan.layer.close()

    def close(self) -> None:
        for plan in self.timed:
            plan.layer.close()

    def _heat(self, knobs: Knobs, deadline: float, is_seed: bool) -> None:
        try:
            layer = self._build(knobs)
            contender = self._tensors.contender(layer)
        except (UnsupportedError, MemoryError):  # valid, but more than this machine can take
            return
        pair = [self.default.contender, contender]
        baseline, own = timing.race(pair, 1)
        if is_seed or timing.ratio(own, baseline) < _CLOSE * self.leader.ratio:
            for turns, more in zip((baseline, own), timing.race(pair, 2, deadline=deadline), strict=True):
                turns += more
        self._default_turns += baseline
        self.timed.append(TimedPlan(knobs, timing.ratio(own, baseline), layer, contender))
        rivals = sorted([*self._finalists, self.timed[-1]], key=lambda plan: plan.ratio)
        self._finalists = [plan for plan in rivals if plan.ratio < 1][:_FINALISTS]
        for plan in rivals[len(self._finalists) :]:
            plan.layer.close()
