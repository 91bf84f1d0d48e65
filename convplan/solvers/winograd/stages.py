"""The winograd_gather solver in three stages, for layers that have few tiles for each thread:

    transform the inputs            a work item is a few tiles and a chunk of channels
    multiply                        a work item is a few points, with many tiles and columns
    transform the outputs           a work item is a few tiles and some columns

Threads that divide the points repeat no transform, and each reads only its own part of the filter. In return, the
transformed tiles pass from core to core.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from convplan.codegen.ir.access import Access, Range, Store, block, whole
from convplan.codegen.ir.index import assign, ceil_div, index, minimum
from convplan.codegen.ir.program import Program, Stage, each_item
from convplan.codegen.ir.statements import MAX_ROWS, Contract, Either, Loop, Map, Statement
from convplan.codegen.ir.views import packed, period
from convplan.solvers.common.blocking import MAX_FILTER_BYTES, even_size, even_sizes
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require, require_count
from convplan.solvers.winograd.gather import WinogradGather
from convplan.solvers.winograd.gather_cost import WinogradGatherCost
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, extents
from convplan.solvers.winograd.routing import set_word, word
from convplan.solvers.winograd.screened_gather import ScreenedGatherLowering
from convplan.solvers.winograd.tilings import Tiling

_MOST_TILES_FOR_EACH_THREAD = 40  # with more, winograd_gather's items read the filter seldom enough
_ITEMS_PER_THREAD = 4  # so that the threads end together


@dataclass(frozen=True, kw_only=True)
class WinogradStagesKnobs(WinogradGatherKnobs):
    multiplied_tiles: int  # Winograd tiles in a work item of the products. `tiles` counts those of the transforms


class _Lowering(ScreenedGatherLowering):
    knobs: WinogradStagesKnobs

    def program(self) -> Program:
        point, tile, total = self.tiling.point, self.tile, self.problem.total
        all_tiles = Range(self.tiles.variable, self.round_tiles)
        spans = [self.groups, point, all_tiles, self.chunks, self.blocks, self.solver.channel]
        inputs = packed("transformed_inputs", self.solver.atom.a, "shared", spans, point, all_tiles)
        spans = [self.groups, point, all_tiles, self.channel_blocks, self.columns, tile.vector, tile.lane]
        sums = packed("transformed_outputs", total, "shared", spans, point, all_tiles)

        has_points = word("has_points")
        direct, addend = self.direct_products(has_points)
        finish: list[Statement] = [
            set_word(has_points, 1),
            set_word(addend.has_values, 0),
            Loop([self.chunks], [self.decide(), direct]),
            self.transform_outputs(sums, addend),
        ]
        filter_stages, _, _, weights = self._filter()
        stages = [
            *filter_stages,
            each_item("transform_inputs", self.input_items, self.transform_inputs(inputs)),
            self._products(inputs, weights, sums),
            each_item("transform_outputs", [self.tile_blocks, self.groups, self.channel_blocks], finish),
        ]
        return self.problem.epilogue.around(Program(stages, self.knobs.shared_images))

    def _products(self, inputs: Access, b: Access, sums: Access) -> Stage:
        point, tile = self.tiling.point, self.tile
        runs = whole("run of tiles", ceil_div(self.round_tiles, self.knobs.multiplied_tiles))
        tiles = block("tile", self.round_tiles, self.knobs.multiplied_tiles, runs.variable)
        a = inputs.where(assign([(self.solver.channel.variable, self.inner.variable)]))
        ahead = (period(b, self.columns) or period(b, self.chunks)) if self.knobs.prefetch else 0
        summed, store = self.summed(self.inner), self.store_over_chunks(sums)
        contract = Contract(tile, [tiles], self.columns, summed, a, b, store, prefetch=ahead)
        # An unsafe part of the filter is left to the direct kernel, for all tiles.
        in_first_chunk = whole("in first chunk", 1 - minimum(self.chunks.variable, 1))
        clear = Map([self.columns, tiles, tile.vector, tile.lane], None, Store(sums), self.problem.total)
        chunk = Either(self.vetoes, self.veto, index(0), [contract], [Loop([in_first_chunk], [clear])])
        return each_item("multiply", [self.groups, point, self.channel_blocks, runs], [Loop([self.chunks], [chunk])])

    @property
    def most_unsafe(self) -> Fraction:
        """The products take tiles of many blocks at once, so no block can leave them all to the direct kernel."""
        return Fraction(1)

    @property
    def transformed_next(self) -> tuple[Range, Range]:
        return self.blocks, self.columns


class _Cost(WinogradGatherCost):
    knobs: WinogradStagesKnobs

    def estimate(self) -> Estimate:
        knobs, model, factors = self.knobs, self.model, self.factors
        transform_items = self.tile_blocks * self.solver.channels.groups * min(self.chunks, self.channel_blocks)
        passed = self.input_bytes + self.output_bytes
        passing = factors.winograd_passed * model.fetch(passed, self.footprint + passed / self.rounds)
        transforms = model.estimate(0, self._activation_transforms() + passing, 0, transform_items, knobs.threads)
        copying = transforms.cycles * knobs.threads + self._filter_transforms()
        copying += (2 * self.rounds + (not self.problem.constant_filter)) * model.barrier(knobs.threads)

        # The arithmetic and the filter's traffic follow the tiles of the products.
        products = WinogradGatherCost(self.solver, replace(knobs, tiles=knobs.multiplied_tiles))
        traffic = products.shared_filter_traffic()
        items = products.items() * self.tiling.points
        whole_rounds = ceil_div(items, knobs.threads) * knobs.threads  # the other stages do not wait with these items
        return model.estimate(products.arithmetic(), copying * items / whole_rounds, traffic, items, knobs.threads)


class WinogradStages(WinogradGather):
    name = "winograd_stages"
    free_knobs = ()
    knob_type = WinogradStagesKnobs

    @property
    def family(self) -> str:
        return WinogradGather.name

    def limitation(self) -> str | None:
        return super().limitation() or (None if self.is_screened else "it takes only floats whose tiles are screened")

    def candidates(self) -> Iterator[WinogradStagesKnobs]:
        threads, batch = self.useful_threads, self.problem.batch
        for tiling, height, width in self.shapes():
            has_few_tiles = batch * tiling.per_image <= _MOST_TILES_FOR_EACH_THREAD * threads
            if threads > 1 and has_few_tiles and (most := self._shareable(tiling)):
                yield from self._staged(tiling, height, width, even_size(batch, most))

    def why_no_candidates(self) -> str:
        return "there are enough tiles for each thread"

    def check(self, knobs: WinogradStagesKnobs) -> None:  # type: ignore[override]
        super().check(knobs)
        require(knobs.shared_images > 0, "the stages share their transformed tiles; set shared_images to 1 or more")
        require(knobs.pack_filter == "shared", "the filter is transformed once for all items; set pack_filter='shared'")
        require_count("multiplied_tiles", knobs.multiplied_tiles, MAX_ROWS)

    def estimate(self, knobs: WinogradStagesKnobs) -> Estimate:  # type: ignore[override]
        return _Cost(self, knobs).estimate()

    def lower(self, knobs: WinogradStagesKnobs) -> Program:  # type: ignore[override]
        return _Lowering(self, knobs).program()

    def reasons(self, knobs: WinogradStagesKnobs) -> list[str]:  # type: ignore[override]
        tiling = self.tiling(knobs.tile_outputs)
        return [
            tiling.summary(),
            self.channels.describe_tile(self.atom, knobs.tile_height, knobs.tile_width, "Winograd tiles"),
            f"work items: {knobs.tiles} Winograd tiles in the transforms, and in the products one point of "
            f"{knobs.multiplied_tiles} tiles by {knobs.columns} columns",
            *self.screening(tiling),
        ]

    def _staged(self, tiling: Tiling, height: int, width: int, images: int) -> Iterator[WinogradStagesKnobs]:
        columns, blocks = extents(self.channels, tiling, width)
        tiles, groups = images * tiling.per_image, self.channels.groups
        wanted = ceil_div(_ITEMS_PER_THREAD * self.useful_threads, groups)
        if self.transformed_filter_bytes(tiling, width) > MAX_FILTER_BYTES:
            return
        column_counts = even_sizes(columns, [columns / n for n in (1, 2, 4, 8)])
        for per_item, chunk in itertools.product(column_counts, even_sizes(blocks, [4, 8, 16])):
            if not self.passes_ordinary_data(tiling, chunk * self.block):
                continue
            channel_blocks = ceil_div(columns, per_item)
            runs = ceil_div(wanted, tiling.points * channel_blocks)
            yield WinogradStagesKnobs(
                tile_outputs=tiling.sizes,
                tile_height=height,
                tile_width=width,
                tiles=max(tiles * min(channel_blocks, ceil_div(blocks, chunk)) // wanted, 1),
                multiplied_tiles=even_size(tiles, min(max(tiles / runs, 2 * height), 16 * height)),
                columns=per_item,
                chunk=chunk,
                shared_images=images,
                pack_filter="shared",
                prefetch=True,
                threads=self.useful_threads,
            )
