"""Reduces a filter gradient to one GEMM for each point of a Winograd tile, between transforms:

    sums[point, c, k] = sum over tiles of (B wide)[point, tile, c] * (A narrow)[point, tile, k]
    filter[k, c] = transpose(G) sums[:, c, k]

Each block of tiles is transformed back at once, so what accumulates has the filter's own size.

for each work item (part, group, columns, chunk of channels):
    for each block of tiles in the part:
        transform the wide tensor's tiles
        for each column:
            transform the narrow tensor's tiles
            for each panel of channels: contract each point, transform to taps and add them
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.index import assign, ceil_div, index, minimum
from convplan.codegen.program import (
    IMAGES,
    MAX_ROWS,
    Access,
    Contract,
    Loop,
    Program,
    Range,
    Store,
    Transform,
    block,
    whole,
)
from convplan.codegen.views import packed, period
from convplan.solvers.common.blocking import even_sizes, part_counts
from convplan.solvers.common.filter_parts import FilterItem
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require_count
from convplan.solvers.winograd.base import MAX_FILTER_BYTES, MAX_PRIVATE_BYTES, Winograd
from convplan.solvers.winograd.tilings import Tiling


@dataclass(frozen=True, kw_only=True)
class WinogradCorrelateKnobs:
    tile_outputs: tuple[int, ...]  # of one Winograd tile, along each axis
    tile_height: int  # channels in a register tile
    tile_width: int  # vectors in a register tile
    tiles: int  # Winograd tiles summed at a time
    columns: int  # columns of register tiles in a work item
    chunk: int  # blocks of the wide tensor's channels in a work item
    panel: int  # of those, how many are multiplied and transformed back at a time
    parts: int  # partial filter gradients
    threads: int


class WinogradCorrelate(Winograd[WinogradCorrelateKnobs]):
    name, knob_type = "winograd_correlate", WinogradCorrelateKnobs
    for_filter_gradients = True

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
            yield from fitting or self._schedules(tiling, height, width, self._most_tiles(tiling), 1, 1)

    def check(self, knobs: WinogradCorrelateKnobs) -> None:
        tiling = self.check_shape(knobs)
        require_count("tiles", knobs.tiles, MAX_ROWS)
        require_count("columns", knobs.columns, ceil_div(self.channels.vectors, knobs.tile_width))
        require_count("chunk", knobs.chunk, self.channels.blocks)
        require_count("panel", knobs.panel, min(knobs.chunk, MAX_ROWS // self.block))
        require_count("parts", knobs.parts, ceil_div(self.problem.batch * tiling.per_image, knobs.tiles))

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
        step, ends = model.sweep(self.atom, rows, knobs.tile_height, knobs.tile_width, shares_a=True)
        sweeps = channels.groups * columns * tiling.phases * tiling.points * channels.others / rows
        ends += factors.call + factors.winograd_gradient_row * rows
        arithmetic = sweeps * (factors.winograd_gradient_products * step * tiles + ends * steps)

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
        copying = input_transforms + output_transforms + tap_transforms
        copying += factors.winograd_activations * model.fetch(read_bytes, footprint)
        if knobs.parts > 1 or self.scattered["taps"]:
            copying += model.adding(sum_bytes, knobs.parts, footprint, knobs.threads)

        # What it costs if a work item's buffers do not stay in L2.
        own_inputs, per_column = self._private_bytes(knobs)
        overflow = model.overflow(own_inputs + per_column)
        in_l3 = own_inputs * knobs.threads
        input_bytes = input_vectors * self.source_lanes * tiling.points * problem.total.size
        moved = input_bytes * column_blocks + factors.winograd_sums_overflow * sum_bytes * steps
        copying += overflow * model.fetch(moved, in_l3 + sum_bytes)
        copying += model.overflow(per_column) * factors.winograd_column_overflow * arithmetic
        traffic = factors.winograd_inputs_overflow * overflow * model.fetch(input_bytes * columns, in_l3)
        arithmetic *= model.crowding(own_inputs + per_column)

        items = channels.groups * chunks * column_blocks * knobs.parts
        return model.estimate(arithmetic, copying, traffic, items, knobs.threads)

    def lower(self, knobs: WinogradCorrelateKnobs) -> Program:
        tiling = self.tiling(knobs.tile_outputs)
        total = self.problem.total
        tile = self.channels.tile(self.atom, knobs.tile_height, knobs.tile_width)
        steps = ceil_div(IMAGES * tiling.per_image, knobs.tiles)
        item = FilterItem(self.channels, tile, knobs.columns, knobs.chunk, knobs.parts, steps)
        tiles = block("tile", IMAGES * tiling.per_image, knobs.tiles, item.step.variable)
        phases = whole("phase", tiling.phases)
        panels = whole("panel", ceil_div(item.blocks.count, knobs.panel))
        first = panels.variable * knobs.panel
        panel = Range(item.blocks.variable, minimum(knobs.panel, item.blocks.count - first), item.blocks.start + first)

        # The inputs lie panel by panel, in the order in which they are read.
        spans = [panels, phases, tiling.point, panel, tiles, self.channel]
        a = packed("transformed_inputs", total, "private", spans, tiling.point, panel)
        inputs = self.transform_inputs(tiling, tiles.variable, item.place.group, panel.variable, phases.variable, a)
        a = a.where(assign([(self.channel.variable, item.inner.variable)]))
        outputs, b = self._transform_outputs(tiling, item, tiles)

        spans = [tiling.point, panel, whole("inner", self.block), tile.vector, tile.lane]
        sums = packed("transformed_filter", total, "private", spans, tiling.point)
        contract = Contract(tile, [panel, item.inner], whole("one column", 1), [tiles], a, b, Store(sums))

        # A transform has one destination, so a statistic would see unfinished sums if they were stored in place.
        route = item.route(in_place=not self.scattered["taps"] and not self.problem.epilogue.max_stats)
        positions, guards = tiling.positions("taps", index(0), phases.variable)
        store = route.finished.where(assign(zip((tap.variable for tap in item.taps), positions, strict=True)))
        store = store._replace(to=store.to.guarded(*guards))
        ahead = period(store.to, panel) if self.costs.is_worth_fetching(self.problem.filter) else 0
        mixings = tiling.mixings("taps", inverse=True)
        taps = Transform(mixings, tile.lane.variable, tiling.by_axis(sums), store, total, prefetch_store=ahead)
        to_taps = Loop([panel, item.inner, tile.vector], [taps])
        products = Loop([panels, phases], [Loop([tiling.point], [contract]), to_taps])
        step = [Loop([panels, phases, panel, tiles], [inputs]), Loop([item.columns], [outputs, products])]
        return item.program("winograd", step, route)

    def reasons(self, knobs: WinogradCorrelateKnobs) -> list[str]:
        private = sum(self._private_bytes(knobs))
        return [
            self.tiling(knobs.tile_outputs).summary(),
            self.channels.describe_tile(self.atom, knobs.tile_height, knobs.tile_width, "channels"),
            f"work item: {min(knobs.chunk * self.block, self.channels.others)} channels by {knobs.columns} columns, "
            f"summed over {knobs.tiles} Winograd tiles at a time in {private >> 10} KiB",
            f"partial filter gradients: {knobs.parts}",
        ]

    def _schedules(
        self, tiling: Tiling, height: int, width: int, tiles: int, chunk: int, columns: int
    ) -> Iterator[WinogradCorrelateKnobs]:
        """One for each number of parts that is worth trying."""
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

    def _transform_outputs(self, tiling: Tiling, item: FilterItem, tiles: Range) -> tuple[Loop, Access]:
        """The loop that transforms the narrow tensor's tiles for one column, and how to read the result."""
        total = self.problem.total
        vector, lane = item.tile.vector, item.tile.lane
        to = packed("transformed_outputs", total, "private", [tiling.point, tiles, vector, lane], tiling.point)
        positions, guards = tiling.positions("outputs", tiles.variable)
        source = self.channels.along_at(self.problem.narrow, item.place, *positions).guarded(*guards)
        ahead = self.ahead_in_tensor(tiling, "outputs"), self.ahead_in_scratch(to, tiles.variable)
        store = Store(tiling.by_axis(to))
        transform = Transform(tiling.mixings("outputs"), lane.variable, source, store, total, None, *ahead)
        return Loop([tiles, vector], [transform]), to

    def _private_bytes(self, knobs: WinogradCorrelateKnobs) -> tuple[int, int]:
        """A work item's buffers: (its transformed inputs, the transformed outputs and sums of one column)."""
        tiling = self.tiling(knobs.tile_outputs)
        tile_bytes = tiling.points * self.problem.total.size  # for one channel
        inputs = knobs.tiles * knobs.chunk * self.block * tiling.phases
        per_column = knobs.tile_width * self.channels.lanes * (knobs.tiles + knobs.panel * self.block)
        return tile_bytes * inputs, tile_bytes * per_column
