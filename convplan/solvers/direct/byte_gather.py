"""The gather solver on dot products of bytes, for filters that it would otherwise widen to 16 bits.

An unsigned filter takes the instruction's unsigned side. A filter's zero point comes out of the sum:

    sum of x * (filter[k] - zero_point[k]) = sum of x * filter[k] - zero_point[k] * sum of x

and the sum of x costs one more accumulator in each row of a tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from convplan.codegen.ir.access import Access, Buffer, Range
from convplan.codegen.ir.program import Program
from convplan.codegen.targets.atoms import Atom, byte_atom
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.common.walks import Run
from convplan.solvers.cost.cpu import Costs
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering, Nest
from convplan.solvers.knobs import require_choice

_DEPTH = 4


class _Operands(GatherOperands):
    """They see the filter's bytes as they are."""

    def __init__(self, problem: Contraction, costs: Costs, lanes: str, width: int) -> None:
        super().__init__(replace(problem, filter=replace(problem.filter, zero_point=None)), costs, lanes, width)
        self.spare_vectors = 1 if problem.filter.zero_point else 0

    @cached_property
    def atom(self) -> Atom:
        atom = byte_atom(self.costs.target, self.source.element, self.problem.filter.element)
        assert atom
        return atom


class _Lowering(GatherLowering):
    def __init__(self, operands: GatherOperands, knobs: GatherKnobs, zero_point: Buffer | None) -> None:
        super().__init__(operands, knobs)
        self._zero_point = zero_point

    def nest(self, axes: Sequence[Run], rows: Sequence[Range]) -> Nest:
        nest = super().nest(axes, rows)
        if not self._zero_point:
            return nest
        zero_point = Access(self._zero_point, self.channels.flat(self.place)).guarded(self.channels.exists(self.place))
        return nest._replace(contract=replace(nest.contract, b_zero_point=zero_point))


class ByteGather(Gather):
    name = "byte_gather"
    operands_type = _Operands

    def limitation(self) -> str | None:
        problem = self.problem
        if not byte_atom(self.target, problem.source.element, problem.filter.element):
            return "it needs bytes, and an instruction for their dot products"
        if problem.atoms(self.target, problem.source, problem.filter)[0].depth == _DEPTH:
            return "the gather solver already takes these bytes as they are"
        if self._operands("channels", 1).channels.others % _DEPTH:
            return f"the summed channels of a group are no multiple of {_DEPTH}"
        return None

    def check(self, knobs: GatherKnobs) -> None:
        require_choice("lanes", knobs.lanes, ("channels",))
        super().check(knobs)

    def lower(self, knobs: GatherKnobs) -> Program:
        operands = self._operands("channels", knobs.tile_width)
        return _Lowering(operands, knobs, self.problem.filter.zero_point).program()

    def _lane_options(self) -> list[str]:
        return ["channels"]
