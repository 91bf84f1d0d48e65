"""The model of a CPU behind every estimate. It counts cycles from registers, ports, caches and threads."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from convplan.codegen.cpu.rows import shortest_tile
from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.views import View
from convplan.codegen.targets.atoms import Atom
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.cost.estimate import Estimate, lateness
from convplan.solvers.cost.factors import Factors

# Cycles of work. A second thread costs a barrier, and each further one only the lines that it touches.
_LEAST_FOR_TWO, _LEAST_FOR_EACH = 12_000, 2000
_FEWEST_READERS, _LEAST_FETCHED = 3, 32 << 10  # for a filter to be fetched together: threads, and bytes
_WAY_BYTES = 64 << 10  # addresses this far apart compete for the same set of L2
_L1_WAY_BYTES = 4 << 10


@functools.lru_cache(maxsize=16)
def _factors(fitted: tuple[tuple[str, float], ...]) -> Factors:
    return Factors(**dict(fitted))


def splits_lines(tile_bytes: int) -> bool:
    """Whether tiles wider than a cache line end in the middle of one, and so share it with the next tile."""
    return tile_bytes > CACHE_LINE and tile_bytes % CACHE_LINE != 0


def has_far_pixels(view: View) -> bool:
    """Whether a pixel has several cache lines of channels before the next begins, as in a channels-last tensor."""
    return typical(view.axes[-1].stride) * view.element.size > CACHE_LINE


def extra_streams(channels: int, view: View) -> int:
    """How many blocks of channels a tile reads beyond the first. Each is another stream for the prefetcher."""
    return 0 if has_far_pixels(view) else (channels * view.element.size - 1) // CACHE_LINE


@dataclass(frozen=True)
class Costs:
    target: CpuTarget
    threads: int

    @cached_property
    def factors(self) -> Factors:
        return _factors(self.target.fitted)

    def estimate(self, arithmetic: float, copying: float, traffic: float, items: int, threads: int) -> Estimate:
        return Estimate(arithmetic, copying, traffic, items, threads, self.factors)

    def on_vectors(self, size: int) -> Costs:
        """The costs where vectors have only `size` bytes. A processor that halves its widest need not halve those."""
        target = self.target
        is_whole = target.vector_cycles > 1 and size <= target.datapath_bytes
        return Costs(replace(target, datapath_bytes=target.vector_bytes), self.threads) if is_whole else self

    @property
    def l1_room(self) -> int:
        """The bytes of L1 that a panel can count on keeping while the other operand streams through."""
        return self.target.l1 // 2

    @property
    def l2_room(self) -> int:
        """The bytes of L2 that a work item can count on keeping while other data streams through."""
        return self.target.l2 * 5 // 8

    def useful_threads(self, cycles: float, size: int = 0) -> int:
        """How many threads gain from sharing this much arithmetic, or the reading and writing of `size` bytes."""
        cycles = max(cycles, size / self.target.l3_bytes_per_cycle)
        return 1 if cycles < _LEAST_FOR_TWO else min(self.threads, int(cycles / _LEAST_FOR_EACH))

    def resident(self, view: View, channels: int, pixels: int) -> int:
        """The bytes of L2 that a block of an activation takes if read in place. Power-of-two strides waste sets."""
        size = view.element.size
        axis = view.axes[1]
        if axis.stride <= axis.block:  # channels are innermost, so each pixel is one contiguous run
            runs, length, stride = pixels, channels, view.axes[-1].stride
        else:  # each block of channels is one contiguous run
            runs, length, stride = ceil_div(channels, axis.block), pixels * axis.block, axis.stride
        if runs <= 1:
            return runs * length * size
        return runs * max(length * size, math.gcd(stride * size, _WAY_BYTES))

    def fetch(self, size: float, footprint: float) -> float:
        """Cycles to move `size` bytes between L2 and L3 or memory, for a layer whose data takes `footprint` bytes."""
        in_l3 = min(1.0, self.target.l3 * self.factors.l3_room / max(footprint, 1))
        l3_speed, memory_speed = self._speeds
        return size * (in_l3 * self.factors.from_l3 / l3_speed + (1 - in_l3) * self.factors.from_memory / memory_speed)

    @cached_property
    def _speeds(self) -> tuple[float, float]:
        """The bytes that each thread gets in a cycle from L3 and from memory, while all of them are asking."""
        target = self.target
        return (
            min(target.l3_bytes_per_cycle, target.total_l3_bytes_per_cycle / self.threads),
            min(target.memory_bytes_per_cycle, target.total_memory_bytes_per_cycle / self.threads),
        )

    def plain_filter_wait(self, problem: Contraction) -> float:
        """Cycles spent waiting for a filter in a plain layout. That is a framework's tensor, so it is not in cache."""
        is_plain = all(axis.block == 1 for axis in problem.filter.axes)
        return self.factors.cold_byte * problem.filter.bytes if is_plain and not problem.constant_filter else 0

    def barrier(self, threads: int) -> float:
        """The cycles that all the threads together lose to one more stage."""
        return self.factors.stage * threads * max(lateness(threads, most=4), 1)

    def cold_filter_wait(self, size: float, readers: int) -> float:
        """Cycles lost if several threads read each part of a constant filter, which in a network comes from memory."""
        factors = self.factors
        if self.is_worth_fetching_together(size, readers):
            return factors.cold_byte * size * (1 - factors.exposed)
        return factors.cold_byte * size * factors.exposed * (readers - 1)

    def adding(self, size: int, parts: int, footprint: float, threads: int) -> float:
        """Cycles for a stage that adds up partial results of `size` bytes each, most of which another core wrote."""
        moved = size * (self.factors.added_part * parts + self.factors.added_total)
        return self.fetch(moved, footprint + size * parts) + self.barrier(threads)

    def copy(self, elements: float, lanes: int, how: str) -> float:
        """Cycles to copy `elements` that are in cache. `how` is straight, transposed or scattered."""
        if how == "straight":
            return elements * (self.factors.straight_copy * self.target.vector_cycles / lanes)
        return elements * (self.factors.transposed_copy if how == "transposed" else self.factors.scattered_copy)

    def products(self, atom: Atom, count: float) -> float:
        """Cycles for this many multiply-accumulates, if nothing stalls them."""
        per_cycle = atom.per_cycle * self.target.fma_ports / 2  # an atom's own rate is that on two ports
        return count / per_cycle * self.target.vector_cycles

    def step(self, atom: Atom, height: float, width: int, loads: float) -> float:
        """Cycles for one multiply-accumulate into each accumulator of a tile."""
        factors = self.factors
        multiplying = factors.products * self.products(atom, height * width)
        loading = factors.loading * loads / self.target.load_ports * self.target.vector_cycles
        busiest = max(multiplying, loading, factors.latency * atom.latency)
        spilled_rows = max(height - atom.tallest(self.target.registers, width), 0)
        busiest *= 1 + min(factors.spilled_row * spilled_rows, 1)
        return busiest + factors.load * loads + factors.vector_load * width

    def sweep(self, atom: Atom, rows: int, height: int, width: int, shares_a: bool) -> tuple[float, float]:
        """The cost of a column of tiles: (cycles for each step of the sum, cycles to start and finish the tiles).

        `shares_a` says that one load of `a` serves a whole row of a tile.
        """
        tiles = ceil_div(rows, height)
        mean_height = max(rows / tiles, min(rows, shortest_tile(height)))
        a_loads = mean_height if shares_a else mean_height * width
        per_step = tiles * self.step(atom, mean_height, width, a_loads + width)
        per_row = self.factors.row + self.factors.row_vector * width * self.target.vector_cycles
        return per_step, tiles * self.factors.tile + rows * per_row

    def tallest(self, atom: Atom, width: int) -> int:
        """The most rows that a tile of this width can have, if each row also needs a register for its address."""
        return min(atom.tallest(self.target.registers, width), self.target.pointer_registers)

    def rows_without_registers(self, rows: int, height: int) -> int:
        """Rows from a table need an address register each. This is how many a tile lacks, up to four."""
        tallest = ceil_div(rows, ceil_div(rows, height))  # heights are balanced
        return min(max(tallest + 2 - self.target.pointer_registers, 0), 4)

    def l1_misses(self, size: float) -> float:
        """From 0 to 1: how much of a block of `size` bytes has left L1 when it is read again."""
        return min(max(size / self.l1_room - 1, 0) / 2, 1)

    def waste(self, channels: int, view: View) -> float:
        """The slowdown of sweeping a tensor `channels` at a time, where that uses only part of each cache line."""
        line = min(CACHE_LINE // view.element.size, view.axes[1].factors[-1][0])
        return 1.0 if channels >= line else self.factors.part_lines

    def across_groups(self, channels: int, view: View) -> float:
        """The slowdown of sweeping a channels-last tensor `channels` at a time, which no prefetcher follows."""
        is_strided = has_far_pixels(view) and channels < view.axes[1].size
        return 1 + self.factors.group_run * CACHE_LINE / max(channels * view.element.size, CACHE_LINE) * is_strided

    def group_conflicts(self, view: View) -> float:
        """The slowdown of a tile across groups that reads a channels-last tensor in place, from few of L1's sets."""
        stride = typical(view.axes[-1].stride) * view.element.size
        return self.factors.group_conflicts * math.gcd(stride, _L1_WAY_BYTES) / _L1_WAY_BYTES * has_far_pixels(view)

    def splitting(self, tile_bytes: int) -> float:
        """The slowdown of sweeping a tensor in tiles of this size, where neighbouring tiles share a cache line."""
        return self.factors.shared_lines if splits_lines(tile_bytes) else 1

    def is_worth_fetching(self, view: View) -> bool:
        """Whether a tensor is too large to stay in L2, so that its next block should be prefetched."""
        return view.bytes > self.target.l2

    def is_worth_fetching_between_tiles(self, view: View) -> bool:
        """Whether a contraction should prefetch this tensor between its tiles.

        With vectors of half a cache line the hardware prefetcher keeps up, as long as the tensor is surely in L3.
        """
        target = self.target
        hardware_suffices = target.vector_bytes < CACHE_LINE and view.bytes <= target.l3 // 8
        return self.is_worth_fetching(view) and not (target.has_few_fill_buffers or hardware_suffices)

    def comes_from_memory(self, size: int) -> bool:
        """Whether a filter is too large to be found in L3. Prefetching a filter that is in L3 only costs time."""
        return size > self.target.l3 // 3

    def is_worth_fetching_together(self, size: float, readers: int) -> bool:
        """Whether all threads should first fetch a constant filter between them, if `readers` read each part of it."""
        return readers >= _FEWEST_READERS and _LEAST_FETCHED <= size <= self.threads * self.target.l2 // 2

    def is_worth_streaming(self, problem: Contraction, source: View) -> bool:
        """Whether a result would evict itself from L3 before anything reads it, so that it should bypass the caches."""
        if problem.epilogue.accumulates or self.target.has_few_fill_buffers:
            return False
        return 2 * problem.destination.bytes + source.bytes > self.target.l3

    def sliding_tile(self, atom: Atom, vectors: int, taps: int) -> tuple[int, int]:
        """The (height, width) of a tile of whole cache lines that leaves registers for a few taps of the filter."""
        width = min(vectors, self._line_vectors, self.target.registers // 8)
        held_taps = min(taps, 3 if self.target.registers // width < 16 else 7)
        temporaries = 1 if atom.accumulates else 2
        height = (self.target.registers - temporaries) // width - held_taps
        return min(height, 14), width

    def overflow(self, size: float) -> float:
        """The share of a working set of `size` bytes that is evicted from L2 between uses."""
        return min(max(size / self.l2_room - self.factors.overflow_start, 0) / self.factors.overflow_end, 1)

    def crowding(self, private_bytes: int) -> float:
        """The slight slowdown from each thread's scratch, which evicts other layers' data from L3."""
        return 1 + self.factors.crowding * private_bytes / self.target.l2

    def stride_penalty(self, stride: int) -> float:
        """The slowdown of an inner loop whose operand moves `stride` bytes a step, defeating prefetch or L1's sets."""
        if stride <= 4 * CACHE_LINE:
            return 0
        return self.factors.conflicting_stride if stride % 1024 == 0 else self.factors.long_stride

    def tiles(self, atom: Atom, vectors: int, shares_a: bool, rows: int, spare: int = 0) -> list[tuple[int, int]]:
        """The (height, width) of the register tiles that do the most products per load, best first.

        Each row needs `spare` more accumulators than its width.
        """
        rated = []
        for width in range(1, min(vectors, 8) + 1):
            height = min(self.tallest(atom, width + spare), rows)
            if height >= 1:
                per_step, _ = self.sweep(atom, rows, height, width + spare, shares_a)
                rated.append((per_step * ceil_div(vectors, width), height, width))
        best_cycles, best_height, best_width = min(rated)
        found = [(height, width) for cycles, height, width in sorted(rated)[:2] if cycles < 1.06 * best_cycles]
        if ceil_div(rows, 4 * best_height) * ceil_div(vectors, best_width) < 2 * self.threads:
            # Too few tiles for the threads. Narrow ones give more columns to share out.
            found += [(height, width) for _, height, width in rated if width <= 2]
        if rows <= best_height:  # each vector is used once, so an odd width may lose to the even one below it
            found += [(height, width) for _, height, width in rated if width == best_width - 1]
        if not shares_a:
            # Without reuse memory is the limit, and a tile that reads whole cache lines may beat a better one.
            found += [(height, width) for _, height, width in rated if width == self._line_vectors]
        return list(dict.fromkeys(found))

    @property
    def _line_vectors(self) -> int:
        return max(CACHE_LINE // self.target.vector_bytes, 1)
