"""Reduces a pass on plain layouts to one on blocked layouts, for solvers that would move their lanes one by one.

A stage copies each such activation into blocked scratch, a child plan works there, and another stage copies the result
out through the epilogue. Those copies transpose whole vectors, and touch each element once.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from convplan.codegen.ir.access import Guard, Store
from convplan.codegen.ir.index import power_of_two_at_least
from convplan.codegen.ir.program import Program, Stage, each_item
from convplan.codegen.ir.sizes import bounds, ranges_in, smaller, typical
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import View
from convplan.problem.contraction import Contraction
from convplan.problem.epilogue import Epilogue
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import images_per_round
from convplan.solvers.composite.base import Wrapper
from convplan.solvers.composite.blocked import band_loops, blocked_view, copy_out
from convplan.solvers.cost.estimate import Estimate

_ROUND_BYTES = 8 << 20  # bytes of copies in one round, unless one image needs more
_MOST_BYTES = 256 << 20
_ITEM_PIXELS = 2048


def reblocked_if_needed(solver: CpuSolver[Any]) -> Wrapper | CpuSolver[Any]:
    names = solver.scattered_activations()
    if not names or solver.declines():
        return solver
    problem = solver.problem
    views = [getattr(problem, name) for name in names]
    image_bytes = sum(math.prod(axis.size for axis in view.axes[1:]) for view in views) * problem.total.size
    images = images_per_round(image_bytes, _ROUND_BYTES)
    if problem.result == "filter":
        # A filter gradient sums over all images in one stage. With a power of two, few batches need code of their own.
        images = max(images, power_of_two_at_least(bounds(problem.batch)[1]))
    held = min(images, typical(problem.batch)) if ranges_in(problem) else images
    return Reblocked(solver, names, images) if held * typical(image_bytes) <= _MOST_BYTES else solver


class Reblocked(Wrapper):
    problem: Contraction

    def __init__(self, solver: CpuSolver[Any], names: Collection[str], images: int) -> None:
        """`names` are the tensors to copy, "wide" or "narrow". Each copy has room for `images` images."""
        problem = solver.problem
        self.images = images
        self.costs = solver.costs
        self.copies: dict[str, View] = {}
        batch = smaller(problem.batch, images)
        room = batch if ranges_in(problem) else images  # the same for all batches, so that they share their code
        for name in names:
            view = getattr(problem, name)
            element = problem.total if name == problem.result else view.element
            shape = (batch, *(axis.size for axis in view.axes[1:]))
            self.copies[name] = replace(
                blocked_view(f"blocked_{name}", element, shape, room), zero_point=view.zero_point
            )
        changes: dict[str, Any] = {**self.copies, "batch": batch}
        if problem.result in names:
            changes["epilogue"] = Epilogue(problem.total)
        super().__init__(problem, type(solver)(replace(problem, **changes), solver.target, solver.threads))

    def lower(self, knobs: Any) -> Program:
        problem = self.problem
        before = [
            _copy_in(getattr(problem, name), copy) for name, copy in self.copies.items() if name != problem.result
        ]
        program = self.child.lower(knobs).around(before).in_rounds_of(self.images)
        if problem.result not in self.copies:
            return program
        after = copy_out(problem, self.copies[problem.result], _rows_per_item(problem.destination))
        return problem.epilogue.around(program.around(after=[after]))

    def estimate(self, knobs: Any) -> Estimate:
        rounds = self.problem.batch / self.child.problem.batch
        child = self.child.estimate(knobs).times(rounds)
        copying = child.copying
        for name in self.copies:
            view = getattr(self.problem, name)
            copying += self.costs.copy(view.elements, 1, "transposed")
            copying += self.costs.fetch(2 * view.bytes, 2 * view.bytes)
            copying += self.costs.barrier(child.threads) * math.ceil(rounds)
        return child._replace(copying=copying)

    def reasons(self, knobs: Any) -> list[str]:
        names = " and ".join(self.copies)
        return [*self.child.reasons(knobs), f"layouts: the {names} tensor passes through a blocked copy"]


def _rows_per_item(view: View) -> int:
    return max(_ITEM_PIXELS // typical(math.prod(axis.size for axis in view.axes[3:])), 1)


def _copy_in(view: View, copy: View) -> Stage:
    items, spans, point = band_loops(view, _rows_per_item(view))
    source = view.at(*point).guarded(Guard(point[1], view.axes[1].size))  # unused lanes get zeros
    return each_item("to_blocked", items, [Map(spans, source, Store(copy.at(*point)), view.element)])
