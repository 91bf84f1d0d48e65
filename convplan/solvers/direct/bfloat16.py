"""The gather and correlate solvers for `precision="medium"`. They round float32 to bfloat16 as they pack it."""

from __future__ import annotations

from convplan.codegen.targets.atoms import Atom, bfloat16_atoms
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.correlate_operands import CorrelateKnobs, CorrelateOperands
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.knobs import require_choice

_ROUNDING = "precision: float32 operands are rounded to bfloat16"


def _objection(problem: Contraction, target: CpuTarget) -> str | None:
    if reason := problem.why_not_rounded("medium"):
        return reason
    return None if bfloat16_atoms(target) else "the target has no dot product of bfloat16"


class _GatherOperands(GatherOperands):
    @cached_property
    def atom(self) -> Atom:
        return bfloat16_atoms(self.costs.target)[0]


class _CorrelateOperands(CorrelateOperands):
    @cached_property
    def atom(self) -> Atom:
        return bfloat16_atoms(self.costs.target)[0]


class Bfloat16Gather(Gather):
    name = "bfloat16_gather"
    free_knobs = ()
    lane_choices = ("channels",)
    operands_type = _GatherOperands

    def limitation(self) -> str | None:
        return _objection(self.problem, self.target)

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        return [*super().reasons(knobs), _ROUNDING]


class Bfloat16Correlate(Correlate):
    name = "bfloat16_correlate"
    free_knobs = ()
    operands_type = _CorrelateOperands

    def limitation(self) -> str | None:
        return _objection(self.problem, self.target)

    def check(self, knobs: CorrelateKnobs) -> None:
        require_choice("lanes", knobs.lanes, ("narrow", "wide"))
        super().check(knobs)

    def reasons(self, knobs: CorrelateKnobs) -> list[str]:
        return [*super().reasons(knobs), _ROUNDING]
