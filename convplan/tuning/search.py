"""Chooses which plans the tuner times next. It knows no solver, and treats knobs as plain numbers, flags and words."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from convplan.layouts.errors import ConvPlanError
from convplan.planning.neighbours import Steps
from convplan.planning.planner import PassPlanner

Knobs: TypeAlias = Mapping[str, Any]

_HOPELESS = 2.5  # a proposal whose estimate is over this many times the lowest is never timed
_HOPELESS_NEIGHBOUR = 1.3  # the same limit for a neighbour, relative to the leader's estimate
_LIKENESS = 0.3  # the penalty on the score of a plan like one that was tried, halved for each knob that differs


class Search:
    """Alternates between the solvers' proposals and changes to one knob of the fastest plan so far."""

    def __init__(self, planner: PassPlanner) -> None:
        self._planner = planner
        choices = planner.choices()  # lowest estimate first
        self._proposals: list[Knobs] = [choice.as_mapping() for choice in choices]
        # For each untried proposal, by its index: the logarithm of its estimate, plus penalties. The lowest is next.
        self._scores: dict[int, float] = {}
        for i, choice in enumerate(choices):
            if choice.cycles <= _HOPELESS * choices[0].cycles:
                self._scores[i] = math.log(choice.cycles)
        self._steps = Steps(self._proposals)
        self._tried: list[Knobs] = []
        self._changes: Counter[str] = Counter()

    def exclude(self, knobs: Knobs) -> None:
        """Never offer these knobs again, and put off similar plans, since the cost model errs alike on those."""
        self._tried.append(knobs)
        for i in list(self._scores):
            other = self._proposals[i]
            if other == knobs:
                del self._scores[i]
            elif other["solver"] == knobs["solver"]:
                differences = sum(other[name] != knobs[name] for name in knobs)
                self._scores[i] += _LIKENESS / 2**differences

    def next(self, leader: Knobs) -> Knobs | None:
        """The knobs to time next, or None when nothing is left."""
        wants_neighbour = len(self._tried) > 4 and len(self._tried) % 2 == 1
        if wants_neighbour:
            return self.neighbour(leader) or self._proposal()
        return self._proposal() or self.neighbour(leader)

    def _proposal(self) -> Knobs | None:
        if not self._scores:
            return None
        best = min(self._scores, key=lambda i: self._scores[i])
        return self._proposals[best]

    def neighbour(self, leader: Knobs) -> Knobs | None:
        """An untried change to the knob that has been changed least."""
        ceiling = _HOPELESS_NEIGHBOUR * self._planner.checked(leader).cycles
        found = []
        for name in sorted(leader.keys() - {"solver"}):
            for value in self._steps.of(name, leader[name]):
                knobs = {**leader, name: value}
                if knobs in self._tried or (name == "threads" and value > self._planner.threads):
                    continue
                with contextlib.suppress(ConvPlanError):  # the solver refuses this value
                    cycles = self._planner.eligible(knobs).cycles
                    if cycles <= ceiling:
                        found.append((self._changes[name], cycles, name, knobs))
        if not found:
            return None
        *_, name, knobs = min(found, key=lambda each: each[:2])
        self._changes[name] += 1
        return knobs
