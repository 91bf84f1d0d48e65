"""Estimates for the gather solver."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from convplan.codegen.index import ceil_div
from convplan.problem.contraction import Axis
from convplan.solvers.common.walks import Walk, window
from convplan.solvers.cost.cpu import CALL_CYCLES, STAGE_CYCLES, Estimate
from convplan.solvers.direct.gather_operands import GatherFit, GatherKnobs


def source_footprint(fit: GatherFit, block: Sequence[int], packed: bool) -> int:
    """How much of L2 a block of the source takes, with all the channels that are summed."""
    pixels, channels = window(fit.walks, block), fit.channels.others
    if packed or fit.lanes == "groups":
        return pixels * channels * fit.atom.a.size
    last = fit.walks[-1]
    skipped_over = last.span(block[-1]) / last.window(block[-1])  # a stride leaves cache sets unused
    return fit.costs.resident(fit.source, channels, int(pixels * min(skipped_over, 2)))


class GatherCost:
    def __init__(self, fit: GatherFit) -> None:
        self.fit, self.model = fit, fit.costs
        self._sweeps = functools.cache(self._count_sweeps)

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        fit, model, problem, channels = self.fit, self.model, self.fit.problem, self.fit.channels
        pixel_blocks = math.prod(map(ceil_div, fit.sizes, knobs.block))
        channel_blocks, chunks = ceil_div(fit.columns, knobs.columns), ceil_div(fit.blocks, knobs.chunk)
        items = channels.groups * pixel_blocks * channel_blocks
        tile_channels, result = fit.width * channels.lanes, problem.destination

        # Bytes that one work item touches, and that all of them do.
        source_elements = window(fit.walks, knobs.block) * channels.others
        source_elements *= min(knobs.columns * tile_channels, channels.along) if channels.across_groups else 1
        own_source, own_result = source_elements * fit.source.element.size, result.bytes / items
        own_filter = problem.filter.bytes / channels.groups / channel_blocks
        resident = source_footprint(fit, knobs.block, knobs.pack_source)
        footprint = fit.source.bytes + problem.filter.bytes + result.bytes

        kept_filter = own_filter if knobs.filter_outside else problem.filter.bytes
        filter_stays = own_source + own_result + kept_filter <= model.l2_room
        filter_reads = min(knobs.threads, pixel_blocks) if filter_stays else pixel_blocks
        weights = problem.filter.elements * fit.atom.b.size if knobs.pack_filter == "shared" else problem.filter.bytes
        filter_traffic = model.fetch(weights * filter_reads, weights)

        # Short runs give the hardware prefetcher no time to start.
        source_traffic = model.fetch(own_source * items, footprint) * (1 + 4 / math.prod(knobs.block))
        if channels.across_groups:
            source_traffic *= model.waste(tile_channels * (knobs.columns if knobs.pack_source else 1), fit.source)
        elif not knobs.filter_outside and resident + own_filter + own_result <= model.l2_room:
            source_traffic /= (1 + channel_blocks) / 2  # the next item often finds it in cache

        sweeps = 2 * chunks - 1 if own_result + own_source / chunks > model.l2_room else 1
        written = result.bytes * sweeps * model.waste(tile_channels, result)
        storing = model.fetch(written, math.inf) * 0.55 if knobs.bypass_cache else model.fetch(1.7 * written, footprint)
        traffic, copying = filter_traffic + storing, 0.0

        if knobs.pack_source:
            lanes = channels.lanes if channels.across_groups else min(fit.block, 8)
            copying += model.copy(source_elements * items, lanes, fit.source_copy) + source_traffic
        else:
            traffic += source_traffic
        repacking = model.copy(problem.filter.elements, max(channels.lanes, fit.atom.depth), fit.filter_copy)
        if knobs.pack_filter == "per item":
            copying += repacking * pixel_blocks + 0.5 * filter_traffic
        elif knobs.pack_filter == "shared" and not problem.constant_filter:
            copying += repacking + model.fetch(2.5 * problem.filter.bytes, footprint) + STAGE_CYCLES * knobs.threads
        if fit.result_copy:
            copying += model.copy(result.elements, channels.lanes, fit.result_copy)
            copying += model.fetch(result.bytes, footprint) * (own_result > model.l2_room / 2)
        # L2 is neither fully associative nor strictly LRU, so misses begin well before it is full.
        in_use = (resident + own_filter / knobs.columns) / chunks
        arithmetic = self._arithmetic(knobs, chunks) * (1 + 0.03 * in_use / model.l2_room)
        return Estimate(arithmetic, copying, traffic, items, knobs.threads)

    def _arithmetic(self, knobs: GatherKnobs, chunks: int) -> float:
        fit = self.fit
        per_step, per_chunk = self._sweeps(knobs.tile_height, knobs.block, knobs.skipped_axes, knobs.by_line)
        penalty = fit.source_penalty * (not knobs.pack_source) + fit.filter_penalty * (knobs.pack_filter == "in place")
        penalty += 0.03 * (not knobs.pack_source and fit.walks[-1].step > 1)  # half of L1's sets go unused
        penalty += 0.3 * (fit.width == 1 and fit.lanes == "channels")  # a load for each product never runs at peak
        steps = ceil_div(fit.channels.others, fit.atom.depth) * (1 + penalty) + 0.2 * fit.blocks * (fit.block > 1)
        return fit.channels.groups * fit.columns * (per_step * steps + per_chunk * (2 * chunks - 1))

    def _count_sweeps(self, height: int, block: tuple[int, ...], skipped: int, by_line: bool) -> tuple[float, float]:
        """For one column of tiles over all pixels: (cycles for each channel summed, cycles for each chunk)."""
        fit, per_step, per_chunk = self.fit, 0.0, 0.0
        for rows, (count, taps) in self._contractions(block, skipped, by_line).items():
            step, ends = self.model.sweep(fit.atom, rows, height, fit.width, by_line or fit.lanes != "groups")
            if by_line:  # short unrolled sums, which overlap each other
                step, ends = min(step, 1.4 * rows * fit.width / fit.atom.per_cycle + 0.5), ends / 3
            else:
                has_table = sum(size > 1 for size in block) > 1
                step += 2 * ceil_div(rows, height) * (fit.block == 1)  # a loop over taps with nothing inside
                ends += CALL_CYCLES + 2.4 * rows * has_table
            per_step += step * taps
            per_chunk += (ends + 2 * rows * fit.width * fit.atom.sums_across_lanes) * count
        return per_step, per_chunk

    def _contractions(self, block: tuple[int, ...], skipped: int, by_line: bool) -> dict[int, tuple[int, int]]:
        """For each number of rows: how many contractions of one column have it, and their taps in all."""
        batch, walks = self.fit.sizes[0], self.fit.walks
        found = {1: (1, 1)}
        for i, walk in enumerate([Walk(Axis(batch, batch, 1)), *walks]):
            before, found, runs = found, {}, walk.census(block[i], 0 < i <= skipped)
            for rows, length in itertools.product(before, runs):
                lines, longer = (length, 1) if by_line and i < len(walks) else (1, rows * length)
                count, taps = (a * b * lines for a, b in zip(before[rows], runs[length], strict=True))
                known = found.get(longer, (0, 0))
                found[longer] = (known[0] + count, known[1] + taps)
        return found
