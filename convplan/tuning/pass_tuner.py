"""Tunes one pass. Each plan runs a short heat against the heuristics' choice; the best must clearly win a final."""

from __future__ import annotations

import operator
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
_FINAL_SHARE = 0.3  # the most of the time that the final may take
_CLOSE = 1.1  # a plan within this factor of the leader's time gets more rounds


_by_ratio = operator.attrgetter("ratio")


@dataclass(eq=False)
class TimedPlan:
    """A plan for the pass, with the layer that runs it."""

    knobs: Knobs
    ratio: float  # its time over that of the heuristics' choice
    layer: Layer
    contender: timing.Contender
    spread: float | None = None


class PassTuner:
    def __init__(self, planner: PassPlanner, default: Knobs, build: Callable[[Knobs], Layer]) -> None:
        self._planner = planner
        self._build = build
        start = time.perf_counter()
        layer = build(default)
        built = time.perf_counter()
        self._tensors = TrialTensors(layer, planner.pass_name, planner.roles, planner.input_density)
        self.default = self.winner = TimedPlan(default, 1.0, layer, self._tensors.contender(layer))
        filled = time.perf_counter()
        self.candidates = [self.default]  # every plan that has been timed
        self._default_turns = [self.default.contender.turn()]
        self._finalists: list[TimedPlan] = []
        # First guesses at how long things take.
        self._turn_seconds = time.perf_counter() - filled
        self._check_seconds = 4 * (filled - built)
        self._heat_seconds = built - start + 3 * self._turn_seconds

    @property
    def default_seconds(self) -> float:
        return statistics.median(self._default_turns)

    @property
    def leader(self) -> TimedPlan:
        return min(self.candidates, key=_by_ratio)

    def run_heats(self, seeds: Sequence[Knobs], deadline: float, report: Callable[[], None]) -> None:
        """Time `seeds` and then what the search offers, leaving room for the final before the deadline."""
        final = min(_FINAL_SHARE * (deadline - time.perf_counter()), _FINAL_ROUNDS * _FINALISTS * self._turn_seconds)
        deadline -= max(final, 12 * self._turn_seconds) + self._check_seconds
        if time.perf_counter() + self._heat_seconds > deadline:
            return
        search = Search(self._planner)
        waiting = [knobs for knobs in seeds if knobs != self.default.knobs]
        search.exclude(self.default.knobs)
        while time.perf_counter() + self._heat_seconds < deadline:
            start = time.perf_counter()
            knobs = waiting.pop() if waiting else search.next(self.leader.knobs)
            if knobs is None:
                break
            search.exclude(knobs)
            self._heat(knobs, deadline, knobs in seeds)
            self._heat_seconds = max(time.perf_counter() - start, 0.8 * self._heat_seconds)
            report()

    def run_final(self, deadline: float, least_rounds: int) -> None:
        """Time the best plans again, because the heats favour a plan that was lucky in them."""
        deadline -= self._check_seconds
        places = int((deadline - time.perf_counter()) / (7 * self._turn_seconds)) - 1
        finalists = self._finalists[: max(places, 1)]
        if not finalists:
            return
        contenders = [candidate.contender for candidate in (self.default, *finalists)]
        baseline, *turns = timing.take_turns(contenders, _FINAL_ROUNDS, deadline=deadline, least=least_rounds)
        clearly_faster = []
        for finalist, own in zip(finalists, turns, strict=True):
            finalist.ratio, finalist.spread = timing.ratio(own, baseline), timing.spread(own)
            if timing.is_clear_gain(own, baseline):
                clearly_faster.append(finalist)
        if not clearly_faster:
            return
        expected = self._tensors.results(self.default.layer)
        for finalist in sorted(clearly_faster, key=_by_ratio):
            layer = finalist.layer
            if self._tensors.agree(self._tensors.results(layer), expected, self._planner.precision):
                self.winner = finalist
                return
            self.candidates.remove(finalist)
            self._finalists.remove(finalist)
            warn(f"{layer.plan} is left out: on {layer.descriptor} it disagrees with the default plan")
            layer.close()

    def close(self) -> None:
        for candidate in self.candidates:
            candidate.layer.close()

    def _heat(self, knobs: Knobs, deadline: float, is_seed: bool) -> None:
        """Time one plan against the default. Only the finalists keep their layers open."""
        try:
            layer = self._build(knobs)
            contender = self._tensors.contender(layer)
        except (UnsupportedError, MemoryError):  # the plan is valid, but too large for this machine
            return
        pair = [self.default.contender, contender]
        baseline, own = timing.take_turns(pair, 1)
        if is_seed or timing.ratio(own, baseline) < _CLOSE * self.leader.ratio:
            more_baseline, more_own = timing.take_turns(pair, 2, deadline=deadline)
            baseline += more_baseline
            own += more_own
        self._default_turns += baseline
        self.default.spread = timing.spread(self._default_turns)
        candidate = TimedPlan(knobs, timing.ratio(own, baseline), layer, contender, timing.spread(own))
        self.candidates.append(candidate)
        rivals = sorted([*self._finalists, candidate], key=_by_ratio)
        self._finalists = [rival for rival in rivals if rival.ratio < 1][:_FINALISTS]
        for loser in rivals[len(self._finalists) :]:
            loser.layer.close()
