"""Winograd filter gradient: transform both activations, sum their products over tiles, transform to taps.

Each block of tiles is transformed back at once, so what accumulates has the filter's own size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.index import assign, ceil_div, index, minimum
from convplan.codegen.program import (
    IMAGES,
    MAX_ROWS,
    Contract,
    Loop,
    Program,
    Range,
    Stage,
    Store,
    Transform,
    block,
    whole,
)
from convplan.codegen.views import packed
from convplan.solvers import costs
from convplan.solvers.base import require_count
from convplan.solvers.costs import Estimate
from convplan.solvers.filter_parts import FilterItem
from convplan.solvers.winograd import Winograd, at_points, point_range

_MAX_PRIVATE_BYTES = 8 << 20


@dataclass(frozen=True)
class WinogradCorrelateKnobs:
    outputs: tuple[int, ...]  # of one Winograd tile, along each axis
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

    def declines(self) -> str | None:
        return super().declines() if self.problem.result == "filter" else "it computes only filter gradients"

    def candidates(self) -> Iterator[WinogradCorrelateKnobs]:
        channels = self.channels
        threads = self.costs.useful_threads(self.problem.products / channels.lanes / 4)
        for tiling, height, width in self.shapes():
            columns, total = ceil_div(channels.vectors, width), self.problem.batch * tiling.per_image
            chunks = costs.even_sizes(channels.blocks, [2, 4, 8, 32])
            for tiles, chunk, per_item in itertools.product(
                costs.even_sizes(total, [32, 64, 128]), chunks, costs.even_sizes(columns, [columns, columns / 2, 4])
            ):
                filter_blocks = channels.groups * ceil_div(channels.blocks, chunk) * ceil_div(columns, per_item)
                for parts in costs.part_counts(threads, filter_blocks, ceil_div(total, tiles)):
                    knobs = WinogradCorrelateKnobs(
                        tiling.sizes, height, width, tiles, per_item, chunk, min(chunk, 2), parts, threads
                    )
                    if sum(self._private_bytes(knobs)) <= _MAX_PRIVATE_BYTES or (chunk == chunks[0] and tiles <= 32):
                        yield knobs

    def check(self, knobs: WinogradCorrelateKnobs) -> None:
        tiling = self.check_shape(knobs)
        require_count("tiles", knobs.tiles, MAX_ROWS)
        require_count("columns", knobs.columns, ceil_div(self.channels.vectors, knobs.tile_width))
        require_count("chunk", knobs.chunk, self.channels.blocks)
        require_count("panel", knobs.panel, min(knobs.chunk, MAX_ROWS // self.channels.block))
        require_count("parts", knobs.parts, ceil_div(self.problem.batch * tiling.per_image, knobs.tiles))

    def estimate(self, knobs: WinogradCorrelateKnobs) -> Estimate:
        problem, model, channels, tiling = self.problem, self.costs, self.channels, self.tiling(knobs.outputs)
        width, size, tiles = knobs.tile_width, problem.total.size, problem.batch * tiling.per_image
        columns, steps = ceil_div(channels.vectors, width), ceil_div(tiles, knobs.tiles)
        column_blocks, chunks = ceil_div(columns, knobs.columns), ceil_div(channels.blocks, knobs.chunk)
        rows = min(knobs.panel * channels.block, channels.others)
        step, ends = model.sweep(self.atom, rows, knobs.tile_height, width, True)
        sweeps = channels.groups * columns * tiling.phases * tiling.points * channels.others / rows
        arithmetic = sweeps * (step * tiles + (ends + costs.CALL_CYCLES + 2 * rows) * steps)

        input_vectors = (
            channels.groups * tiles * tiling.phases * channels.blocks * ceil_div(channels.block, self.source_lanes)
        )
        vectors, weights = channels.groups * columns * width, problem.filter.bytes / problem.filter.element.size * size
        footprint = problem.wide.bytes + problem.narrow.bytes + weights
        copying = input_vectors * column_blocks * self.transform_cycles(tiling, "inputs")
        copying += vectors * tiles * chunks * self.transform_cycles(tiling, "outputs")
        copying += vectors * channels.others * tiling.phases * steps * self.transform_cycles(tiling, "taps")
        copying += 0.7 * model.fetch(problem.wide.bytes * column_blocks + problem.narrow.bytes * chunks, footprint)
        own = self._private_bytes(knobs)
        filter_blocks = channels.groups * chunks * column_blocks
        inputs = input_vectors * self.source_lanes * tiling.points * size
        spilled = min(max(sum(own) / model.l2_room - 0.8, 0), 1)
        copying += spilled * model.fetch(
            inputs * column_blocks + 1.5 * weights * steps, own[0] * knobs.threads + weights
        )
        copying += min(max(sum(own[1:]) / model.l2_room - 0.8, 0), 1) * 0.2 * arithmetic
        if knobs.parts > 1 or self.scattered["taps"]:
            copying += model.fetch(weights * (knobs.parts + 1.5), weights * knobs.parts) + 2000 * knobs.threads
        traffic = spilled * model.fetch(inputs * columns, own[0] * knobs.threads)
        return Estimate(
            arithmetic * model.crowding(sum(own)), copying, traffic, filter_blocks * knobs.parts, knobs.threads
        )

    def lower(self, knobs: WinogradCorrelateKnobs) -> Program:
        problem, channels, tiling, total = self.problem, self.channels, self.tiling(knobs.outputs), self.problem.total
        tile, all_tiles = channels.tile(self.atom, knobs.tile_height, knobs.tile_width), IMAGES * tiling.per_image
        item = FilterItem(
            channels, tile, knobs.columns, knobs.chunk, knobs.parts, (all_tiles + (knobs.tiles - 1)) // knobs.tiles
        )
        tiles, point, phase = (
            block("tile", all_tiles, knobs.tiles, item.step.variable),
            point_range(tiling),
            whole("phase", tiling.phases),
        )
        lane, vector = tile.lane.variable, [tile.vector, tile.lane]
        panels = whole("panel", (item.blocks.count + (knobs.panel - 1)) // knobs.panel)
        first = panels.variable * knobs.panel
        panel = Range(item.blocks.variable, minimum(knobs.panel, item.blocks.count - first), item.blocks.start + first)

        # The inputs lie panel by panel, in the order in which they are read.
        a = packed(
            "transformed_inputs",
            total,
            "private",
            [panels, phase, point, panel, tiles, self.channel_range],
            point,
            panel,
        )
        inputs = self.transform_inputs(tiling, item.place.group, tiles, panel, phase.variable, panel.variable, a)

        b = packed("transformed_outputs", total, "private", [point, tiles, *vector], point)
        positions, guards = tiling.positions("outputs", tiles.variable, 0)
        narrow = channels.along_at(problem.narrow, item.place, *positions).guarded(*guards)
        outputs = Loop(
            [tiles, tile.vector],
            [Transform(tiling.mixings("outputs"), lane, narrow, Store(at_points(tiling, b)), total)],
        )

        sums = packed(
            "transformed_filter",
            total,
            "private",
            [point, panel, Range(item.inner.variable, index(channels.block)), *vector],
            point,
        )
        a = a.where(assign([(self.channel_range.variable, item.inner.variable)]))
        contract = Contract(tile, [panel, item.inner], whole("one column", 1), [tiles], a, b, Store(sums))

        route = item.route(not self.scattered["taps"] and not problem.epilogue.max_stats)
        positions, guards = tiling.positions("taps", index(0), phase.variable)
        store = route.finished.where(assign(zip((tap.variable for tap in item.taps), positions, strict=True)))
        back = Transform(
            tiling.mixings("taps", inverse=True),
            lane,
            at_points(tiling, sums),
            store._replace(to=store.to.guarded(*guards)),
            total,
        )
        products = Loop([panels, phase], [Loop([point], [contract]), Loop([panel, item.inner, tile.vector], [back])])
        steps = Loop([item.step], [Loop([panels, phase], [inputs]), Loop([item.columns], [outputs, products])])
        return problem.epilogue.around(Program([Stage("winograd", item.count, [steps, *route.copies]), *route.stages]))

    def reasons(self, knobs: WinogradCorrelateKnobs) -> list[str]:
        tiling = self.tiling(knobs.outputs)
        return [
            tiling.summary(),
            f"tile: {knobs.tile_height} channels by {knobs.tile_width} vectors of {self.channels.lanes} channels",
            f"work item: {min(knobs.chunk * self.channels.block, self.channels.others)} channels by {knobs.columns} "
            f"columns, summed over {knobs.tiles} Winograd tiles at a time in {sum(self._private_bytes(knobs)) >> 10} KiB",
            f"partial filter gradients: {knobs.parts}",
        ]

    def _private_bytes(self, knobs: WinogradCorrelateKnobs) -> tuple[int, int, int]:
        """Of transformed inputs, outputs and filter."""
        tiling, block = self.tiling(knobs.outputs), self.channels.block
        each, wide = tiling.points * self.problem.total.size, knobs.tile_width * self.channels.lanes
        return (
            each * knobs.tiles * knobs.chunk * block * tiling.phases,
            each * knobs.tiles * wide,
            each * knobs.panel * block * wide,
        )
