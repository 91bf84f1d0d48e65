"""Reduces fwd to the gather solver's GEMMs, less the products with a zero of the input:

    result[n, k, p] = sum over those channels c and taps t where input[n, c, position(p, t)] is not zero

A work item first marks the non-zeros of its block of pixels. If there are many, it runs the gather solver's own code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convplan.codegen.ir.access import UNSIGNED_ZERO, Guard
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import varies
from convplan.codegen.ir.statements import Loop
from convplan.solvers.common.blocking import count_blocks
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering
from convplan.solvers.knobs import require, require_choice
from convplan.solvers.sparse.base import Sparse
from convplan.solvers.sparse.cost import SkipCost, marking, objection
from convplan.solvers.sparse.skipping import MOST_WORDS, ColumnCut, SkipKnobs, Skipping, check_skip_knobs


@dataclass(frozen=True, kw_only=True)
class SparseGatherKnobs(GatherKnobs, SkipKnobs):
    pass


class SparseGather(Sparse, Gather):
    name, knob_type = "sparse_gather", SparseGatherKnobs
    free_knobs = ()
    lane_choices = ("channels",)
    sum_knobs = ("skipped_axes", "joined_rows", "panel_steps", "dense_above")

    def limitation(self) -> str | None:
        if self.problem.source is not self.problem.input:
            return "this pass does not read the layer's input"
        return objection(self.problem, self._operands("channels", 1).atom)

    def with_skipping(self, dense: GatherKnobs) -> Iterator[SparseGatherKnobs]:
        if self._can_skip(dense):
            prefetch = self.costs.is_worth_fetching(self.problem.filter)
            cost, rows = self._skip_cost(dense), math.prod(dense.block)
            if self.problem.reproducible:
                shapes = cost.steady(rows, prefetch, most_rows=2 if self._keeps_pairs(dense) else 1)
            else:
                shapes = cost.proposals(rows, dense.tile_height, prefetch)
            for skipping in shapes:
                yield SparseGatherKnobs(**vars(dense), **vars(skipping))

    def check(self, knobs: SparseGatherKnobs) -> None:  # type: ignore[override]
        require_choice("by_line", knobs.by_line, (False,))
        super().check(knobs)
        require(knobs.pack_filter != "per item", "pack_filter is 'per item'; use 'shared'")
        require(self._can_skip(knobs), "a packed source needs all channels in one chunk, and a block fewer marks")
        check_skip_knobs(knobs, knobs.tile_width)
        if self.problem.reproducible and knobs.joined_rows > 1:
            require(self._keeps_pairs(knobs), "to be reproducible, a block must start at an even pixel of a line")

    def estimate(self, knobs: SparseGatherKnobs) -> Estimate:  # type: ignore[override]
        operands = self._operands("channels", knobs.tile_width)
        cost, dense = self._skip_cost(knobs), super().estimate(knobs)
        rows = math.prod(operands.sizes) * math.prod(operands.pieces(0)) * operands.channels.groups
        marked = rows * math.prod(cost.counts) * operands.atom.depth * ceil_div(operands.columns, knobs.columns)
        copying = dense.copying + marking(self.costs, operands.atom, marked, operands.block)
        if 100 * cost.taken > knobs.dense_above:
            return dense._replace(copying=copying)
        per_block = math.prod(operands.sizes) / count_blocks(operands.sizes, knobs.block)
        penalty = 0.0 if knobs.pack_source else operands.source_penalty
        if knobs.pack_filter == "in place":
            penalty += operands.filter_penalty + self.costs.factors.skip_in_place
        arithmetic = rows * operands.columns * cost.per_column(knobs, per_block, cost.taken) * (1 + penalty)
        return dense._replace(arithmetic=arithmetic, copying=copying)

    def lower(self, knobs: SparseGatherKnobs) -> Program:  # type: ignore[override]
        operands = self._operands("channels", knobs.tile_width)
        dense = GatherLowering(operands, knobs)
        _, products = dense.products()
        # Padding is all zeros, so it is skipped like any other and needs no pieces of its own.
        uncut = GatherLowering(operands, replace(knobs, chunk=operands.blocks, skipped_axes=0))
        axes = uncut.runs()
        nest = uncut.nest(axes, [uncut.images, *(axis.points for axis in axes)])
        contract = replace(nest.contract, columns=uncut.columns, meanwhile=uncut.source_fetches())
        filter_parts = [span for span in uncut.items if span is uncut.groups or span.bounds_any([uncut.columns])]
        constant_parts = filter_parts if self.problem.constant_filter else []
        if self.problem.reproducible and self.problem.total.is_float:
            contract = replace(contract, store=contract.store.after(UNSIGNED_ZERO))
        skipping = Skipping(
            contract, knobs, self._skip_cost(knobs).columns, [axis.piece for axis in axes], constant_parts
        )
        nest = nest._replace(filter_stages=[*nest.filter_stages, *skipping.stages()])
        inside = [Guard(axis.source, walk.source_size) for axis, walk in zip(axes, operands.walks, strict=True)]
        statements = skipping.statements([Loop([dense.chunks], [products])], inside=inside[: knobs.skipped_axes])
        return uncut.assembled(nest, [*nest.source_copy, *statements])

    def reasons(self, knobs: SparseGatherKnobs) -> list[str]:  # type: ignore[override]
        return [self._skip_cost(knobs).describe(knobs), *super().reasons(knobs)]

    def _filter_modes(self, operands: GatherOperands) -> list[str]:
        """Always try a packed filter: a row reads many vectors in each step, which is faster if they lie together."""
        return ["in place", "shared"] if "in place" in super()._filter_modes(operands) else ["shared"]

    def _keeps_pairs(self, knobs: GatherKnobs) -> bool:
        """Whether a tile of two rows always has an even pixel of a line and the next. Each orders the other's sum."""
        problem = self.problem
        if problem.is_backward or problem.has_images_as_pixels or any(axis.varies for axis in problem.axes):
            return False
        sizes, block = [axis.narrow for axis in problem.axes], knobs.block[1:]
        if varies(*sizes):
            return False
        paired = max((axis for axis, size in enumerate(sizes) if size > 1), default=None)
        return paired is not None and (block[paired] % 2 == 0 or block[paired] >= sizes[paired])

    def _can_skip(self, knobs: GatherKnobs) -> bool:
        operands = self._operands("channels", knobs.tile_width)
        words = math.prod(knobs.block) * math.prod(operands.pieces(0)) * operands.blocks * self.problem.taps
        return words <= MOST_WORDS and (knobs.chunk == operands.blocks or not knobs.pack_source)

    def _skip_cost(self, knobs: GatherKnobs) -> SkipCost:
        operands = self._operands("channels", knobs.tile_width)
        taps = [max(max(piece.taps for piece in walk.pieces(False)), 1) for walk in operands.walks]
        counts = operands.blocks, *taps, operands.block // operands.atom.depth
        lanes, columns = operands.channels.lanes, ColumnCut(operands.columns, knobs.columns)
        return SkipCost(self.costs, operands.atom, operands.width, lanes, counts, self.density, columns)
