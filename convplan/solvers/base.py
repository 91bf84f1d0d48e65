"""The interface of a solver, which is one way to compute a problem.

The planner asks each solver whether it `declines`, takes its `candidates` and ranks them by `estimate`. It refines the
best along their `free_knobs`, and has the winner `lower` its knobs to a program.
Knobs that come from a user or a file go through `check` first.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from convplan.codegen.ir.program import Program
from convplan.codegen.runtime.cores import MAX_THREADS
from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.problem.contraction import Contraction
from convplan.solvers.cost.cpu import Costs
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require, require_count

Knobs = TypeVar("Knobs")


class Solver(ABC, Generic[Knobs]):
    """A way to compute a problem. Its methods are pure and compile nothing."""

    name: str  # stored in plans, so it never changes
    algorithm = "direct"
    problem_type: type = Contraction
    descriptor_type: type | tuple[type, ...] = object  # of a companion's problem
    target_type: type = object  # by default a CPU or a GPU
    needs_isa: str | None = None
    knob_type: type[Knobs]  # a frozen dataclass
    # For a reproducible problem, plans of one `family` give the same bits if these knobs are equal. None means all.
    sum_knobs: tuple[str, ...] | None = None
    free_knobs: tuple[str, ...] = ()  # the planner changes these in the best candidate, while its estimate falls

    def __init__(self, problem: Any, target: Target, threads: int) -> None:
        self.problem = problem
        self.target = target
        self.threads = threads

    @property
    def family(self) -> str:
        return self.name

    @classmethod
    def serves(cls, problem: object, target: Target) -> bool:
        """Whether the solver is meant for this kind of problem and processor at all. It may still decline."""
        has_descriptor = isinstance(getattr(problem, "descriptor", None), cls.descriptor_type)
        return isinstance(problem, cls.problem_type) and has_descriptor and cls.runs_on(target)

    @classmethod
    def runs_on(cls, target: Target) -> bool:
        return isinstance(target, cls.target_type) and cls.needs_isa in (None, target.isa)

    def declines(self) -> str | None:
        """The reason why this solver cannot take the problem, or None if it can."""
        return None

    @abstractmethod
    def candidates(self) -> Iterator[Knobs]:
        """The settings of the knobs that are worth estimating. All of them pass `check` and `is_local`."""

    @abstractmethod
    def check(self, knobs: Knobs) -> None:
        """Raise unless `lower` can take these knobs."""

    @abstractmethod
    def estimate(self, knobs: Knobs) -> Estimate: ...

    @abstractmethod
    def lower(self, knobs: Knobs) -> Program: ...

    @abstractmethod
    def reasons(self, knobs: Knobs) -> list[str]:
        """The lines with which `explain` describes these knobs."""

    def is_local(self, knobs: Knobs) -> bool:
        """Whether each result depends only on its own window, along the axes that are marked `local`."""
        return True

    def is_sensible(self, knobs: Knobs) -> bool:
        """Whether valid knobs keep to the limits that no estimate shows, such as on memory, code size and rounding."""
        return True

    def why_no_candidates(self) -> str:
        return "none of its plans is local, or fits the target"

    def knobs_from(self, values: Mapping[str, Any]) -> Knobs:
        names = [field.name for field in dataclasses.fields(self.knob_type)]  # type: ignore[arg-type]
        require(sorted(values) == sorted(names), f"the {self.name} solver's knobs are {', '.join(names)}")
        require_count("threads", values.get("threads", 1), MAX_THREADS)  # a GPU solver has no such knob
        knobs = self.knob_type(**values)
        self.check(knobs)
        return knobs


class CpuSolver(Solver[Knobs]):
    """Computes a contraction on a CPU."""

    target_type = CpuTarget
    problem: Contraction
    target: CpuTarget
    for_filter_gradients = False  # a CPU solver computes either upd, or fwd and bwd
    takes_prologue = False
    needs_many_pixels = False  # then it would take a fully connected layer at some batches only

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.costs = Costs(target, threads)
        self.lanes = target.vector_bytes // problem.total.size  # accumulators in one vector register

    def declines(self) -> str | None:
        is_filter_gradient = self.problem.result == "filter"
        if self.for_filter_gradients and not is_filter_gradient:
            return "it computes only filter gradients"
        if is_filter_gradient and not self.for_filter_gradients:
            return "it does not compute filter gradients"
        if self.problem.prologue and not self.takes_prologue:
            return "it cannot scale or activate its source as it reads it"
        if self.needs_many_pixels and self.problem.has_images_as_pixels and self.problem.reproducible:
            return "its sums could not be the same for a small batch"
        return self.limitation()

    def scattered_activations(self) -> list[str]:
        """The activations, "wide" or "narrow", whose layout would force the solver to move lanes one by one."""
        return []

    def limitation(self) -> str | None:
        """The reason why the solver declines a problem that is of the right pass, or None if it takes it."""
        return None
