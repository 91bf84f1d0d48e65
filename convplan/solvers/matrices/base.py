"""What the CPU's solvers of products and of attention share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.codegen.ir.access import Access, Guard, Range, whole
from convplan.codegen.ir.index import Index, ceil_div
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Tile
from convplan.codegen.ir.views import View
from convplan.codegen.targets.atoms import Atom, atoms_for
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.memo import cached_property
from convplan.problem.companions.base import CompanionPass
from convplan.solvers.base import Knobs, Solver
from convplan.solvers.cost.cpu import Costs


class MatrixSolver(Solver[Knobs]):
    problem_type = CompanionPass
    target_type = CpuTarget
    problem: CompanionPass
    target: CpuTarget

    def __init__(self, problem: CompanionPass, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.descriptor: Any = problem.descriptor
        self.costs = Costs(target, threads)
        self.lanes = target.vector_bytes // problem.working.size

    @cached_property
    def atom(self) -> Atom:
        return self.float_atom

    @cached_property
    def float_atom(self) -> Atom:
        working = self.problem.working
        return atoms_for(self.target, working, working, working)[0]

    def tiles(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """The (height, width) of the best register tiles for a result of this shape."""
        return self.costs.tiles(self.atom, ceil_div(typical(columns), self.lanes), True, typical(rows))

    def tile(self, knobs: Any) -> Tile:
        return Tile(self.atom, knobs.tile_height, whole("vector", knobs.tile_width), whole("lane", self.lanes))


def broadcast_at(view: View, *indices: Index) -> Access:
    """An element of `view`, whose axes of one element stand for any index."""
    return view.at(*(0 if axis.size == 1 else each for axis, each in zip(view.axes, indices, strict=True)))


def lanes_of(tile: Tile, column: Index, total: int) -> tuple[Index, Guard, Sequence[Range]]:
    """The position of each lane in one column of tiles, the guard that it is below `total`, and the loops over them."""
    position = (column * tile.vector.count + tile.vector.variable) * tile.lane.count + tile.lane.variable
    return position, Guard(position, total), [tile.vector, tile.lane]
