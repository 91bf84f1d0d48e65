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

from convplan.codegen.ir.access import (
    UNSIGNED_ZERO,
    Access,
    Buffer,
    Home,
    Range,
    Step,
    Store,
    add_earlier,
    in_blocks,
    whole,
)
from convplan.codegen.ir.index import assign, ceil_div, index, minimum
from convplan.codegen.ir.program import IMAGES, Program, Stage, each_item
from convplan.codegen.ir.sizes import smaller, typical
from convplan.codegen.ir.statements import Addend, Contract, Loop, Map, Statement, Transform
from convplan.codegen.ir.views import packed, period
from convplan.layouts.checks import MAX_EXTENT
from convplan.solvers.common.blocking import stretched
from convplan.solvers.common.channels import ChannelIndex, Channels
from convplan.solvers.common.fetching import fetching_together, lines_of
from convplan.solvers.common.filter_home import FilterHome
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.tilings import Tiling


@dataclass(frozen=True, kw_only=True)
class WinogradGatherKnobs:
    tile_outputs: tuple[int, ...]  # the outputs of one Winograd tile along each axis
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
    """Returns (columns, blocks of source channels). The phases of the wide tensor count as more of its channels."""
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
        tiles = self.round_tiles = minimum(IMAGES, knobs.shared_images or MAX_EXTENT) * tiling.per_image
        round_tiles = smaller(self.problem.batch, knobs.shared_images or MAX_EXTENT) * tiling.per_image
        (item_tiles,) = stretched([round_tiles], [knobs.tiles], knobs.threads)
        self.groups = whole("group", self.channels.groups)
        self.tile_blocks, self.tiles = in_blocks("tile", tiles, item_tiles)
        self.channel_blocks, self.columns = in_blocks("column", columns, knobs.columns)
        self.chunks, self.blocks = in_blocks("block", blocks, knobs.chunk)

        column, self.result_phase = divmod(self.columns.variable, tiling.result_phases)
        self.block, self.source_phase = divmod(self.blocks.variable, tiling.source_phases)
        self.inner, summed = self.channels.in_block(self.block, solver.block, solver.atom.depth)
        slices = tiling.slices if knobs.pack_filter == "per item" else 1
        self.slices, self.points = in_blocks("point", tiling.points, tiling.points // slices)
        self.place = ChannelIndex(self.groups.variable, self.channels.in_column(column, self.tile), summed)
        self.reading = solver.read_inputs(
            tiling, self.tiles.variable, self.groups.variable, self.block, self.source_phase
        )
        self.input_items = [self.tile_blocks, self.groups, self.chunks] if knobs.shared_images else []
        self.input_home: Home = "shared" if knobs.shared_images else "private"
        self.filter_home = FilterHome(knobs.pack_filter, self.problem.constant_filter)
        panels = [self.groups, self.channel_blocks, self.chunks]
        self.filter_items = panels if self.filter_home.is_shared else []
        self.screened_items = panels if self.problem.reproducible else self.filter_items
        # The transform treats every channel alike, so an atom's neighbours can pass through it as more lanes.
        self.filter_lanes = whole("filter lane", self.tile.lane.count * solver.atom.depth)
        self.panel = [whole("inner", self.inner.variable.high + 1), self.tile.vector, self.filter_lanes]

    def program(self) -> Program:
        point = self.tiling.point
        tile = self.tile
        inputs, a = self._inputs()
        input_stages = []
        if self.input_items:  # shared inputs have a stage of their own
            input_stages, inputs = [each_item("transform_inputs", self.input_items, inputs)], []
        filter_stages, filter_copy, weights, b = self._filter()
        spans = [point, self.columns, self.tiles, tile.vector, tile.lane]
        sums = packed("transformed_outputs", self.problem.total, "private", spans, point)
        contract = self.contraction(a, b, self.store_over_chunks(sums), self.inner)
        item = self.item([*inputs, *filter_copy], weights, Loop([self.points], [contract]), sums)
        stage = each_item("winograd", [self.tile_blocks, self.groups, self.channel_blocks], item)
        stages = [*filter_stages, *self._fetching(b.buffer), *input_stages, stage]
        return self.problem.epilogue.around(Program(stages, self.knobs.shared_images or MAX_EXTENT))

    def _fetching(self, weights: Buffer) -> list[Stage]:
        knobs, tiles = self.knobs, typical(self.problem.batch * self.tiling.per_image)
        readers = min(knobs.threads, ceil_div(tiles, knobs.tiles))
        is_wanted = knobs.prefetch and weights.home == "prepared"
        if is_wanted and self.solver.costs.is_worth_fetching_together(weights.bytes, readers):
            return [fetching_together(weights, weights.bytes, knobs.threads)]
        return []

    def store_over_chunks(self, sums: Access) -> Store:
        """The store that adds each chunk's products to those of the chunks before."""
        return Store(sums) if self.chunks.count == 1 else Store(sums).after(add_earlier(sums, self.chunks))

    def summed(self, steps: Range) -> list[Range]:
        """The loops of one chunk's sum. They leave out the phases in which a point has no products."""
        once_or_never = whole("has products", self.tiling.has_products(self.source_phase, self.result_phase))
        return [self.blocks, once_or_never, steps]

    def contraction(self, a: Access, b: Access, store: Store, steps: Range) -> Contract:
        """The products of one point and chunk. `steps` go through a block."""
        point, ahead = self.tiling.point, 0
        if self.knobs.prefetch:  # the next column's panel or, if there is only one column, the next point's
            ahead = period(b, self.columns) or period(b, point)
        contract = Contract(self.tile, [self.tiles], self.columns, self.summed(steps), a, b, store, prefetch=ahead)
        # Another core may hold the next point's inputs.
        if self.knobs.shared_images and not self.solver.target.has_few_fill_buffers:
            following = a.given(point.variable, point.variable + 1)
            contract = replace(contract, meanwhile=[lines_of(following, [self.blocks, self.tiles, steps])])
        return contract

    @property
    def filter_memory(self) -> Home:
        """Where the transformed filter lies."""
        return self.filter_home.memory

    def item(self, before: list[Statement], weights: list[Statement], products: Loop, sums: Access) -> list[Statement]:
        """The body of a work item. `before` runs for each chunk, and `weights` and `products` for each slice."""
        chunk = [*before, Loop([self.slices], [*weights, products])]
        return [Loop([self.chunks], chunk), self.transform_outputs(sums)]

    def transform_inputs(self, to: Access) -> list[Statement]:
        return [self.transform_tiles(to, None, self.tiles)]

    def transform_tiles(self, to: Access, energy: Access | None, tiles: Range) -> Loop:
        one = self.solver.transform_inputs(self.tiling, self.transformed_next[0].variable, self.reading, to, energy)
        return Loop([self.blocks, tiles], [one])

    def screen_filter(self, source: Access) -> list[Statement]:
        """The statements that check the taps of one column and block before they are transformed. None by default."""
        return []

    def _inputs(self) -> tuple[list[Statement], Access]:
        """The statements that transform the inputs, and how to read the result."""
        solver = self.solver
        point = self.tiling.point
        spans = [*self.input_items, point, self.blocks, self.tiles, solver.channel]
        to = packed("transformed_inputs", solver.atom.a, self.input_home, spans, point, self.blocks)
        access = to.where(assign([(solver.channel.variable, self.inner.variable * solver.atom.depth)]))
        return self.transform_inputs(to), access

    def _filter(self) -> tuple[list[Stage], list[Statement], list[Statement], Access]:
        """The stage that transforms the filter, or else the statements per chunk and per slice; and how to read it."""
        home, items, lanes = self.filter_home, self.filter_items, self.filter_lanes
        atom = self.solver.atom
        spans = [*items, self.points, self.columns, self.blocks, *self.panel]
        to = packed("transformed_filter", atom.b, self.filter_memory, spans, self.points)
        access = to.where(assign([(lanes.variable, self.tile.lane.variable * atom.depth)]))

        is_sliced = self.slices.count != 1
        copies, source = self._filter_panel(kept=[self.columns, self.blocks] if is_sliced else [])
        mixings = self.tiling.mixings("taps")
        if is_sliced:
            mixings[0] = mixings[0]._replace(outputs=Range(mixings[0].outputs.variable, index(1), self.slices.variable))
        prefetches = not copies and self.solver.costs.is_worth_fetching(self.problem.filter)
        ahead = period(source, self.blocks) if prefetches else 0
        transform = Transform(mixings, lanes.variable, source, Store(self.tiling.by_axis(to)), atom.b, prefetch=ahead)
        transforms = Loop([self.inner, self.tile.vector], [transform])
        each, screen, stages = [self.columns, self.blocks], self.screen_filter(source), []
        if screen and self.problem.reproducible and not home.is_shared:  # every item must see every panel's flag
            stages = [each_item("screen_filter", self.screened_items, [Loop(each, [*copies, *screen])], "start")]
            screen = []
        if is_sliced:
            first = [*copies, *screen]
            return stages, [Loop(each, first)] if first else [], [Loop(each, [transforms])], access
        one_panel = [*copies, transforms, *screen]
        if not home.is_shared:
            return stages, [Loop(each, one_panel)], [], access
        # Each column is a work item of its own, which does nothing if it lies past the last one.
        local = whole("local column", self.knobs.columns)
        one_or_none = minimum(self.columns.count - local.variable, 1)
        column = Range(self.columns.variable, one_or_none, self.columns.start + local.variable)
        stage = home.stage("transform_filter", [*items, local], [Loop([column, self.blocks], one_panel)])
        return [stage], [], [], access

    def _filter_panel(self, kept: list[Range]) -> tuple[list[Map], Access]:
        """The taps of one column and block in terms of `panel`, and the copy that lines them up if they need one.

        The copies for all points of `kept` are held at once.
        """
        atom, lane = self.solver.atom, self.tile.lane
        member = whole("member", atom.depth)
        place = self.place._replace(other=self.place.other + member.variable)
        source, taps = self.taps_at(place), self.tiling.elements("taps")
        if atom.depth == 1 and not self.solver.scattered["taps"] and not self.problem.filter.zero_point:
            return [], source.given(lane.variable, self.filter_lanes.variable)
        spans = [*taps, *self.panel[:-1], lane, member]
        to = packed("filter_panel", atom.b, "private", [*kept, *spans])
        copy = self.channels.filter_copy(place, source, spans, to, prefetch=period(source, self.blocks))
        return [copy], packed("filter_panel", atom.b, "private", [*kept, *taps, *self.panel])

    def taps_at(self, place: ChannelIndex) -> Access:
        positions, guards = self.tiling.positions("taps", index(0), self.source_phase, self.result_phase)
        return self.channels.filter_at(self.problem.filter, place, *positions).guarded(*guards)

    def transform_outputs(self, sums: Access, addend: Addend | None = None) -> Loop:
        problem, channels, place, tiling = self.problem, self.channels, self.place, self.tiling
        positions, guards = tiling.positions("outputs", self.tiles.variable, result_phase=self.result_phase)
        to = channels.along_at(problem.destination, place, *positions).guarded(*guards)
        store = problem.epilogue.store(to, channels.exists(place), channels.flat(place))
        if problem.reproducible and addend:
            store = store.after(UNSIGNED_ZERO)
        if tiling.divisor > 1:
            store = store.after(Step("divide_exactly", numbers=(tiling.divisor,)))
        mixings, along = tiling.mixings("outputs", inverse=True), self.transformed_next[1]
        ahead = self.solver.ahead_in_scratch(sums, along.variable), self.solver.ahead_in_tensor(tiling, "outputs")
        lane = self.tile.lane.variable
        transform = Transform(mixings, lane, tiling.by_axis(sums), store, problem.total, None, *ahead)
        transform = replace(transform, result_factor=tiling.headroom, addend=addend)
        return Loop([self.columns, self.tiles, self.tile.vector], [transform])

    @property
    def transformed_next(self) -> tuple[Range, Range]:
        """The ranges along which the transforms of inputs and of outputs go on, and so prefetch their points."""
        return self.tiles, self.tiles
