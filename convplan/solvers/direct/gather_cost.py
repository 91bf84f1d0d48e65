"""Estimates for the gather solver."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from convplan.codegen.cpu.rows import shortest_tile
from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import ceil_div
from convplan.problem.contraction import Axis
from convplan.solvers.common.blocking import count_blocks, has_row_table
from convplan.solvers.common.walks import Walk, window
from convplan.solvers.cost.cpu import extra_streams, splits_lines
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands


def source_footprint(operands: GatherOperands, block: Sequence[int], packed: bool) -> int:
    """How much of L2 a block of the source takes, with all the channels that are summed."""
    pixels = window(operands.walks, block)
    channels = operands.channels.others
    if packed or operands.lanes == "groups":
        return pixels * channels * operands.atom.a.size
    last = operands.walks[-1]
    skipped_over = last.span(block[-1]) / last.window(block[-1])  # a stride leaves cache sets unused
    return operands.costs.resident(operands.source, channels, int(pixels * min(skipped_over, 2)))


class ItemSizes:
    """How a plan cuts the work into items, and the bytes that one of them touches."""

    def __init__(self, operands: GatherOperands, knobs: GatherKnobs, pixels: int, source_in_l2: int) -> None:
        """An item reads `pixels` of the source. They take `source_in_l2` bytes of L2, with the sets that they waste."""
        channels, problem = operands.channels, operands.problem
        self.pixel_blocks = count_blocks(operands.sizes, knobs.block)
        self.channel_blocks = ceil_div(operands.columns, knobs.columns)
        self.total = channels.groups * self.pixel_blocks * self.channel_blocks
        whole = channels.groups * math.prod(operands.sizes) * operands.columns
        self.largest = math.prod(map(min, knobs.block, operands.sizes)) * knobs.columns * self.total / whole
        self.chunks = ceil_div(operands.blocks, knobs.chunk)
        self.source_elements = pixels * channels.others
        if channels.across_groups:
            self.source_elements *= min(knobs.columns * operands.width * channels.lanes, channels.along)
        self.source_bytes = self.source_elements * operands.source.element.size
        self.source_in_l2 = source_in_l2
        self.filter_bytes = problem.filter.bytes / channels.groups / self.channel_blocks
        self.result_bytes = problem.destination.bytes / self.total


class GatherCost:
    def __init__(self, operands: GatherOperands) -> None:
        self.operands = operands
        self.model = operands.costs
        if not operands.atom.sums_across_lanes:
            self.model = self.model.on_vectors(operands.channels.lanes * operands.problem.total.size)
        self.factors = operands.costs.factors
        self.problem = problem = operands.problem
        self.tile_channels = operands.width * operands.channels.lanes
        self.result = problem.destination
        self.footprint = operands.source.bytes + problem.filter.bytes + self.result.bytes
        self._sweeps = functools.cache(self._count_sweeps)
        self._source_sizes = functools.cache(self._measure_source)

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        items = ItemSizes(self.operands, knobs, *self._source_sizes(knobs.block, knobs.pack_source))
        source_traffic = self._source_traffic(knobs, items)
        filter_traffic = self._filter_traffic(knobs, items)
        traffic = filter_traffic + self._result_traffic(knobs, items)
        copying = 0.0
        if knobs.pack_source:  # the copy waits for its loads, so no arithmetic hides them
            copying += self._source_packing(items) + source_traffic
        else:
            traffic += source_traffic
            if knobs.by_line and self.problem.is_backward:  # its taps go down the rows, against the prefetcher
                rows = math.prod(axis.taps for axis in self.problem.axes[-2:-1])
                copying += self.factors.gather_line_backward * (rows - 1) * source_traffic
        copying += self._filter_packing(knobs, items, filter_traffic) + self.model.plain_filter_wait(self.problem)
        if self.operands.result_copy:
            copying += self.model.copy(self.result.elements, self.operands.channels.lanes, self.operands.result_copy)
            if items.result_bytes > self.model.l2_room / 2:  # the private block does not stay in L2
                copying += self.model.fetch(self.result.bytes, self.footprint)
        if self.problem.constant_filter:
            copying += self.model.cold_filter_wait(self.problem.filter.bytes, self.operands.filter_readers(knobs))
        estimate = self.model.estimate(self._arithmetic(knobs, items), copying, traffic, items.total, knobs.threads)
        return estimate._replace(largest=items.largest)

    def _measure_source(self, block: tuple[int, ...], packed: bool) -> tuple[int, int]:
        """What a block reads of one group of the source: (pixels, bytes of L2)."""
        return window(self.operands.walks, block), source_footprint(self.operands, block, packed)

    def _source_traffic(self, knobs: GatherKnobs, items: ItemSizes) -> float:
        model = self.model
        traffic = model.fetch(items.source_bytes * items.total, self.footprint)
        traffic *= 1 + self.factors.gather_run / math.prod(knobs.block)
        if self.operands.channels.across_groups:
            columns_at_once = knobs.columns if knobs.pack_source else 1
            traffic *= model.waste(self.tile_channels * columns_at_once, self.operands.source)
            traffic *= model.across_groups(self.tile_channels * columns_at_once, self.operands.source)
        elif not knobs.filter_outside and items.source_in_l2 + items.filter_bytes + items.result_bytes <= model.l2_room:
            traffic /= (1 + items.channel_blocks) / 2  # the next item often finds it in cache
        return traffic

    def _filter_traffic(self, knobs: GatherKnobs, items: ItemSizes) -> float:
        """Cycles to read the filter: once by each thread if it stays in L2, and otherwise once per block of pixels."""
        weights = self.problem.filter
        kept = items.filter_bytes if knobs.filter_outside else weights.bytes
        stays = items.source_bytes + items.result_bytes + kept <= self.model.l2_room
        reads = min(knobs.threads, items.pixel_blocks) if stays else items.pixel_blocks
        size = weights.elements * self.operands.atom.b.size if knobs.pack_filter == "shared" else weights.bytes
        is_in_place = knobs.pack_filter == "in place"
        splitting = self.model.splitting(self.tile_channels * weights.element.size) if is_in_place else 1
        return self.model.fetch(size * reads * splitting, size)

    def _result_traffic(self, knobs: GatherKnobs, items: ItemSizes) -> float:
        """Cycles to write the result. Sums that do not stay in L2 are written after each chunk, and read again."""
        model = self.model
        stays = items.result_bytes + items.source_bytes / items.chunks <= model.l2_room
        sweeps = 1 if stays else 2 * items.chunks - 1
        written = self.result.bytes * sweeps * model.waste(self.tile_channels, self.result)
        written *= 1 + self.factors.gather_result_run / math.prod(knobs.block)
        if self.operands.channels.across_groups:
            written *= model.across_groups(self.tile_channels, self.result)
        if knobs.bypass_cache:
            takes_whole_lines = self.tile_channels * self.result.element.size % CACHE_LINE == 0
            streaming = self.factors.streamed if takes_whole_lines else self.factors.streamed_part_lines
            return model.fetch(written, math.inf) * streaming
        return model.fetch(self.factors.written * written, self.footprint)

    def _source_packing(self, items: ItemSizes) -> float:
        operands = self.operands
        lanes = operands.channels.lanes if operands.channels.across_groups else min(operands.block, 8)
        return self.model.copy(items.source_elements * items.total, lanes, operands.source_copy)

    def _filter_packing(self, knobs: GatherKnobs, items: ItemSizes, filter_traffic: float) -> float:
        if knobs.pack_filter == "in place" or (knobs.pack_filter == "shared" and self.problem.constant_filter):
            return 0.0
        operands = self.operands
        weights = self.problem.filter
        lanes = max(operands.channels.lanes, operands.atom.depth)
        once = self.model.copy(weights.elements, lanes, operands.filter_copy)
        if knobs.pack_filter == "per item":
            return once * items.pixel_blocks + self.factors.gather_packed_per_item * filter_traffic
        moving = self.model.fetch(self.factors.gather_packed_once * weights.bytes, self.footprint)
        return once + moving + self.model.barrier(knobs.threads)

    def _arithmetic(self, knobs: GatherKnobs, items: ItemSizes) -> float:
        operands = self.operands
        per_step, per_chunk = self._sweeps(knobs.tile_height, knobs.block, knobs.skipped_axes, knobs.by_line)
        steps = ceil_div(operands.channels.others, operands.atom.depth) * (1 + self._penalty(knobs))
        if operands.block > 1:
            steps += self.factors.gather_inner_loop * operands.blocks
        per_column = per_step * steps + per_chunk * (2 * items.chunks - 1)
        pieces = math.prod(operands.pieces(knobs.skipped_axes))
        per_column += self.factors.gather_piece * (pieces - 1) * items.pixel_blocks * items.chunks
        # L2 is neither fully associative nor strictly LRU, so misses begin well before it is full.
        in_use = (items.source_in_l2 + items.filter_bytes / knobs.columns) / items.chunks
        misses = self.factors.gather_l2_misses * in_use / self.model.l2_room
        return operands.channels.groups * operands.columns * per_column * (1 + misses)

    def _penalty(self, knobs: GatherKnobs) -> float:
        """The slowdown of the innermost loop."""
        operands = self.operands
        penalty = 0.0 if knobs.pack_source else operands.source_penalty
        if knobs.pack_filter == "in place":
            penalty += operands.filter_penalty
        if not knobs.pack_source and operands.walks[-1].step > 1:
            penalty += self.factors.gather_strided
        if not knobs.pack_source and operands.meets_padding(knobs.skipped_axes):
            penalty += self.factors.gather_guarded_source
        if operands.lanes == "groups" and splits_lines(self.tile_channels * self.result.element.size):
            penalty += self.factors.gather_split_groups
        if operands.width == 1 and operands.lanes == "channels":
            penalty += self.factors.one_vector
        if operands.lanes == "sum":
            penalty += self._window_misses(knobs) + (0 if knobs.by_line else self.factors.gather_sum_rows)
        if operands.lanes == "groups":
            penalty += self.factors.gather_group_streams * extra_streams(self.tile_channels, operands.source)
            if not knobs.pack_source:
                penalty += self.model.group_conflicts(operands.source)
        return penalty + self._waiting_for_l2(knobs)

    def _window_misses(self, knobs: GatherKnobs) -> float:
        """The slowdown where the source is loaded as vectors, and the rows under one line's windows leave L1."""
        operands = self.operands
        pixels = window(operands.walks, (*[1] * (len(knobs.block) - 1), knobs.block[-1]))
        size = pixels * knobs.chunk * operands.block * operands.atom.a.size
        return self.factors.gather_sum_l1_misses * min(size / self.model.target.l1, 2)

    def _waiting_for_l2(self, knobs: GatherKnobs) -> float:
        """The slowdown from a slow L2, less that of a packed panel, which the other solvers' estimates omit too."""
        operands, target = self.operands, self.model.target
        if not target.has_slow_l2 or operands.lanes != "channels":
            return 0.0
        vectors_per_row = operands.width / max(knobs.tile_height, operands.width)
        usual = self.factors.slow_l2 * vectors_per_row * target.vector_bytes / CACHE_LINE
        waiting = 2 * usual if knobs.pack_filter == "in place" else usual  # each vector is a stream of its own
        if operands.panel_bytes * operands.block * knobs.chunk <= self.model.l1_room:  # only the first tile waits
            waiting /= ceil_div(math.prod(knobs.block), knobs.tile_height)
        return waiting - usual

    def _count_sweeps(self, height: int, block: tuple[int, ...], skipped: int, by_line: bool) -> tuple[float, float]:
        """The cost of one column of tiles over all pixels: (cycles for each channel summed, cycles for each chunk)."""
        operands = self.operands
        has_table = has_row_table(block)
        has_fixed_taps = max(operands.pieces(skipped)) == 1  # several pieces share code that looks its taps up
        shares_a = by_line or operands.lanes != "groups" or (not has_table and has_fixed_taps and self._slides(height))
        per_step = per_chunk = 0.0
        contractions, width = self._contractions(block, skipped, by_line), operands.width + operands.spare_vectors
        # Contractions of several lengths share their code, which has no tile for just a few rows.
        fewest = shortest_tile(min(height, max(contractions, default=1))) if not by_line else 1
        for rows, (count, taps) in contractions.items():
            step, ends = self.model.sweep(operands.atom, max(rows, fewest), height, width, shares_a)
            if by_line:  # the sums are unrolled, so a short one overlaps the next
                at_peak = self.model.products(operands.atom, rows * operands.width)
                overlapped = min(step, self.factors.gather_line_products * at_peak + 0.5)
                terms = taps / count * operands.channels.others / operands.atom.depth
                step = overlapped + (step - overlapped) * terms / (terms + self.factors.gather_line_terms)
                ends *= self.factors.gather_line_ends
            else:
                if operands.block == 1:  # the loop over taps has no loop inside to hide its overhead
                    step += self.factors.gather_tap_loop * ceil_div(rows, height)
                ends += self.factors.call
                if has_table:
                    step *= 1 + self.factors.tall_table * self.model.rows_without_registers(rows, height)
                    ends += self.factors.row_table * rows
            if operands.atom.sums_across_lanes:
                ends += self.factors.gather_across_lanes * rows * operands.width
            per_step += step * taps
            per_chunk += ends * count
        return per_step, per_chunk

    def _slides(self, height: int) -> bool:
        """Whether neighbouring taps share their loads of a 1-D source. Registers must hold two taps for that."""
        axis, *others = self.problem.axes
        held_taps = (self.model.target.registers - 1) // self.operands.width - height
        return not others and axis.stride == axis.dilation == 1 and held_taps >= 2

    def _contractions(self, block: tuple[int, ...], skipped: int, by_line: bool) -> dict[int, tuple[int, int]]:
        """Maps each number of rows to how many contractions of one column have it, and to their total taps."""
        walks = [Walk(Axis.pointwise(self.problem.batch)), *self.operands.walks]
        found = {1: (1, 1)}
        for i, walk in enumerate(walks):  # combine what the axes so far give with each run of the next
            skips_padding = 0 < i <= skipped
            runs = walk.census(block[i], skips_padding)
            is_looped = by_line and i < len(walks) - 1  # its points give more contractions, not more rows
            combined: dict[int, tuple[int, int]] = {}
            for rows, (count, taps) in found.items():
                for length, (run_count, run_taps) in runs.items():
                    repeats = length if is_looped else 1
                    new_rows = 1 if is_looped else rows * length
                    old_count, old_taps = combined.get(new_rows, (0, 0))
                    combined[new_rows] = (old_count + count * run_count * repeats, old_taps + taps * run_taps * repeats)
            found = combined
        return found
