"""Which plans to time next. It knows no solver: knobs are only numbers, flags and words."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from convplan.layouts.errors import ConvPlanError
from convplan.planning.planner import PassPlanner

Knobs: TypeAlias = Mapping[str, Any]

_HOPELESS = 2.5  # times the lowest estimate
_HOPELESS_NEIGHBOUR = 1.3  # times the leader's
_LIKENESS = 0.3  # what a tried plan adds to the logarithm of a twin's estimate; halved for each knob that differs


class Search:
    """Alternates between the solvers' proposals and changes to one knob of the fastest plan so far."""

    def __init__(self, planner: PassPlanner) -> None:
        self._planner = planner
        self._proposals = proposals = [(choice.as_mapping(), choice.cycles) for choice in planner.choices()]
        self._scores = {i: math.log(c) for i, (_, c) in enumerate(proposals) if c <= _HOPELESS * proposals[0][1]}
        self._words = {(name, value) for knobs, _ in proposals for name, value in knobs.items() if type(value) is str}
        self._tried: list[Knobs] = []
        self._changes: Counter[str] = Counter()

    def exclude(self, knobs: Knobs) -> None:
        """Never offer these knobs again, and offer those like them later: a model errs alike on like plans."""
        self._tried.append(knobs)
        for i in list(self._scores):
            other = self._proposals[i][0]
            if other == knobs:
                del self._scores[i]
            elif other["solver"] == knobs["solver"]:
                self._scores[i] += _LIKENESS / 2 ** sum(other[name] != knobs[name] for name in knobs)

    def next(self, leader: Knobs) -> Knobs | None:
        """None when nothing is left."""
        wants_neighbour = len(self._tried) > 4 and len(self._tried) % 2
        return (self.neighbour(leader) if wants_neighbour else None) or self._proposal() or self.neighbour(leader)

    def _proposal(self) -> Knobs | None:
        return self._proposals[min(self._scores, key=self._scores.__getitem__)][0] if self._scores else None

    def neighbour(self, leader: Knobs) -> Knobs | None:
        """An untried change to the knob that has been changed least."""
        found, ceiling = [], _HOPELESS_NEIGHBOUR * self._planner.checked(leader).cycles
        for name in sorted(leader.keys() - {"solver"}):
            for value in self._steps(name, leader[name]):
                knobs = {**leader, name: value}
                with contextlib.suppress(ConvPlanError):
                    if knobs not in self._tried and (cycles := self._planner.eligible(knobs).cycles) <= ceiling:
                        found.append((self._changes[name], cycles, name, knobs))
        if not found:
            return None
        *_, name, knobs = min(found, key=lambda each: each[:2])
        self._changes[name] += 1
        return knobs

    def _steps(self, name: str, value: Any) -> Iterator[Any]:
        if isinstance(value, bool):
            yield not value
        elif isinstance(value, str):
            yield from sorted(word for knob, word in self._words if knob == name)
        elif isinstance(value, tuple):
            for i, size in enumerate(value):
                yield from ((*value[:i], step, *value[i + 1 :]) for step in self._steps(name, size))
        else:
            steps = {2 * value, (value + 1) // 2, *([value - 1, value + 1] if value < 16 else [])}
            yield from sorted(step for step in steps if name != "threads" or step <= self._planner.threads)
