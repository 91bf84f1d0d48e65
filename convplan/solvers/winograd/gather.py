"""Winograd forward and backward-data: transform, one small matrix product for each point, transform back.

A work item takes a block of tiles through all three steps for a block of output channels. The transformed inputs and
the transformed filter are each either made by the item that uses them, and stay in its cache, or made once and shared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from convplan.codegen.index import ceil_div, round_up
from convplan.codegen.program import MAX_ROWS, Program
from convplan.layouts.checks import MAX_EXTENT
from convplan.solvers.base import require_choice, require_count
from convplan.solvers.common.blocking import even_sizes, shares
from convplan.solvers.cost.cpu import CALL_CYCLES, STAGE_CYCLES, Estimate
from convplan.solvers.winograd.base import MAX_FILTER_BYTES, MAX_PRIVATE_BYTES, Winograd
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, WinogradGatherLowering, extents
from convplan.solvers.winograd.tilings import Tiling

_MAX_SHARED_BYTES = 16 << 20  # of transformed inputs
_SHARED_TILES = 96  # enough to pay for transforming the filter again


class WinogradGather(Winograd[WinogradGatherKnobs]):
    name, knob_type = "winograd_gather", WinogradGatherKnobs

    def declines(self) -> str | None:
        if self.problem.result == "filter":
            return "it does not compute filter gradients"
        if self.problem.epilogue.batch_stats:
            return "its work items share images, so they cannot keep batch statistics"
        return super().declines()

    def candidates(self) -> Iterator[WinogradGatherKnobs]:
        for tiling, height, width in self.shapes():
            yield from self._schedules(tiling, height, width, 0)
            if images := min(self._shareable(tiling), ceil_div(_SHARED_TILES, tiling.per_image)):
                yield from self._schedules(tiling, height, width, *even_sizes(self.problem.batch, [images]))

    def check(self, knobs: WinogradGatherKnobs) -> None:
        tiling = self.check_shape(knobs)
        columns, blocks = extents(self.channels, tiling, knobs.tile_width)
        require_count("tiles", knobs.tiles, MAX_ROWS)
        require_count("columns", knobs.columns, columns)
        require_count("chunk", knobs.chunk, blocks)
        require_count("shared_images", knobs.shared_images, self._shareable(tiling), 0)
        require_choice("pack_filter", knobs.pack_filter, ("per item", "shared"))
        require_choice("prefetch", knobs.prefetch, (False, True))

    def estimate(self, knobs: WinogradGatherKnobs) -> Estimate:
        problem, model, channels, atom = self.problem, self.costs, self.channels, self.atom
        tiling, width, images = (
            self.tiling(knobs.tile_outputs),
            knobs.tile_width,
            knobs.shared_images or self.problem.batch,
        )
        columns, blocks = extents(channels, tiling, width)
        tiles, summed = problem.batch * tiling.per_image, channels.others * tiling.source_phases
        rounds, per_round = ceil_div(problem.batch, images), ceil_div(images * tiling.per_image, knobs.tiles)
        tile_blocks = rounds * per_round
        channel_blocks, chunks = ceil_div(columns, knobs.columns), ceil_div(blocks, knobs.chunk)

        step, ends = model.sweep(atom, ceil_div(tiles, tile_blocks), knobs.tile_height, width, True)
        per_point = columns * (step * (summed / atom.depth + 0.3 * blocks) + ends * chunks)
        arithmetic = channels.groups * tile_blocks * tiling.points * (per_point + channel_blocks * chunks * CALL_CYCLES)

        # Vectors to transform, and their bytes once transformed.
        input_vectors, vectors = self.input_vectors(tiling, tiling.source_phases), channels.groups * columns * width
        inputs = input_vectors * self.source_lanes * tiling.points * atom.a.size
        outputs = vectors * tiles * channels.lanes * tiling.points * atom.total.size
        weights = vectors * summed * channels.lanes * tiling.points * atom.b.size
        shared_filter, readers = weights * (knobs.pack_filter == "shared"), 1 if knobs.shared_images else channel_blocks
        footprint = self.source.bytes + problem.destination.bytes + problem.filter.bytes + shared_filter

        copying = input_vectors * readers * self.transform_cycles(tiling, "inputs")
        copying += vectors * tiles * self.transform_cycles(tiling, "outputs")
        copying += 0.75 * model.fetch(self.source_bytes(tiling) * readers + 1.5 * problem.destination.bytes, footprint)
        to_filter = vectors * summed / atom.depth * self.transform_cycles(tiling, "taps")
        if not shared_filter:
            copying += tile_blocks * (to_filter + 1.4 * model.fetch(problem.filter.bytes, footprint))
        elif not problem.constant_filter:
            copying += to_filter + model.fetch(2 * weights + problem.filter.bytes, footprint)
            copying += STAGE_CYCLES * knobs.threads
        # The first reading finds the filter cold, as it is in a whole network.
        traffic = model.fetch(shared_filter, MAX_EXTENT) + model.fetch(shared_filter * (tile_blocks - 1), shared_filter)
        if not knobs.prefetch and shared_filter > model.target.l2:  # the products wait for each panel
            copying += 0.3 * traffic
        if knobs.shared_images:  # they pass from one core's cache to the others'
            traffic += 3 * model.fetch(inputs * channel_blocks, inputs / rounds)
            copying += 2.6 * model.fetch(inputs, inputs / rounds) + 2 * STAGE_CYCLES * knobs.threads * rounds

        private = self._private_bytes(knobs)
        through_private = outputs * (2 * chunks - 1) + inputs * readers * (not knobs.shared_images)
        through_private += weights * tile_blocks * (not shared_filter)
        copying += 0.3 * model.overflow(private) * model.fetch(through_private, private * knobs.threads)
        items = per_round * channel_blocks * channels.groups
        items = items if rounds == 1 else rounds * round_up(items, knobs.threads)
        return Estimate(arithmetic * model.crowding(private), copying, traffic, items, knobs.threads)

    def lower(self, knobs: WinogradGatherKnobs) -> Program:
        return WinogradGatherLowering(self, knobs).program()

    def reasons(self, knobs: WinogradGatherKnobs) -> list[str]:
        inputs = f"once, {knobs.shared_images} images at a time" if knobs.shared_images else "per item"
        private = self._private_bytes(knobs)
        return [
            self.tiling(knobs.tile_outputs).summary(),
            self.channels.describe_tile(self.atom, knobs.tile_height, knobs.tile_width, "Winograd tiles"),
            f"work item: {knobs.tiles} Winograd tiles by {knobs.columns} columns, in {private >> 10} KiB",
            f"transforms: inputs {inputs}; filter {knobs.pack_filter}",
        ]

    def _schedules(self, tiling: Tiling, height: int, width: int, shared_images: int) -> list[WinogradGatherKnobs]:
        columns, blocks = extents(self.channels, tiling, width)
        total, threads = (shared_images or self.problem.batch) * tiling.per_image, self.useful_threads
        wishes: list[Sequence[float]]
        if shared_images:  # many tiles against a sliver of the filter
            wishes = [shares(total, threads, 4 * height, 24 * height), [1, 2], [2, 4, 8]]
        else:  # a few tiles against much of it
            wishes = [shares(total, threads, height, 12 * height), [columns / n for n in (8, 4, 2, 1)], [8, 32]]
        panel_bytes = tiling.points * self.block * width * self.channels.lanes * self.atom.b.size
        can_share_filter = self.channels.groups * columns * blocks * panel_bytes <= MAX_FILTER_BYTES
        shared_filter = can_share_filter and (not shared_images or self.problem.constant_filter)
        weights = self.problem.filter.elements // self.problem.taps * tiling.points * tiling.phases * self.atom.b.size

        def schedule(tiles: int, per_item: int, chunk: int) -> WinogradGatherKnobs:
            return WinogradGatherKnobs(
                tile_outputs=tiling.sizes,
                tile_height=height,
                tile_width=width,
                tiles=tiles,
                columns=per_item,
                chunk=chunk,
                shared_images=shared_images,
                pack_filter="shared" if shared_filter else "per item",
                prefetch=shared_filter and weights > 2 * self.target.l2,
                threads=threads,
            )

        wished = itertools.starmap(schedule, itertools.product(*map(even_sizes, (total, columns, blocks), wishes)))
        fitting = [knobs for knobs in wished if self._private_bytes(knobs) <= MAX_PRIVATE_BYTES]
        return fitting or [schedule(min(height, total), 1, 1)]

    def _shareable(self, tiling: Tiling) -> int:
        """How many images' transformed inputs may be kept at once."""
        vectors = self.input_vectors(tiling, tiling.source_phases) // self.problem.batch
        return _MAX_SHARED_BYTES // (vectors * self.source_lanes * tiling.points * self.atom.a.size)

    def _private_bytes(self, knobs: WinogradGatherKnobs) -> int:
        """Of the transformed inputs, filter and outputs that a work item has in use."""
        summed, wide = knobs.chunk * self.block, knobs.columns * knobs.tile_width * self.channels.lanes
        operands = summed * (knobs.tiles + wide * (knobs.pack_filter == "per item")) * self.atom.a.size
        return self.tiling(knobs.tile_outputs).points * (operands + knobs.tiles * wide * self.atom.total.size)
