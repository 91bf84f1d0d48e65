"""The correlate solver's knobs, and what follows from the layouts before any blocking is chosen."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import MAX_ROWS
from convplan.codegen.ir.views import View
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.common.channels import Channels, LayoutProbe
from convplan.solvers.common.walks import Walk
from convplan.solvers.cost.cpu import Costs

_SHORT_PLANE = 256  # pixels


@dataclass(frozen=True, kw_only=True)
class CorrelateKnobs:
    lanes: str  # the channels in a vector: the "narrow" or "wide" tensor's, or the narrow one's across "groups"
    tile_height: int  # channels and taps in a register tile
    tile_width: int  # vectors in a register tile
    block: tuple[int, ...]  # images, then pixels along each axis, summed at a time
    columns: int  # columns of tiles in a work item
    chunk: int  # blocks of the other tensor's channels in a work item
    parts: int  # partial filter gradients
    pack_wide: bool
    pack_narrow: bool
    by_piece: bool = False  # cut the pixels into pieces that use the same taps, so a tile of all taps skips padding
    paired_axis: int  # where an atom takes several pixels at once, they are neighbours along this axis of `block`
    threads: int


class ActivationOperand(NamedTuple):
    view: View
    gives_lanes: bool  # whether it supplies a tile's lanes; otherwise it supplies the rows
    in_place: bool  # whether it can be read without a copy
    penalty: float  # the slowdown if it is read in place
    copy: str  # what kind of copy packs it


class CorrelateOperands:
    """How the operands lie under tiles of one width."""

    def __init__(self, problem: Contraction, costs: Costs, lanes: str, width: int) -> None:
        self.problem = problem
        self.costs = costs
        self.lanes = lanes
        self.width = width
        self.walks = [Walk(axis) for axis in problem.axes]
        self.sizes = [typical(size) for size in (problem.batch, *(axis.narrow for axis in problem.axes))]
        channels = Channels(problem, costs.target, along_narrow=lanes != "wide", across_groups=lanes == "groups")
        self.channels = channels
        self.columns = ceil_div(channels.vectors, width)
        self._probe = probe = LayoutProbe(channels, width, channels.block)
        result = channels.filter_at(problem.filter, probe.place, *probe.origin)
        self.stores_in_place = probe.is_contiguous(result)
        self.result_copy = probe.copy_kind(result, problem.filter)

    @cached_property
    def atom(self) -> Atom:
        problem = self.problem
        a, b = (problem.narrow, problem.wide) if self.lanes == "wide" else (problem.wide, problem.narrow)
        atoms = problem.atoms(self.costs.target, a, b)
        return atoms[-1] if self.lanes == "groups" else atoms[0]

    @cached_property
    def wide(self) -> ActivationOperand:
        operand = self._operand(self.problem.wide, gives_lanes=self.lanes == "wide", step=self.problem.axes[-1].stride)
        return operand._replace(in_place=operand.in_place and self.problem.padding_mode == "zeros")

    @cached_property
    def narrow(self) -> ActivationOperand:
        return self._operand(self.problem.narrow, gives_lanes=self.lanes != "wide", step=1)

    @cached_property
    def inside(self) -> float:
        """The share of products that do not fall in padding."""
        if not all(walk.can_be_cut for walk in self.walks):
            return 1.0
        products = 1
        for walk in self.walks:
            products *= sum((piece.stop - piece.first) * piece.taps for piece in walk.pieces(True))
        return products / math.prod(self.sizes[1:]) / self.problem.taps

    def filter_blocks(self, columns: int, chunk: int) -> int:
        """How many work items each part of the pixels has."""
        return self.channels.groups * ceil_div(self.channels.blocks, chunk) * ceil_div(self.columns, columns)

    def is_fetched_ahead(self, operand: ActivationOperand, knobs: CorrelateKnobs) -> bool:
        """Whether to prefetch an operand. The hardware is slow to notice a new run of pixels, so short runs stall."""
        is_short = math.prod(knobs.block[1:]) <= _SHORT_PLANE
        is_cold = self.costs.is_worth_fetching_between_tiles(operand.view)
        return is_short and is_cold and not knobs.by_piece and self.lanes != "groups"

    def can_cut_pixels(self, knobs: CorrelateKnobs) -> bool:
        """Whether `by_piece` may be set."""
        rows = knobs.chunk * self.channels.block * self.problem.taps
        pairs_pixels = self.atom.depth > 1 and knobs.paired_axis > 0
        # A packed wide tensor holds its padding, so it is cut only if that must be skipped and no atom spans a cut.
        if knobs.pack_wide and (pairs_pixels or not self.must_skip_padding):
            return False
        has_pieces = all(walk.can_be_cut for walk in self.walks if walk.axis.varies)
        return has_pieces and self.lanes != "wide" and rows <= MAX_ROWS

    @cached_property
    def must_skip_padding(self) -> bool:
        return self.problem.must_skip_any_padding

    def can_pair(self, block_axis: int) -> bool:
        """Whether an atom may take neighbours along this axis of a block at once. It cannot skip just one of them."""
        return block_axis == 0 or not self.problem.must_skip_padding(self.problem.axes[block_axis - 1])

    def skips_padding(self, knobs: CorrelateKnobs, axis: int) -> bool:
        """Whether each tap leaves out the pixels for which it falls in the padding of a spatial axis."""
        if not knobs.pack_wide:
            return self.problem.axes[axis].is_padded
        is_paired = self.atom.depth > 1 and knobs.paired_axis == axis + 1
        return self.problem.must_skip_padding(self.problem.axes[axis]) and not is_paired

    def first_row_axis(self, knobs: CorrelateKnobs) -> int:
        """The first axis whose taps are rows of a tile. Such taps must all see the same pixels, and fit the table."""
        axes = self.problem.axes
        if self.lanes == "wide":
            return len(axes)
        rows = knobs.chunk * self.channels.block
        for axis in reversed(range(len(axes))):
            rows *= axes[axis].taps
            if rows > MAX_ROWS or (not knobs.by_piece and self.skips_padding(knobs, axis)):
                return axis + 1
        return 0

    def _operand(self, view: View, gives_lanes: bool, step: int) -> ActivationOperand:
        probe, factors = self._probe, self.costs.factors
        at = self.channels.along_at if gives_lanes else self.channels.other_at
        access = at(view, probe.place, 0, *probe.origin)
        converts = view.element != (self.atom.b if gives_lanes else self.atom.a)
        penalty = self.costs.stride_penalty(typical(view.axes[-1].stride) * view.element.size * step)
        if gives_lanes or self.lanes == "groups":  # it is loaded as vectors
            penalty += probe.vector_penalty(factors, access) + (factors.converted_vector if converts else 0)
            copy = probe.copy_kind(access, view, probe.lane)
        else:  # its elements are broadcast
            penalty += factors.converted_element if converts else 0
            copy = probe.copy_kind(access, view, probe.inner)
        return ActivationOperand(view, gives_lanes, in_place=self.atom.depth == 1, penalty=penalty, copy=copy)
