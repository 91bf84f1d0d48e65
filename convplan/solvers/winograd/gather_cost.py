"""Estimates for the winograd_gather solver."""

from __future__ import annotations

from typing import Any

from convplan.codegen.ir.index import ceil_div, round_up
from convplan.layouts.checks import MAX_EXTENT
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, extents


def private_bytes(solver: Winograd[Any], knobs: WinogradGatherKnobs) -> int:
    """The size of the transformed inputs, filter and outputs that a work item has in use."""
    summed = knobs.chunk * solver.block
    result_channels = knobs.columns * knobs.tile_width * solver.channels.lanes
    inputs = summed * knobs.tiles * solver.atom.a.size
    if solver.product_atom != solver.atom:
        inputs += summed * knobs.tiles * solver.product_atom.a.size
    tiling = solver.tiling(knobs.tile_outputs)
    weights = 0
    if knobs.pack_filter == "per item":
        held = tiling.points // tiling.slices + (tiling.plain("taps") if tiling.slices > 1 else 0)
        weights = held * summed * result_channels * solver.atom.a.size
    outputs = knobs.tiles * result_channels * solver.atom.total.size
    return tiling.points * (inputs + outputs) + weights


class WinogradGatherCost:
    """The terms of one plan's estimate."""

    def __init__(self, solver: Winograd[Any], knobs: WinogradGatherKnobs) -> None:
        self.solver = solver
        self.knobs = knobs
        self.model = solver.costs
        self.problem = problem = solver.problem
        self.tiling = tiling = solver.tiling(knobs.tile_outputs)
        channels, atom = solver.channels, solver.atom

        self.factors = solver.costs.factors

        # How the work is cut.
        self.tile_channels = knobs.tile_width * channels.lanes
        images = knobs.shared_images or problem.batch
        self.rounds = ceil_div(problem.batch, images)
        self.tiles = problem.batch * tiling.per_image
        self.tile_blocks = self.rounds * ceil_div(images * tiling.per_image, knobs.tiles)
        self.columns, self.blocks = extents(channels, tiling, knobs.tile_width)
        self.channel_blocks = ceil_div(self.columns, knobs.columns)
        self.chunks = ceil_div(self.blocks, knobs.chunk)
        self.summed = channels.others * tiling.source_phases
        self.input_repeats = 1 if knobs.shared_images else self.channel_blocks  # how often each is transformed

        # Vectors to transform, and their bytes once transformed.
        self.input_vectors = solver.input_vectors(tiling, tiling.source_phases)
        self.result_vectors = channels.groups * self.columns * knobs.tile_width
        result_points = self.result_vectors * channels.lanes * tiling.points
        self.input_bytes = self.input_vectors * solver.source_lanes * tiling.points * atom.a.size
        self.output_bytes = result_points * self.tiles * atom.total.size
        self.filter_bytes = result_points * self.summed * solver.product_atom.b.size
        self.shares_filter = knobs.pack_filter == "shared"
        self.footprint = solver.source.bytes + problem.destination.bytes + problem.filter.bytes
        if self.shares_filter:
            self.footprint += self.filter_bytes

    def estimate(self) -> Estimate:
        knobs, model = self.knobs, self.model
        copying = self._activation_transforms() + self._filter_transforms()
        traffic = 0.0
        if self.shares_filter:
            traffic += self.shared_filter_traffic()
            if not self.problem.constant_filter:
                copying += self.model.barrier(knobs.threads)
            else:
                copying += model.cold_filter_wait(self.filter_bytes, min(knobs.threads, self.tile_blocks))
            stays = self.filter_bytes <= self.problem.groups * model.target.l2
            if not knobs.prefetch and not stays:  # the products wait for each panel
                copying += self.factors.winograd_panel_wait * traffic
        if knobs.shared_images:  # the inputs pass from one core's cache to the others'
            footprint = self.footprint + self.input_bytes / self.rounds
            once = model.fetch(self.input_bytes, footprint)
            traffic += self.factors.winograd_shared_read * once * self.channel_blocks
            copying += self.factors.winograd_shared_written * once
            copying += self._idle_in_input_stage()
            copying += 2 * self.model.barrier(knobs.threads) * self.rounds
        private = private_bytes(self.solver, knobs)
        copying += self._private_overflow(private)
        arithmetic = self.arithmetic() * model.crowding(private)
        return model.estimate(arithmetic, copying, traffic, self.items(), knobs.threads)

    def arithmetic(self) -> float:
        atom = self.solver.product_atom
        rows = ceil_div(self.tiles, self.tile_blocks)
        step, ends = self.solver.sweep(rows, self.knobs.tile_height, self.knobs.tile_width)
        steps = self.summed / atom.depth * self.tiling.share_with_products
        panel_bytes = self.knobs.chunk * self.solver.block * self.tile_channels * atom.b.size
        step *= 1 + self.factors.winograd_l1_misses * min(panel_bytes / self.model.target.l1, 2)
        step *= 1 + self.factors.winograd_tall_tile * (rows / ceil_div(rows, self.knobs.tile_height) - 1)
        step += self.factors.winograd_first_touch * self.knobs.tile_width
        per_column = step * (steps + self.factors.winograd_inner_loop * self.blocks) + ends * self.chunks
        per_point = self.columns * per_column + self.channel_blocks * self.chunks * self.factors.call
        return self.solver.channels.groups * self.tile_blocks * self.tiling.points * per_point

    def _activation_transforms(self) -> float:
        solver, tiling = self.solver, self.tiling
        inputs = self.input_vectors * self.input_repeats * solver.transform_cycles(tiling, "inputs")
        inputs += solver.channels.groups * self.tiles * self.chunks * self.input_repeats * solver.screen_cycles(tiling)
        outputs = self.result_vectors * self.tiles * solver.transform_cycles(tiling, "outputs")
        result = self.problem.destination
        moved = solver.source_bytes(tiling) * self.input_repeats
        moved += self.factors.winograd_written * result.bytes * self.model.waste(self.tile_channels, result)
        transforms = (inputs + outputs) * solver.transform_crowding(private_bytes(solver, self.knobs))
        return transforms + self.factors.winograd_activations * self.model.fetch(moved, self.footprint)

    def _idle_in_input_stage(self) -> float:
        """The cycles that threads lose if the shared inputs are transformed by fewer items than there are threads."""
        items = self.tile_blocks // self.rounds * self.chunks * self.solver.channels.groups
        transforms = self.input_vectors * self.solver.transform_cycles(self.tiling, "inputs")
        return transforms * max(self.knobs.threads / items - 1, 0)

    def _filter_transforms(self) -> float:
        if self.shares_filter and self.problem.constant_filter:
            return 0.0
        vectors = self.result_vectors * self.summed / self.solver.atom.depth
        once = vectors * self.solver.transform_cycles(self.tiling, "taps")
        size, waiting = self.problem.filter.bytes, self.model.plain_filter_wait(self.problem)
        if self.shares_filter:
            moved = self.factors.winograd_filter_once * self.filter_bytes + size
            return once + waiting + self.model.fetch(moved, self.footprint)
        reading = self.factors.winograd_filter_per_item * self.model.fetch(size, self.footprint)
        if self.tiling.slices > 1:
            once *= self.factors.winograd_sliced
        once *= 1 + self.factors.winograd_panel_misses * min(self._panel_bytes() / self.model.target.l2, 2)
        return waiting + self.tile_blocks * (once + reading)

    def _panel_bytes(self) -> int:
        """The bytes of the transformed filter that a work item makes at a time."""
        channels = self.knobs.chunk * self.solver.block * self.knobs.columns * self.tile_channels
        return self.tiling.points // self.tiling.slices * channels * self.solver.atom.a.size

    def shared_filter_traffic(self) -> float:
        """Cycles to read a shared filter. In a network any filter comes from memory, so only added bytes pay that."""
        read = self.filter_bytes * self.tiling.share_with_products
        added = max(read - self.problem.filter.bytes, 0)
        if self.problem.constant_filter:
            cold = self.factors.cold_byte * added
        else:
            added *= self.factors.winograd_cold_scratch
            cold = self.model.fetch(added, MAX_EXTENT)
        return cold + self.model.fetch(read * self.tile_blocks - added, self.filter_bytes)

    def _private_overflow(self, private: int) -> float:
        """The cycles lost if a work item's `private` bytes do not stay in L2."""
        moved = self.output_bytes * (2 * self.chunks - 1)
        if not self.knobs.shared_images:
            moved += self.input_bytes * self.input_repeats
        if not self.shares_filter:
            moved += self.filter_bytes * self.tile_blocks
        traffic = self.model.fetch(moved, private * self.knobs.threads)
        return self.factors.winograd_overflow * self.model.overflow(private) * traffic

    def items(self) -> int:
        per_round = self.tile_blocks // self.rounds * self.channel_blocks * self.solver.channels.groups
        if self.rounds == 1:
            return per_round
        return self.rounds * round_up(per_round, self.knobs.threads)  # idle threads wait for each round to end
