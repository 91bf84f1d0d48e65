"""Reduces fwd and bwd to batch-reduce GEMMs, in which each result gathers its own sum:

    result[n, k, p] = sum over channels c and taps t of source[n, c, position(p, t)] * filter[k, c, t]

Each axis is cut into pieces, which are runs of pixels that use the same taps. One piece is one GEMM: its rows are
pixels, its lanes are result channels, and it sums over (c, t). A work item is a block of pixels by a block of channels.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.statements import MAX_ROWS
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import FLOAT32
from convplan.problem.contraction import Contraction
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import (
    boxes,
    count_bands,
    describe_block,
    even_size,
    even_sizes,
    has_row_table,
    shares,
)
from convplan.solvers.common.walks import window
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather_cost import GatherCost, source_footprint
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering
from convplan.solvers.knobs import require, require_block, require_choice, require_count, require_tile

_MAX_LINE_PIECES = 7  # the most pieces that are worth compiling one by one
_FEW_PIXELS, _FEW_TILES = 32, 6
_SHORT_SUM = 256  # terms
_MAX_PIECES = 1000  # the most pieces that are worth a loop in a work item


class Gather(CpuSolver[GatherKnobs]):
    name = "gather"
    knob_type: type[GatherKnobs] = GatherKnobs
    takes_prologue = True
    sum_knobs: tuple[str, ...] | None = ("lanes", "chunk", "skipped_axes")
    free_knobs: tuple[str, ...] = ("tile_width", "by_line", "block", "columns", "chunk", "pack_source", "skipped_axes")
    # What the variants of this solver change.
    lane_choices: tuple[str, ...] = ("channels", "groups", "sum")
    operands_type: type[GatherOperands] = GatherOperands
    lowering_type: type[GatherLowering] = GatherLowering
    cost_type: type[GatherCost] = GatherCost

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._operands = functools.cache(lambda lanes, width: self.operands_type(problem, self.costs, lanes, width))
        self._cost = functools.cache(self.cost_type)
        if problem.epilogue.batch_stats:  # those are summed tile by tile
            self.sum_knobs = None

    def candidates(self) -> Iterator[GatherKnobs]:
        for lanes in self._lane_options():
            operands = self._operands(lanes, 1)
            atom = operands.atom
            vectors = operands.channels.vectors
            rows = math.prod(operands.sizes)
            for height, width in self.costs.tiles(atom, vectors, lanes != "groups", rows, operands.spare_vectors):
                yield from self._schedules(self._operands(lanes, width), height, by_line=False)
                # Along the sum, nearly every product has a load, which is cheaper at a constant offset.
                if lanes == "sum" or self._lines_save_much(operands):
                    yield from self._schedules(self._operands(lanes, width), height, by_line=True)
            if lanes == "groups":
                height, width = self.costs.sliding_tile(atom, vectors, self.problem.axes[-1].taps)
                yield from self._schedules(self._operands(lanes, width), height, by_line=True)
                if len(operands.walks) == 1:  # an image is one line, so the tile slides either way
                    yield from self._schedules(self._operands(lanes, width), height, by_line=False)

    def check(self, knobs: GatherKnobs) -> None:
        require_choice("lanes", knobs.lanes, self.lane_choices)
        for name in ("pack_source", "filter_outside", "by_line", "prefetch", "bypass_cache"):
            require_choice(name, getattr(knobs, name), (False, True))
        require_tile(knobs, self._operands(knobs.lanes, 1).channels.vectors)
        operands = self._operands(knobs.lanes, knobs.tile_width)
        require_block(knobs.block, [MAX_ROWS, *operands.sizes[1:]], MAX_ROWS)
        require_count("columns", knobs.columns, operands.columns)
        require_count("chunk", knobs.chunk, operands.blocks)
        skippable_axes = len(operands.walks) if operands.can_skip_padding else 0
        require_count("skipped_axes", knobs.skipped_axes, skippable_axes, least=0)
        filter_modes = ["in place", "per item", "shared"] if operands.filter_in_place else ["per item", "shared"]
        require_choice("pack_filter", knobs.pack_filter, filter_modes)
        few_pieces = operands.pieces(knobs.skipped_axes)[-1] <= 4 * _MAX_LINE_PIECES
        require(few_pieces or not knobs.by_line, "a line has too many pieces; clear by_line")
        meets_padding = operands.meets_padding(knobs.skipped_axes)
        in_place = operands.source_in_place and not (meets_padding and operands.atom.depth > 1)
        require(knobs.pack_source or not self.problem.prologue, "this source is activated in a copy; set pack_source")
        require(knobs.pack_source or in_place, "this source cannot be read in place; set pack_source")

    def is_sensible(self, knobs: GatherKnobs) -> bool:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        pieces = operands.pieces(knobs.skipped_axes)
        rows = min(knobs.tile_height, knobs.block[-1] if knobs.by_line else math.prod(knobs.block))
        is_guarded = not knobs.pack_source and any(walk.may_be_padded for walk in operands.walks[knobs.skipped_axes :])
        saves_table = has_row_table(knobs.block) and self._lines_save_much(operands)
        lines_pay = pieces[-1] <= _MAX_LINE_PIECES and (knobs.lanes != "channels" or saves_table)
        return (
            rows <= operands.atom.tallest(self.target.registers, knobs.tile_width + operands.spare_vectors)
            and knobs.block[0] <= operands.sizes[0]
            and self._keeps_pixels_with_threads(operands, knobs.block, knobs.tile_height, knobs.threads)
            and math.prod(pieces) <= self._most_pieces
            and (not is_guarded or self._guards_pay(operands))
            and (lines_pay or not knobs.by_line)
            and (knobs.lanes != "groups" or knobs.chunk == operands.blocks)
        )

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        return self._cost(self._operands(knobs.lanes, knobs.tile_width)).estimate(knobs)

    def lower(self, knobs: GatherKnobs) -> Program:
        return self.lowering_type(self._operands(knobs.lanes, knobs.tile_width), knobs).program()

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        chunk = min(knobs.chunk * operands.block, operands.channels.others)
        source = window(operands.walks, knobs.block) * chunk * operands.atom.a.size
        panel = operands.panel_bytes * chunk
        pieces = math.prod(operands.pieces(knobs.skipped_axes))
        borders = " and borders, whose padding is skipped" if knobs.skipped_axes else ""
        if knobs.pack_filter == "in place":
            weights = "read in place"
        else:
            weights = f"repacked along the lanes, {knobs.pack_filter}"
        if operands.result_copy:
            result = f"{operands.result_copy} from a private block"
        elif knobs.bypass_cache:
            result = "streamed past the caches, which it would overflow"
        else:
            result = "stored from registers"
        return [
            operands.channels.describe_tile(operands.atom, knobs.tile_height, knobs.tile_width, "pixels"),
            f"work item: {describe_block(knobs.block)} images and pixels by {knobs.columns} columns of tiles, "
            f"{chunk} channels at a time, so {source >> 10} KiB of source and {panel >> 10} KiB of filter stay in L2",
            f"order: neighbouring items share their {'filter' if knobs.filter_outside else 'source'}, the larger",
            f"source: {'packed' if knobs.pack_source else 'read in place'}, in {pieces} pieces (phases{borders})",
            f"filter: {weights}",
            f"result: {result}",
        ]

    def _guards_pay(self, operands: GatherOperands) -> bool:
        """A sliding 1-D tile has few loads to guard. But in bwd they go against the prefetcher, so must hit L2."""
        is_near = not self.problem.is_backward or operands.source.bytes <= self.threads * self.target.l2
        return operands.lanes == "groups" and len(operands.walks) == 1 and is_near

    def _lines_save_much(self, operands: GatherOperands) -> bool:
        """Along channels, lines save only the table of rows, and lose the prefetching of the source."""
        problem = self.problem
        is_float32 = operands.atom.a == operands.source.element == FLOAT32
        is_short = operands.channels.others * problem.taps <= _SHORT_SUM
        has_lines = "by_line" in self.free_knobs and operands.lanes == "channels" and len(problem.axes) > 1
        return has_lines and is_float32 and is_short

    def _lane_options(self) -> list[str]:
        """The values of `lanes` to try. If a group's result channels do not fill a vector, other axes may do better."""
        channels = self._operands("channels", 1).channels
        options = ["channels"]
        if self.problem.groups > 1 and channels.along < self.lanes:
            options = ["groups"] if channels.is_depthwise else ["groups", "channels"]
        # Going backward, or in a plain layout, the filter lies along the sum. Repacking it does not pay for few pixels.
        pixels, summed = math.prod(self._operands("channels", 1).sizes), self.problem.filter.axes[1]
        if self.problem.is_backward:
            few_pixels = pixels <= _FEW_PIXELS
        else:
            few_pixels = pixels <= _FEW_PIXELS // 4 and (summed.block, summed.stride) == (1, 1)
        if (channels.along < self.lanes or few_pixels) and self.lanes <= 2 * channels.others:
            options.append("sum")
        return [lanes for lanes in options if lanes in self.lane_choices]

    def _schedules(self, operands: GatherOperands, height: int, by_line: bool) -> Iterator[GatherKnobs]:
        cycles = self.problem.products / operands.channels.lanes / operands.atom.depth / 2
        threads = self.costs.useful_threads(cycles, self._cost(operands).footprint)
        filters = self._filter_modes(operands)
        tile_bytes = operands.width * operands.channels.lanes * self.problem.destination.element.size
        stores_whole_lines = tile_bytes % CACHE_LINE == 0 and not operands.result_copy
        stream = stores_whole_lines and self.costs.is_worth_streaming(self.problem, operands.source)
        column_counts = even_sizes(operands.columns, [operands.columns / 2**i for i in range(4)] + [1])
        for block in _blocks(operands.sizes, threads, height):
            if not self._keeps_pixels_with_threads(operands, block, height, threads):
                continue
            for packs, skipped in self._source_modes(operands, block):
                if math.prod(block) > MAX_ROWS or (by_line and operands.pieces(skipped)[-1] > _MAX_LINE_PIECES):
                    continue
                chunks = self._chunks(operands, block, packs)
                for chunk, filter_mode, columns in itertools.product(chunks, filters, column_counts):
                    yield GatherKnobs(
                        lanes=operands.lanes,
                        tile_height=height,
                        tile_width=operands.width,
                        by_line=by_line,
                        block=block,
                        columns=columns,
                        chunk=chunk,
                        pack_source=packs,
                        skipped_axes=skipped,
                        pack_filter=filter_mode,
                        filter_outside=self.problem.filter.bytes > operands.source.bytes,
                        prefetch=filter_mode != "per item" and self.costs.comes_from_memory(self.problem.filter.bytes),
                        bypass_cache=stream,
                        threads=threads,
                    )

    def _keeps_pixels_with_threads(
        self, operands: GatherOperands, block: tuple[int, ...], height: int, threads: int
    ) -> bool:
        """Whether many threads each get rows of their own, if there are enough and the source outweighs the filter.

        They then read what they wrote in the layer before, which the estimate of one layer cannot see.
        """
        has_many_tiles = math.prod(operands.sizes) >= _FEW_TILES * height * threads
        is_wanted = threads > 2 and has_many_tiles and self.problem.filter.bytes <= operands.source.bytes
        if not is_wanted or 2 * count_bands(operands.sizes, block) > threads:
            return True
        # With too few rows no block does better, and one must remain.
        others = (other for other in _blocks(operands.sizes, threads, height) if math.prod(other) <= MAX_ROWS)
        return all(2 * count_bands(operands.sizes, other) <= threads for other in others)

    def _chunks(self, operands: GatherOperands, block: tuple[int, ...], packs: bool) -> list[int]:
        """The chunk sizes to try: the most blocks of channels that keep a source block and a filter panel in L2.

        If L2 is slow, also the most that keep the panel in L1. A reproducible layer of one tap has one chunk, since
        a model may hold its batch in the pixels.
        """
        if operands.lanes == "groups" or (self.problem.reproducible and self.problem.taps == 1):
            return [operands.blocks]
        footprint = source_footprint(operands, block, packs) + operands.panel_bytes * operands.channels.others
        per_block = footprint / operands.blocks
        in_l2 = even_size(operands.blocks, self.costs.l2_room // per_block)
        in_l1 = self.costs.l1_room // (operands.panel_bytes * operands.block)
        if self.target.has_slow_l2 and 1 <= in_l1 < in_l2:
            return [in_l2, even_size(operands.blocks, in_l1)]
        return [in_l2]

    def _source_modes(self, operands: GatherOperands, block: tuple[int, ...]) -> list[tuple[bool, int]]:
        """The pairs of (pack_source, skipped_axes) that are worth trying."""
        is_padded = any(walk.may_be_padded for walk in operands.walks)
        skipped = len(operands.walks) if is_padded else 0
        can_skip = operands.can_skip_padding and math.prod(operands.pieces(skipped)) <= self._most_pieces
        in_place = operands.source_in_place and (can_skip or not is_padded)
        worth_packing = (
            not in_place
            or operands.source_penalty > 0
            or source_footprint(operands, block, packed=False) > 1.5 * source_footprint(operands, block, packed=True)
        )
        modes = []
        if in_place:
            modes.append((False, skipped))
        if operands.source_in_place and is_padded and self._guards_pay(operands):
            modes.append((False, 0))
        if worth_packing and is_padded and can_skip:
            modes.append((True, skipped))
        if worth_packing or is_padded:
            modes.append((True, 0))
        return modes

    @property
    def _most_pieces(self) -> int:
        """The limit on pieces. It is higher if the kernel dwarfs the narrow tensor, and so mostly meets padding."""
        is_mostly_padding = any(axis.wide > 4 * axis.narrow * axis.stride for axis in self.problem.axes)
        return 64 * _MAX_PIECES if is_mostly_padding and self.problem.is_backward else _MAX_PIECES

    def _filter_modes(self, operands: GatherOperands) -> list[str]:
        if operands.filter_in_place and not operands.filter_penalty:
            return ["in place", "shared"] if self.target.has_slow_l2 else ["in place"]
        if self.problem.constant_filter:
            return ["shared"]
        modes = ["shared", "per item"]
        if operands.atom.b.size > self.problem.filter.element.size:
            modes = ["per item"]  # a widened copy of the whole filter would lose what the narrow type saves
        if operands.filter_in_place and math.prod(operands.sizes) <= _FEW_PIXELS:
            modes.append("in place")  # too few products to pay for a copy
        return modes


def _blocks(sizes: Sequence[int], threads: int, height: int) -> list[tuple[int, ...]]:
    """Blocks of whole tiles. If a thread's share is only a few tiles, also even blocks that end within one."""
    pixels = math.prod(sizes)
    found = list(boxes(sizes, shares(pixels, threads, 2 * height, MAX_ROWS // 4), height))
    if threads > 2 and pixels < _FEW_TILES * height * threads:
        found += boxes(sizes, shares(pixels, threads, height, 2 * _FEW_TILES * height))
    return list(dict.fromkeys(found))
