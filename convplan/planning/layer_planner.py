"""Checks the planning options, for every entry point that takes them, and makes a planner for each pass."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import NamedTuple

from convplan.codegen.runtime.cores import thread_count
from convplan.codegen.targets import Target
from convplan.codegen.targets.gpu import GpuTarget
from convplan.layouts.checks import flag, one_of, some_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.planning.calibrated import numbers_for
from convplan.planning.planner import PassPlanner
from convplan.planning.reproducible import standard_target
from convplan.problem.kinds import operation_of
from convplan.problem.operation import Operation, PlanOptions
from convplan.problem.passes import ALGORITHMS, PARTS, PASSES, PRECISIONS


class LayerPlanner(NamedTuple):
    operation: Operation
    options: PlanOptions
    passes: dict[str, PassPlanner]


def planner_for(
    desc: object,
    target: Target,
    passes: str | Collection[str] | None,
    threads: int | None,
    algorithm: str,
    constant_filter: bool,
    input_density: float | None,
    precision: str,
    reproducible: bool = False,
    cut_from: object = None,
) -> LayerPlanner:
    operation = operation_of(desc)
    names = _checked_passes(operation, passes)
    options = PlanOptions(
        standard_target(target) if flag(reproducible, "reproducible") else numbers_for(desc, target),
        checked_threads(threads, target),
        one_of(algorithm, "algorithm", ALGORITHMS),
        flag(constant_filter, "constant_filter"),
        _checked_density(input_density),
        one_of(precision, "precision", PRECISIONS),
        bool(reproducible),
        cut_from,
    )
    return LayerPlanner(operation, options, {name: PassPlanner(operation, name, options) for name in names})


def _checked_passes(operation: Operation, passes: str | Collection[str] | None) -> list[str]:
    asked = operation.passes if passes is None else some_of(passes, "passes", tuple(PARTS))
    names = [name for name in PASSES if any(name in PARTS[each] for each in asked)]
    choice = f"choose from {', '.join(operation.passes)}"
    if not names:
        raise DescriptorError(f"passes={shown(passes)}: {choice}")
    if not set(names) <= set(operation.passes):
        raise DescriptorError(f"passes={shown(passes)}: {operation.why_fewer_passes}; {choice}")
    return names


def _checked_density(density: object) -> float | None:
    if density is None:
        return None
    if isinstance(density, bool) or not isinstance(density, numbers.Real) or density <= 0 or not density <= 1:
        raise DescriptorError(
            f"input_density={shown(density)} is not a share; give a number above 0 and at most 1, or None"
        )
    return float(density)


def checked_threads(threads: int | None, target: Target) -> int:
    count = thread_count(threads)
    return 1 if isinstance(target, GpuTarget) else count  # one thread enqueues all of a GPU's work
