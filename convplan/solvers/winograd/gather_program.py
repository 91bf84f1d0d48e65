"""The loop nest of the winograd_gather solver.

for each work item (tiles, group, columns):
    for each chunk of source channels:
        transform the inputs, unless they are shared
        for each slice of the points:        which keeps the transformed filter in cache
            transform the filter, unless it is shared
            for each point: contract
    transform the outputs, and finish them
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from convplan.codegen.index import assign, ceil_div, index, minimum
from convplan.codegen.program import (
    IMAGES,
    Access,
    Contract,
    Guard,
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
from convplan.codegen.sizes import smaller
from convplan.codegen.views import packed, period
from convplan.layouts.checks import MAX_EXTENT
from convplan.solvers.common.blocking import stretched
from convplan.solvers.common.channels import Channels, Place
from convplan.solvers.common.fetching import lines_of
from convplan.solvers.common.filter_home import FilterHome
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.tilings import Tiling


@dataclass(frozen=True, kw_only=True)
class WinogradGatherKnobs:
    tile_outputs: tuple[int, ...]  # of one Winograd tile, along each axis
    tile_height: int  # Winograd tiles in a register tile
    tile_width: int  # vectors in a register tile
    tiles: int  # Winograd tiles in a work item
    columns: int  # columns of register tiles in a work item
    chunk: int  # blocks of source channels summed at a time
    shared_images: int  # if not zero, inputs are transformed once for all items, this many images at a time
    pack_filter: str  # transformed "per item" or once, "shared"
    prefetch: bool  # the filter's next panel is fetched while this one is in use
    threads: int


def extents(channels: Channels, tiling: Tiling, width: int) -> tuple[int, int]:
    """(columns, blocks of source channels). The phases of the wide tensor count as more of its channels."""
    return ceil_div(channels.vectors, width) * tiling.result_phases, channels.blocks * tiling.source_phases


class WinogradGatherLowering:
    def __init__(self, solver: Winograd[Any], knobs: WinogradGatherKnobs) -> None:
        self.solver = solver
        self.knobs = knobs
        self.problem = solver.problem
        self.channels = solver.channels
        self.tiling = tiling = solver.tiling(knobs.tile_outputs)
        self.tile = self.channels.tile(solver.atom, knobs.tile_height, knobs.tile_width)
        columns, blocks = extents(self.channels, tiling, knobs.tile_width)
        tiles = minimum(IMAGES, knobs.shared_images or MAX_EXTENT) * tiling.per_image
        round_tiles = smaller(self.problem.batch, knobs.shared_images or MAX_EXTENT) * tiling.per_image
        (item_tiles,) = stretched([round_tiles], [knobs.tiles], knobs.threads)
        self.tile_blocks = whole("tile block", ceil_div(tiles, item_tiles))
        self.groups = whole("group", self.channels.groups)
        self.channel_blocks = whole("channel block", ceil_div(columns, knobs.columns))
        self.chunks = whole("chunk", ceil_div(blocks, knobs.chunk))
        self.tiles = block("tile", tiles, item_tiles, self.tile_blocks.variable)
        self.columns = block("column", columns, knobs.columns, self.channel_blocks.variable)
        self.blocks = block("block", blocks, knobs.chunk, self.chunks.variable)

        column, self.result_phase = divmod(self.columns.variable, tiling.result_phases)
        self.block, self.source_phase = divmod(self.blocks.variable, tiling.source_phases)
        self.inner, summed = self.channels.in_block(self.block, solver.block, solver.atom.depth)
        slices = tiling.slices if knobs.pack_filter == "per item" else 1
        self.slices = whole("slice", slices)
        self.points = block("point", tiling.points, tiling.points // slices, self.slices.variable)
        self.place = Place(self.groups.variable, self.channels.in_column(column, self.tile), summed)

    def program(self) -> Program:
        point = self.tiling.point
        tile = self.tile
        input_stages, inputs, a = self._inputs()
        filter_stages, filter_copy, weights, b = self._filter()
        spans = [point, self.columns, self.tiles, tile.vector, tile.lane]
        sums = packed("transformed_outputs", self.problem.total, "private", spans, point)
        store = Store(sums)
        if self.chunks.count != 1:
            after_first_chunk = Guard(self.chunks.variable - 1, self.chunks.count)
            store = store.after(Step("add", sums.guarded(after_first_chunk)))
        ahead = 0
        if self.knobs.prefetch:  # the next column's panel or, if there is only one column, the next point's
            ahead = period(b, self.columns) or period(b, point)
        once_or_never = whole("has products", self.tiling.has_products(self.source_phase, self.result_phase))
        summed = [self.blocks, once_or_never, self.inner]
        contract = Contract(tile, [self.tiles], self.columns, summed, a, b, store, prefetch=ahead)
        # Another core may hold the next point's inputs.
        if self.knobs.shared_images and not self.solver.target.has_few_fill_buffers:
            following = a.given(point.variable, point.variable + 1)
            contract = replace(contract, meanwhile=[lines_of(following, [self.blocks, self.tiles, self.inner])])
        products = Loop([self.slices], [*weights, Loop([self.points], [contract])])
        item = [Loop([self.chunks], [*inputs, *filter_copy, products]), self._outputs(sums)]
        stage = each_item("winograd", [self.tile_blocks, self.groups, self.channel_blocks], item)
        program = Program([*filter_stages, *input_stages, stage], self.knobs.shared_images or MAX_EXTENT)
        return self.problem.epilogue.around(program)

    def _inputs(self) -> tuple[list[Stage], list[Statement], Access]:
        """The stage or the statement that transforms them, and how to read the result."""
        solver = self.solver
        point = self.tiling.point
        shared = self.knobs.shared_images > 0
        items = [self.tile_blocks, self.groups, self.chunks] if shared else []
        spans = [*items, point, self.blocks, self.tiles, solver.channel]
        to = packed("transformed_inputs", solver.atom.a, "shared" if shared else "private", spans, point, self.blocks)
        one = solver.transform_inputs(
            self.tiling, self.tiles.variable, self.groups.variable, self.block, self.source_phase, to
        )
        transform = Loop([self.blocks, self.tiles], [one])
        access = to.where(assign([(solver.channel.variable, self.inner.variable * solver.atom.depth)]))
        if shared:
            return [each_item("transform_inputs", items, [transform])], [], access
        return [], [transform], access

    def _filter(self) -> tuple[list[Stage], list[Statement], list[Statement], Access]:
        """The stage that transforms it, or else the statements for a chunk and for a slice; and how to read it."""
        home = FilterHome(self.knobs.pack_filter, self.problem.constant_filter)
        items = [self.groups, self.channel_blocks, self.chunks] if home.is_shared else []
        atom = self.solver.atom
        # The transform treats every channel alike, so an atom's neighbours can pass through it as more lanes.
        lanes = whole("filter lane", self.tile.lane.count * atom.depth)
        panel = [whole("inner", self.inner.variable.high + 1), self.tile.vector, lanes]
        spans = [*items, self.points, self.columns, self.blocks, *panel]
        to = packed("transformed_filter", atom.b, home.memory, spans, self.points)
        access = to.where(assign([(lanes.variable, self.tile.lane.variable * atom.depth)]))

        is_sliced = self.slices.count != 1
        copies, source = self._filter_panel(panel, kept=[self.columns, self.blocks] if is_sliced else [])
        mixings = self.tiling.mixings("taps")
        if is_sliced:
            mixings[0] = mixings[0]._replace(outputs=Range(mixings[0].outputs.variable, index(1), self.slices.variable))
        ahead = (
            0 if copies or not self.solver.costs.is_worth_fetching(self.problem.filter) else period(source, self.blocks)
        )
        transform = Transform(mixings, lanes.variable, source, Store(self.tiling.by_axis(to)), atom.b, prefetch=ahead)
        transforms = Loop([self.inner, self.tile.vector], [transform])
        if is_sliced:
            each = [self.columns, self.blocks]
            return [], [Loop(each, copies)] if copies else [], [Loop(each, [transforms])], access
        if not home.is_shared:
            return [], [], [Loop([self.columns, self.blocks], [*copies, transforms])], access
        # Each column is a work item of its own, which does nothing if it lies past the last one.
        local = whole("local column", self.knobs.columns)
        one_or_none = minimum(self.columns.count - local.variable, 1)
        column = Range(self.columns.variable, one_or_none, self.columns.start + local.variable)
        stage = home.stage("transform_filter", [*items, local], [Loop([column, self.blocks], [*copies, transforms])])
        return [stage], [], [], access

    def _filter_panel(self, panel: list[Range], kept: list[Range]) -> tuple[list[Map], Access]:
        """The taps of one column and block in terms of `panel`, and the copy that lines them up if they need one.

        The copies for all points of `kept` are held at once.
        """
        channels = self.channels
        weights = self.problem.filter
        atom = self.solver.atom
        lane = self.tile.lane
        member = whole("member", atom.depth)
        place = self.place._replace(other=self.place.other + member.variable)
        positions, guards = self.tiling.positions("taps", index(0), self.source_phase, self.result_phase)
        source = channels.filter_at(weights, place, *positions).guarded(*guards)
        if atom.depth == 1 and not self.solver.scattered["taps"] and not weights.zero_point:
            return [], source.where(assign([(lane.variable, panel[-1].variable)]))
        taps = [mixing.inputs for mixing in self.tiling.mixings("taps")]
        spans = [*taps, *panel[:-1], lane, member]
        to = packed("filter_panel", atom.b, "private", [*kept, *spans])
        copy = channels.filter_copy(place, source, spans, to, prefetch=period(source, self.blocks))
        return [copy], packed("filter_panel", atom.b, "private", [*kept, *taps, *panel])

    def _outputs(self, sums: Access) -> Loop:
        problem, channels, place, tiling = self.problem, self.channels, self.place, self.tiling
        positions, guards = tiling.positions("outputs", self.tiles.variable, result_phase=self.result_phase)
        to = channels.along_at(problem.destination, place, *positions).guarded(*guards)
        store = problem.epilogue.store(to, channels.exists(place), channels.flat(place))
        if tiling.divisor > 1:
            store = store.after(Step("divide_exactly", numbers=(tiling.divisor,)))
        mixings = tiling.mixings("outputs", inverse=True)
        ahead = self.solver.ahead_in_scratch(sums, self.tiles.variable), self.solver.ahead_in_tensor(tiling, "outputs")
        lane = self.tile.lane.variable
        transform = Transform(mixings, lane, tiling.by_axis(sums), store, problem.total, None, *ahead)
        return Loop([self.columns, self.tiles, self.tile.vector], [transform])
