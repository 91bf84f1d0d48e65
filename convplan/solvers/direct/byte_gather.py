"""The gather solver on dot products of bytes, for filters that it would otherwise widen to 16 bits.

An unsigned filter takes the instruction's unsigned side. A filter's zero point comes out of the sum:

    sum of x * (filter[k] - zero_point[k]) = sum of x * filter[k] - zero_point[k] * sum of x

and the sum of x costs one more accumulator in each row of a tile.
"""

from __future__ import annotations

from dataclasses import replace

from convplan.codegen.targets.atoms import Atom, byte_atom
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.cost.cpu import Costs
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherOperands

_DEPTH = 4


class _ByteGatherOperands(GatherOperands):
    """Operands whose filter keeps its bytes as they are, with the zero point still in them."""

    def __init__(self, problem: Contraction, costs: Costs, lanes: str, width: int) -> None:
        super().__init__(replace(problem, filter=replace(problem.filter, zero_point=None)), costs, lanes, width)
        self.filter_zero_point = problem.filter.zero_point

    @cached_property
    def atom(self) -> Atom:
        atom = byte_atom(self.costs.target, self.source.element, self.problem.filter.element)
        assert atom
        return atom


class ByteGather(Gather):
    name = "byte_gather"
    lane_choices = ("channels",)
    operands_type = _ByteGatherOperands

    def limitation(self) -> str | None:
        problem = self.problem
        if not byte_atom(self.target, problem.source.element, problem.filter.element):
            return "it needs bytes, and an instruction for their dot products"
        if problem.atoms(self.target, problem.source, problem.filter)[0].depth == _DEPTH:
            return "the gather solver already takes these bytes as they are"
        if self._operands("channels", 1).channels.others % _DEPTH:
            return f"the summed channels of a group are no multiple of {_DEPTH}"
        return None
