"""Winograd forward and backward-data: transform, one small matrix product for each point, transform back.

A work item takes a block of tiles through all three steps for a block of output channels. The transformed inputs and
the transformed filter are each either made by the item that uses them, and stay in its cache, or made once and shared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.index import assign, ceil_div, index, minimum, round_up, variable
from convplan.codegen.program import (
    IMAGES,
    MAX_ROWS,
    Access,
    Contract,
    Guard,
    Home,
    Loop,
    Map,
    Program,
    Range,
    Stage,
    Statement,
    Step,
    Store,
    Transform,
    block,
    each_item,
    whole,
)
from convplan.codegen.views import packed
from convplan.layouts.layout import MAX_EXTENT
from convplan.solvers import costs
from convplan.solvers.base import require_choice, require_count
from convplan.solvers.channels import Place, along
from convplan.solvers.costs import Estimate
from convplan.solvers.tilings import Tiling
from convplan.solvers.winograd import Winograd, at_points, point_range

_MAX_SHARED_BYTES = 16 << 20  # of transformed inputs
_MAX_PRIVATE_BYTES = 8 << 20


@dataclass(frozen=True)
class WinogradGatherKnobs:
    outputs: tuple[int, ...]  # of one Winograd tile, along each axis
    tile_height: int  # Winograd tiles in a register tile
    tile_width: int  # vectors in a register tile
    tiles: int  # Winograd tiles in a work item
    columns: int  # columns of register tiles in a work item
    chunk: int  # blocks of source channels summed at a time
    shared_images: int  # if not zero, inputs are transformed once for all items, this many images at a time
    filter: str  # transformed "per item" or once, "shared"
    threads: int


class WinogradGather(Winograd[WinogradGatherKnobs]):
    name, knob_type = "winograd_gather", WinogradGatherKnobs

    def declines(self) -> str | None:
        if self.problem.epilogue.batch_stats:
            return "its work items share images, so they cannot keep batch statistics"
        return "it does not compute filter gradients" if self.problem.result == "filter" else super().declines()

    def extents(self, tiling: Tiling, width: int) -> tuple[int, int]:
        """(columns, blocks of source channels), each with the phases of its tensor."""
        columns, blocks = ceil_div(self.channels.vectors, width), self.channels.blocks
        return (columns * tiling.phases, blocks) if tiling.backward else (columns, blocks * tiling.phases)

    def candidates(self) -> Iterator[WinogradGatherKnobs]:
        problem, channels = self.problem, self.channels
        for tiling, height, width in self.shapes():
            columns, blocks = self.extents(tiling, width)
            threads = self.costs.useful_threads(problem.products / channels.lanes / 4)
            modes = [(0, "shared")]
            if (images := min(problem.batch, self._shareable(tiling, blocks), ceil_div(96, tiling.per_image))) > 0:
                modes.append(
                    (costs.even_sizes(problem.batch, [images])[0], "shared" if problem.constant_filter else "per item")
                )
            for shared, filter_mode in modes:
                total = (shared or problem.batch) * tiling.per_image
                wishes = (
                    costs.shares(total, threads, 4 * height, 24 * height)
                    if shared
                    else costs.shares(total, threads, height, 12 * height)
                )
                sizes = costs.even_sizes(total, wishes)
                per_item = costs.even_sizes(
                    columns, [1, 2] if shared else [columns, columns / 2, columns / 4, columns / 8]
                )
                chunks = costs.even_sizes(blocks, [2, 4, 8] if shared else [8, 32])
                for tiles, count, chunk in itertools.product(sizes, per_item, chunks):
                    knobs = WinogradGatherKnobs(
                        tiling.sizes, height, width, tiles, count, chunk, shared, filter_mode, threads
                    )
                    if sum(self._private_bytes(knobs)) <= _MAX_PRIVATE_BYTES or (count, chunk) == (
                        per_item[-1],
                        chunks[0],
                    ):
                        yield knobs

    def check(self, knobs: WinogradGatherKnobs) -> None:
        tiling = self.check_shape(knobs)
        columns, blocks = self.extents(tiling, knobs.tile_width)
        require_count("tiles", knobs.tiles, MAX_ROWS)
        require_count("columns", knobs.columns, columns)
        require_count("chunk", knobs.chunk, blocks)
        require_count("shared_images", knobs.shared_images, self._shareable(tiling, blocks), 0)
        require_choice("filter", knobs.filter, ("per item", "shared"))

    def estimate(self, knobs: WinogradGatherKnobs) -> Estimate:
        problem, model, channels, tiling = self.problem, self.costs, self.channels, self.tiling(knobs.outputs)
        (columns, blocks), width, size = self.extents(tiling, knobs.tile_width), knobs.tile_width, problem.total.size
        rounds = ceil_div(problem.batch, knobs.shared_images or problem.batch)
        tiles = problem.batch * tiling.per_image
        per_round = ceil_div((knobs.shared_images or problem.batch) * tiling.per_image, knobs.tiles)
        tile_blocks, channel_blocks, chunks = (
            rounds * per_round,
            ceil_div(columns, knobs.columns),
            ceil_div(blocks, knobs.chunk),
        )
        summed = channels.others * blocks // channels.blocks
        step, ends = model.sweep(self.atom, ceil_div(tiles, tile_blocks), knobs.tile_height, width, True)
        sweeps = channels.groups * tile_blocks * tiling.points
        arithmetic = sweeps * (
            columns * (step * (summed + 0.3 * blocks) + ends * chunks) + channel_blocks * chunks * costs.CALL_CYCLES
        )

        readers = 1 if knobs.shared_images else channel_blocks
        input_vectors = channels.groups * tiles * blocks * ceil_div(channels.block, self.source_lanes)
        output_vectors, filter_vectors = (channels.groups * columns * width * n for n in (tiles, summed))
        inputs, outputs, weights = (
            vectors * lanes * tiling.points * size
            for vectors, lanes in (
                (input_vectors, self.source_lanes),
                (output_vectors, channels.lanes),
                (filter_vectors, channels.lanes),
            )
        )
        own_inputs, own_filter, own_outputs = self._private_bytes(knobs)
        shared_filter = weights * (knobs.filter == "shared")
        footprint = self.source.bytes + problem.destination.bytes + problem.filter.bytes + shared_filter
        copying = input_vectors * readers * self.transform_cycles(tiling, "inputs")
        copying += output_vectors * self.transform_cycles(tiling, "outputs")
        copying += 0.7 * model.fetch(self.source.bytes * readers + 1.5 * problem.destination.bytes, footprint)
        to_filter = filter_vectors * self.transform_cycles(tiling, "taps")
        if knobs.filter == "per item":
            copying += tile_blocks * (to_filter + 0.7 * model.fetch(problem.filter.bytes, footprint))
        elif not problem.constant_filter:
            copying += to_filter + model.fetch(2 * weights + problem.filter.bytes, footprint) + 2000 * knobs.threads
        # The first reading finds the filter cold, as it is in a whole network.
        traffic = model.fetch(shared_filter, MAX_EXTENT) + model.fetch(shared_filter * (tile_blocks - 1), shared_filter)
        if knobs.shared_images:
            traffic += model.fetch(inputs * channel_blocks, inputs / rounds)
            copying += model.fetch(inputs, inputs / rounds) + 4000 * knobs.threads * rounds
        own = own_inputs + own_filter + own_outputs
        spilled = min(max(own / model.l2_room - 0.8, 0), 1)
        own_traffic = (
            inputs * readers * (not knobs.shared_images)
            + outputs * (2 * chunks - 1)
            + weights * tile_blocks * (not shared_filter)
        )
        copying += spilled * model.fetch(own_traffic, own * knobs.threads)
        items = per_round * channel_blocks * channels.groups
        return Estimate(
            arithmetic * model.crowding(own),
            copying,
            traffic,
            rounds * round_up(items, knobs.threads if rounds > 1 else 1),
            knobs.threads,
        )

    def lower(self, knobs: WinogradGatherKnobs) -> Program:
        return _Lowering(self, knobs).program()

    def reasons(self, knobs: WinogradGatherKnobs) -> list[str]:
        inputs = f"once, {knobs.shared_images} images at a time" if knobs.shared_images else "per item"
        return [
            self.tiling(knobs.outputs).summary(),
            f"tile: {knobs.tile_height} Winograd tiles by {knobs.tile_width} vectors of {self.channels.lanes} channels",
            f"work item: {knobs.tiles} Winograd tiles by {knobs.columns} columns, in {sum(self._private_bytes(knobs)) >> 10} KiB",
            f"transforms: inputs {inputs}; filter {knobs.filter}",
        ]

    def _shareable(self, tiling: Tiling, blocks: int) -> int:
        """How many images' transformed inputs may be kept at once."""
        channels = self.channels.groups * blocks * self.channel_range.count.constant
        return _MAX_SHARED_BYTES // (tiling.per_image * tiling.points * channels * self.problem.total.size)

    def _private_bytes(self, knobs: WinogradGatherKnobs) -> tuple[int, int, int]:
        """Of transformed inputs, filter and outputs."""
        each = self.tiling(knobs.outputs).points * self.problem.total.size
        summed, wide = knobs.chunk * self.channels.block, knobs.columns * knobs.tile_width * self.channels.lanes
        return (
            each * knobs.tiles * summed,
            each * summed * wide * (knobs.filter == "per item"),
            each * knobs.tiles * wide,
        )


class _Lowering:
    def __init__(self, solver: WinogradGather, knobs: WinogradGatherKnobs) -> None:
        self.solver, self.knobs, self.problem, self.channels = solver, knobs, solver.problem, solver.channels
        channels, tiling = solver.channels, solver.tiling(knobs.outputs)
        self.tiling, self.point = tiling, point_range(tiling)
        self.tile = channels.tile(solver.atom, knobs.tile_height, knobs.tile_width)
        columns, blocks = solver.extents(tiling, knobs.tile_width)
        images = minimum(IMAGES, knobs.shared_images or MAX_EXTENT)
        self.tile_blocks = whole("tile block", (images * tiling.per_image + (knobs.tiles - 1)) // knobs.tiles)
        self.groups, self.channel_blocks = (
            whole("group", channels.groups),
            whole("channel block", ceil_div(columns, knobs.columns)),
        )
        self.chunks = whole("chunk", ceil_div(blocks, knobs.chunk))
        self.tiles = block("tile", images * tiling.per_image, knobs.tiles, self.tile_blocks.variable)
        self.columns = block("column", columns, knobs.columns, self.channel_blocks.variable)
        self.blocks = block("block", blocks, knobs.chunk, self.chunks.variable)
        # The phases of the wide tensor count as more of its channels.
        column, out_phase = divmod(self.columns.variable, tiling.phases if tiling.backward else 1)
        self.block, in_phase = divmod(self.blocks.variable, 1 if tiling.backward else tiling.phases)
        self.phase = out_phase + in_phase
        self.inner = Range(
            variable("inner", channels.block), minimum(channels.block, channels.others - self.block * channels.block)
        )
        other = self.block * channels.block + self.inner.variable
        self.place = Place(self.groups.variable, along(Range(column, index(1)), self.tile), other)

    def program(self) -> Program:
        tile, total = self.tile, self.problem.total
        (input_stages, inputs, a), (filter_stages, weights, b) = self._inputs(), self._filter()
        sums = packed(
            "transformed_outputs",
            total,
            "private",
            [self.point, self.columns, self.tiles, tile.vector, tile.lane],
            self.point,
        )
        so_far = [Step("add", sums.guarded(Guard(self.chunks.variable - 1, self.chunks.count)))] * (
            self.chunks.count != 1
        )
        contract = Contract(
            tile, [self.tiles], self.columns, [self.blocks, self.inner], a, b, Store(sums).after(*so_far)
        )
        chunks = Loop([self.chunks], [*inputs, *weights, Loop([self.point], [contract])])
        items = [self.tile_blocks, self.groups, self.channel_blocks]
        stage = each_item("winograd", items, [chunks, self._outputs(sums)])
        program = Program([*filter_stages, *input_stages, stage], self.knobs.shared_images or MAX_EXTENT)
        return self.problem.epilogue.around(program)

    def _inputs(self) -> tuple[list[Stage], list[Statement], Access]:
        shared, solver = self.knobs.shared_images > 0, self.solver
        outer = [self.tile_blocks, self.groups, self.chunks] * shared
        spans = [*outer, self.point, self.blocks, self.tiles, solver.channel_range]
        to = packed(
            "transformed_inputs", self.problem.total, "shared" if shared else "private", spans, self.point, self.blocks
        )
        transform = solver.transform_inputs(
            self.tiling,
            self.groups.variable,
            self.tiles,
            self.blocks,
            self.phase * (not self.tiling.backward),
            self.block,
            to,
        )
        access = to.where(assign([(solver.channel_range.variable, self.inner.variable)]))
        return (
            ([each_item("transform_inputs", outer, [transform])], [], access) if shared else ([], [transform], access)
        )

    def _filter(self) -> tuple[list[Stage], list[Statement], Access]:
        problem, channels, tile, shared = self.problem, self.channels, self.tile, self.knobs.filter == "shared"
        inner = Range(self.inner.variable, index(channels.block))
        outer = [self.groups, self.channel_blocks, self.chunks] * shared
        home: Home = "private" if not shared else "prepared" if problem.constant_filter else "shared"
        spans = [*outer, self.point, self.columns, self.blocks, inner, tile.vector, tile.lane]
        to = packed("transformed_filter", problem.total, home, spans, self.point)
        positions, guards = self.tiling.positions("taps", index(0), self.phase)
        source = channels.filter_at(problem.filter, self.place, *positions).guarded(*guards)
        mixings, copies = self.tiling.mixings("taps"), []
        if self.solver.scattered["taps"]:
            spans = [*(mixing.inputs for mixing in mixings), inner, tile.vector, tile.lane]
            panel = packed("filter_panel", problem.total, "private", spans)
            copies = [Map(spans, source.guarded(Guard(self.place.other, channels.others)), Store(panel), problem.total)]
            source = panel
        transform = Transform(mixings, tile.lane.variable, source, Store(at_points(self.tiling, to)), problem.total)
        body: list[Statement] = [*copies, Loop([self.inner, tile.vector], [transform])]
        if not shared:
            return [], [Loop([self.columns, self.blocks], body)], to
        local = whole("local column", self.knobs.columns)
        column = Range(
            self.columns.variable, minimum(self.columns.count - local.variable, 1), self.columns.start + local.variable
        )
        when = "bind" if problem.constant_filter else "start"
        return [each_item("transform_filter", [*outer, local], [Loop([column, self.blocks], body)], when)], [], to

    def _outputs(self, sums: Access) -> Loop:
        problem, channels, place = self.problem, self.channels, self.place
        positions, guards = self.tiling.positions("outputs", self.tiles.variable, self.phase * self.tiling.backward)
        to = channels.along_at(problem.destination, place, *positions).guarded(*guards)
        store = problem.epilogue.store(to, channels.exists(place), channels.flat(place), positions[0])
        mixings = self.tiling.mixings("outputs", inverse=True)
        transform = Transform(mixings, self.tile.lane.variable, at_points(self.tiling, sums), store, problem.total)
        return Loop([self.columns, self.tiles, self.tile.vector], [transform])
