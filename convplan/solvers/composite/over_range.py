"""A solver for sizes that are given at run time: it plans as for the typical ones, and lowers for them all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from convplan.codegen.ir.program import Program
from convplan.layouts.errors import DescriptorError
from convplan.solvers.base import Solver
from convplan.solvers.composite.base import Wrapper


class OverRange(Wrapper):
    def __init__(self, general: Solver[Any], typical: Solver[Any]) -> None:
        """Takes one solver made twice. Only `typical` proposes and estimates, so those steps never meet a `Size`."""
        super().__init__(general.problem, typical)
        self._general = general

    def lower(self, knobs: Any) -> Program:
        return self._general.lower(knobs)

    def declines(self) -> str | None:
        return self.child.declines() or self._general.declines()

    def candidates(self) -> Iterator[Any]:
        for knobs in self.child.candidates():
            try:
                self._general.check(knobs)
            except DescriptorError:
                continue
            if self.is_local(knobs):
                yield knobs

    def check(self, knobs: Any) -> None:
        self.child.check(knobs)
        self._general.check(knobs)

    def is_local(self, knobs: Any) -> bool:
        return self._general.is_local(knobs)
