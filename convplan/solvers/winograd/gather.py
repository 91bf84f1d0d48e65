"""Reduces fwd and bwd to one GEMM for each point of a Winograd tile, between transforms:

    sums[point, tile, k] = sum over channels c of (B inputs)[point, tile, c] * (G filter)[point, c, k]
    outputs[tile, k] = transpose(A) sums[:, tile, k]

A work item takes a block of tiles through all three steps for a block of output channels. The transformed inputs and
the transformed filter are each either made by the item that uses them, and stay in its cache, or made once and shared.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import MAX_ROWS
from convplan.solvers.common.blocking import MAX_FILTER_BYTES, even_sizes, shares
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require_choice, require_count
from convplan.solvers.winograd.base import MAX_PRIVATE_BYTES, Winograd
from convplan.solvers.winograd.gather_cost import WinogradGatherCost, private_bytes
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, WinogradGatherLowering, extents
from convplan.solvers.winograd.screened_gather import ScreenedGatherLowering
from convplan.solvers.winograd.tilings import Tiling

_MAX_SHARED_BYTES = 16 << 20  # the most for transformed inputs that all items share
_SHARED_TILES = (96, 192)  # enough to pay for transforming the filter again


class WinogradGather(Winograd[WinogradGatherKnobs]):
    name = "winograd_gather"
    knob_type: type[WinogradGatherKnobs] = WinogradGatherKnobs
    takes_prologue = True
    sum_knobs = ("tile_outputs", "tile_width", "chunk", "pack_filter")
    free_knobs: tuple[str, ...] = ("tile_height", "tiles", "columns", "chunk", "shared_images", "pack_filter")

    def limitation(self) -> str | None:
        if self.problem.epilogue.batch_stats:
            return "its work items share images, so they cannot keep batch statistics"
        return super().limitation()

    def candidates(self) -> Iterator[WinogradGatherKnobs]:
        for tiling, height, width in self.shapes():
            yield from self._schedules(tiling, height, width, shared_images=0)
            if most := self._shareable(tiling):
                wishes = [min(most, ceil_div(tiles, tiling.per_image)) for tiles in _SHARED_TILES]
                for images in even_sizes(self.problem.batch, wishes):
                    yield from self._schedules(tiling, height, width, images)

    def check(self, knobs: WinogradGatherKnobs) -> None:
        tiling = self.check_shape(knobs)
        columns, blocks = extents(self.channels, tiling, knobs.tile_width)
        require_count("tiles", knobs.tiles, MAX_ROWS)
        require_count("columns", knobs.columns, columns)
        # A stored plan may count as channels the phases that are points here.
        phases = math.prod(axis.axis.stride for axis in tiling.axes if axis.has_phases_as_points)
        require_count("chunk", knobs.chunk, blocks * phases)
        require_count("shared_images", knobs.shared_images, self._shareable(tiling), 0)
        require_choice("pack_filter", knobs.pack_filter, ("per item", "shared"))
        require_choice("prefetch", knobs.prefetch, (False, True))

    def is_sensible(self, knobs: WinogradGatherKnobs) -> bool:
        tiling = self.tiling(knobs.tile_outputs)
        shared = self.transformed_filter_bytes(tiling, knobs.tile_width) if knobs.pack_filter == "shared" else 0
        fits = private_bytes(self, knobs) <= MAX_PRIVATE_BYTES and shared <= MAX_FILTER_BYTES
        fits &= self.fits_registers(knobs) and knobs.shared_images <= self.problem.batch
        return fits and self.passes_ordinary_data(tiling, knobs.chunk * self.block)

    def estimate(self, knobs: WinogradGatherKnobs) -> Estimate:
        return WinogradGatherCost(self, knobs).estimate()

    def lower(self, knobs: WinogradGatherKnobs) -> Program:
        lowering = ScreenedGatherLowering if self.is_screened else WinogradGatherLowering
        return lowering(self, knobs).program()

    def reasons(self, knobs: WinogradGatherKnobs) -> list[str]:
        inputs = f"once, {knobs.shared_images} images at a time" if knobs.shared_images else "per item"
        private = private_bytes(self, knobs)
        return [
            self.tiling(knobs.tile_outputs).summary(),
            self.channels.describe_tile(self.product_atom, knobs.tile_height, knobs.tile_width, "Winograd tiles"),
            f"work item: {knobs.tiles} Winograd tiles by {knobs.columns} columns, in {private >> 10} KiB",
            f"transforms: inputs {inputs}; filter {knobs.pack_filter}",
            *self.screening(self.tiling(knobs.tile_outputs)),
        ]

    def _schedules(self, tiling: Tiling, height: int, width: int, shared_images: int) -> list[WinogradGatherKnobs]:
        columns, blocks = extents(self.channels, tiling, width)
        total = (shared_images or self.problem.batch) * tiling.per_image
        threads = self.useful_threads
        if shared_images:  # an item takes many tiles and a sliver of the filter
            tile_counts = even_sizes(total, shares(total, threads, 4 * height, 24 * height))
            column_counts = even_sizes(columns, [1, 2])
        else:  # it takes a few tiles and much of the filter
            tile_counts = even_sizes(total, shares(total, threads, height, 12 * height))
            column_counts = even_sizes(columns, [columns / n for n in (8, 4, 2, 1)])
        chunks = self._chunks(tiling, blocks, bool(shared_images))
        can_share_filter = self.transformed_filter_bytes(tiling, width) <= MAX_FILTER_BYTES
        shared_filter = can_share_filter and (not shared_images or self.problem.constant_filter)
        weights = (
            self.problem.filter.elements // self.problem.taps * tiling.points * tiling.phases * self.product_atom.b.size
        )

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
                prefetch=shared_filter and weights > self.channels.groups * self.target.l2,
                threads=threads,
            )

        wished = [schedule(*sizes) for sizes in itertools.product(tile_counts, column_counts, chunks)]
        fitting = [knobs for knobs in wished if private_bytes(self, knobs) <= MAX_PRIVATE_BYTES]
        found = fitting or [schedule(min(height, total), 1, 1)]
        return [knobs for knobs in found if self.passes_ordinary_data(tiling, knobs.chunk * self.block)]

    def transformed_filter_bytes(self, tiling: Tiling, width: int) -> int:
        panel_bytes = tiling.points * self.block * width * self.channels.lanes * self.atom.b.size
        return self.channels.groups * math.prod(extents(self.channels, tiling, width)) * panel_bytes

    def _chunks(self, tiling: Tiling, blocks: int, shares_inputs: bool) -> list[int]:
        return even_sizes(blocks, [4, 8, 16, 32] if shares_inputs else [8, 32])

    def _shareable(self, tiling: Tiling) -> int:
        """How many images' transformed inputs may be kept at once."""
        vectors = self.input_vectors(tiling, tiling.source_phases) // typical(self.problem.batch)
        return _MAX_SHARED_BYTES // (vectors * self.source_lanes * tiling.points * self.atom.a.size)
