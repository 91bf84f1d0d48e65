"""What the composite solvers share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from convplan.solvers.base import Solver
from convplan.solvers.cost.estimate import Estimate


class Wrapper(Solver[Any]):
    """A solver that adds stages around a child's program. It has no knobs, so plans name only the child."""

    def __init__(self, problem: Any, child: Solver[Any]) -> None:
        super().__init__(problem, child.target, child.threads)
        self.child = child
        self.name = child.name
        self.algorithm = child.algorithm
        self.knob_type, self.sum_knobs, self.free_knobs = child.knob_type, child.sum_knobs, child.free_knobs

    @property
    def family(self) -> str:
        return self.child.family

    def declines(self) -> str | None:
        return self.child.declines()

    def candidates(self) -> Iterator[Any]:
        return self.child.candidates()

    def why_no_candidates(self) -> str:
        return self.child.why_no_candidates()

    def check(self, knobs: Any) -> None:
        self.child.check(knobs)

    def is_local(self, knobs: Any) -> bool:
        return self.child.is_local(knobs)

    def is_sensible(self, knobs: Any) -> bool:
        return self.child.is_sensible(knobs)

    def estimate(self, knobs: Any) -> Estimate:
        """The child's estimate. The wrapper's own stages cost every candidate the same, so they are left out."""
        return self.child.estimate(knobs)

    def reasons(self, knobs: Any) -> list[str]:
        return self.child.reasons(knobs)


class Composite(Wrapper):
    """A wrapper that every solver needs for the problems that it serves."""

    @classmethod
    @abstractmethod
    def child_problem(cls, problem: Any) -> Any:
        """The simpler problem, which this composite does not serve."""
