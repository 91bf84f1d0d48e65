"""How `reproducible=True` is planned: the order of every sum is chosen for a standard case, never the real one.

The standard case has a typical processor of the instruction set, and a batch and threads that depend on the operation
alone. Its best plan fixes the solver's family and the knobs in `Solver.sum_knobs`. The other knobs only share out the
work, so they are still chosen for the real threads and batch.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget, typical_cpu
from convplan.codegen.targets.gpu import typical_gpu
from convplan.solvers.base import Solver


def standard_target(target: Target) -> Target:
    """The same instructions, without this machine's own caches, quirks and calibration."""
    if isinstance(target, CpuTarget):
        return replace(typical_cpu(target.isa), triple=target.triple, features=target.features)
    return typical_gpu(target.isa)


def fixed_knobs(solver: Solver[Any], knobs: Any) -> dict[str, Any]:
    """The knobs on which the bits of the results depend."""
    names = vars(knobs).keys() - {"threads"} if solver.sum_knobs is None else solver.sum_knobs
    return {name: getattr(knobs, name) for name in sorted(names)}
