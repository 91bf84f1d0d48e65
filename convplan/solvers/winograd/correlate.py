"""Reduces a filter gradient to one GEMM for each point of a Winograd tile, between transforms:

    sums[point, c, k] = sum over tiles of (B wide)[point, tile, c] * (A narrow)[point, tile, k]
    filter[k, c] = transpose(G) sums[:, c, k]

Each block of tiles is transformed back at once, so what accumulates has the filter's own size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.statements import MAX_ROWS
from convplan.solvers.common.blocking import MAX_FILTER_BYTES, even_sizes, part_counts
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require_count
from convplan.solvers.winograd.base import MAX_PRIVATE_BYTES, Winograd
from convplan.solvers.winograd.correlate_program import WinogradCorrelateKnobs, WinogradCorrelateLowering
from convplan.solvers.winograd.screened_correlate import ScreenedCorrelateLowering
from convplan.solvers.winograd.tilings import Tiling

_SLOWEST_OF_MANY = 1.5  # over the mean item. Among many, some have tiles of a gradient that the direct kernel takes


class WinogradCorrelate(Winograd[WinogradCorrelateKnobs]):
    name, knob_type = "winograd_correlate", WinogradCorrelateKnobs
    for_filter_gradients = True
    free_knobs: tuple[str, ...] = ("tile_height", "tiles", "columns", "chunk")

    def limitation(self) -> str | None:
        if not self.problem.total.is_float:
            return "integer sums this long could not stay exact"
        return super().limitation()

    def candidates(self) -> Iterator[WinogradCorrelateKnobs]:
        for tiling, height, width in self.shapes():
            all_columns = ceil_div(self.channels.vectors, width)
            tile_counts = even_sizes(self.problem.batch * tiling.per_image, [32, 64, 128])
            chunks = even_sizes(self.channels.blocks, [2, 4, 8, 32])
            column_counts = even_sizes(all_columns, [all_columns, ceil_div(all_columns, 2), 4])
            wished: list[WinogradCorrelateKnobs] = []
            for tiles, chunk, columns in itertools.product(tile_counts, chunks, column_counts):
                wished += self._schedules(tiling, height, width, tiles, chunk, columns)
            fitting = [knobs for knobs in wished if sum(self._private_bytes(knobs)) <= MAX_PRIVATE_BYTES]
            found = fitting or self._schedules(tiling, height, width, self._most_tiles(tiling), 1, 1)
            yield from (knobs for knobs in found if self.passes_ordinary_data(tiling, knobs.tiles))

    def check(self, knobs: WinogradCorrelateKnobs) -> None:
        tiling = self.check_shape(knobs)
        require_count("tiles", knobs.tiles, MAX_ROWS)
        require_count("columns", knobs.columns, ceil_div(self.channels.vectors, knobs.tile_width))
        require_count("chunk", knobs.chunk, self.channels.blocks)
        require_count("panel", knobs.panel, min(knobs.chunk, MAX_ROWS // self.block))
        require_count("parts", knobs.parts, ceil_div(self.problem.batch * tiling.per_image, knobs.tiles))

    def is_sensible(self, knobs: WinogradCorrelateKnobs) -> bool:
        fits = self.fits_registers(knobs) and sum(self._private_bytes(knobs)) <= MAX_PRIVATE_BYTES
        return fits and self.passes_ordinary_data(self.tiling(knobs.tile_outputs), knobs.tiles)

    def estimate(self, knobs: WinogradCorrelateKnobs) -> Estimate:
        problem, model, channels = self.problem, self.costs, self.channels
        factors, tiling = model.factors, self.tiling(knobs.tile_outputs)
        tiles = problem.batch * tiling.per_image
        steps = ceil_div(tiles, knobs.tiles)
        columns = ceil_div(channels.vectors, knobs.tile_width)
        column_blocks = ceil_div(columns, knobs.columns)
        chunks = ceil_div(channels.blocks, knobs.chunk)
        sum_bytes = problem.filter_sum_bytes
        footprint = problem.wide.bytes + problem.narrow.bytes + sum_bytes

        rows = min(knobs.panel * self.block, channels.others)
        step, ends = self.sweep(rows, knobs.tile_height, knobs.tile_width)
        sweeps = channels.groups * columns * tiling.phases * tiling.points * channels.others / rows
        ends += factors.call + factors.winograd_gradient_row * rows
        products = factors.winograd_gradient_products * step * tiles / self.product_atom.depth
        arithmetic = sweeps * (products + ends * steps)

        # Each block of columns transforms the wide tensor again, and each chunk the narrow one.
        input_vectors = self.input_vectors(tiling, tiling.phases)
        vectors = channels.groups * columns * knobs.tile_width
        input_transforms = input_vectors * column_blocks * self.transform_cycles(tiling, "inputs")
        output_transforms = vectors * tiles * chunks * self.transform_cycles(tiling, "outputs")
        tap_transforms = vectors * channels.others * tiling.phases * steps * self.transform_cycles(tiling, "taps")
        output_transforms *= factors.winograd_gradient_outputs
        panel_sums = tiling.points * rows * knobs.tile_width * model.target.vector_bytes
        l1_misses = factors.winograd_gradient_l1_misses * min(panel_sums / model.target.l1, 4)
        tap_transforms *= factors.winograd_gradient_taps * (1 + l1_misses)
        read_bytes = self.source_bytes(tiling) * column_blocks
        read_bytes += factors.winograd_gradient_read * problem.narrow.bytes * chunks
        screens = channels.groups * tiles * chunks * column_blocks * self.screen_cycles(tiling)
        own_inputs, per_column = self._private_bytes(knobs)
        copying = input_transforms + output_transforms + tap_transforms + screens
        copying *= self.transform_crowding(own_inputs + per_column)
        copying += factors.winograd_activations * model.fetch(read_bytes, footprint)
        if knobs.parts > 1 or self.scattered["taps"]:
            copying += model.adding(sum_bytes, knobs.parts, footprint, knobs.threads)

        # What it costs if a work item's buffers do not stay in L2.
        overflow = model.overflow(own_inputs + per_column)
        in_l3 = own_inputs * knobs.threads
        input_bytes = input_vectors * self.source_lanes * tiling.points * problem.total.size
        moved = input_bytes * column_blocks + factors.winograd_sums_overflow * sum_bytes * steps
        copying += overflow * model.fetch(moved, in_l3 + sum_bytes)
        copying += model.overflow(per_column) * factors.winograd_column_overflow * arithmetic
        traffic = factors.winograd_inputs_overflow * overflow * model.fetch(input_bytes * columns, in_l3)
        arithmetic *= model.crowding(own_inputs + per_column)

        items = channels.groups * chunks * column_blocks * knobs.parts
        estimate = model.estimate(arithmetic, copying, traffic, items, knobs.threads)
        return estimate._replace(largest=_SLOWEST_OF_MANY if self.screen_cycles(tiling) and knobs.threads > 2 else 1)

    def lower(self, knobs: WinogradCorrelateKnobs) -> Program:
        lowering = ScreenedCorrelateLowering if self.is_screened else WinogradCorrelateLowering
        return lowering(self, knobs).program()

    def reasons(self, knobs: WinogradCorrelateKnobs) -> list[str]:
        private = sum(self._private_bytes(knobs))
        return [
            self.tiling(knobs.tile_outputs).summary(),
            self.channels.describe_tile(self.product_atom, knobs.tile_height, knobs.tile_width, "channels"),
            f"work item: {min(knobs.chunk * self.block, self.channels.others)} channels by {knobs.columns} columns, "
            f"summed over {knobs.tiles} Winograd tiles at a time in {private >> 10} KiB",
            f"partial filter gradients: {knobs.parts}",
            *self.screening(self.tiling(knobs.tile_outputs)),
        ]

    def _schedules(
        self, tiling: Tiling, height: int, width: int, tiles: int, chunk: int, columns: int
    ) -> Iterator[WinogradCorrelateKnobs]:
        """The knobs for these sizes, with each number of parts that is worth trying."""
        problem, channels = self.problem, self.channels
        column_blocks = ceil_div(ceil_div(channels.vectors, width), columns)
        filter_blocks = channels.groups * ceil_div(channels.blocks, chunk) * column_blocks
        steps = ceil_div(problem.batch * tiling.per_image, tiles)
        parts_that_fit = max(MAX_FILTER_BYTES // problem.filter_sum_bytes, 1)
        for parts in part_counts(self.useful_threads, filter_blocks, min(steps, parts_that_fit)):
            yield WinogradCorrelateKnobs(
                tile_outputs=tiling.sizes,
                tile_height=height,
                tile_width=width,
                tiles=tiles,
                columns=columns,
                chunk=chunk,
                panel=1,
                parts=parts,
                threads=self.useful_threads,
            )

    def _most_tiles(self, tiling: Tiling) -> int:
        """How many tiles of one block of channels fill half of a thread's room."""
        each = tiling.points * tiling.phases * self.block * self.problem.total.size
        return min(max(MAX_PRIVATE_BYTES // 2 // each, 1), 32)

    def _private_bytes(self, knobs: WinogradCorrelateKnobs) -> tuple[int, int]:
        """The bytes of a work item's buffers: (its transformed inputs, one column's transformed outputs and sums)."""
        tiling = self.tiling(knobs.tile_outputs)
        tile_bytes = self._point_bytes(tiling)
        inputs = knobs.tiles * knobs.chunk * self.block * tiling.phases
        per_column = knobs.tile_width * self.channels.lanes * (knobs.tiles + knobs.panel * self.block)
        return tile_bytes * inputs, tile_bytes * per_column

    def _point_bytes(self, tiling: Tiling) -> int:
        """The bytes of one channel of a transformed tile."""
        return tiling.points * self.problem.total.size
