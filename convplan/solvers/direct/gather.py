"""Direct forward and backward-data: each output gathers its sum over channels and taps.

Rows of a tile are output pixels, lanes are output channels. A work item is a block of pixels by a block of channels.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from convplan.codegen.cpu.target import Target
from convplan.codegen.program import CACHE_LINE, MAX_ROWS, Program
from convplan.problem.contraction import Contraction
from convplan.solvers.base import Solver, require, require_block, require_choice, require_count, require_tile
from convplan.solvers.common.blocking import boxes, even_sizes, shares
from convplan.solvers.common.walks import window
from convplan.solvers.cost.cpu import Estimate
from convplan.solvers.direct.gather_cost import GatherCost, source_footprint
from convplan.solvers.direct.gather_operands import GatherFit, GatherKnobs
from convplan.solvers.direct.gather_program import GatherLowering

_MAX_LINE_PIECES = 7  # that are worth compiling one by one
_MAX_PIECES = 1000  # that a work item is worth looping through


class Gather(Solver[GatherKnobs]):
    name, algorithm, knob_type = "gather", "direct", GatherKnobs
    fit_type = GatherFit

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._fit = functools.cache(functools.partial(self.fit_type, problem, self.costs))
        self._cost = functools.cache(GatherCost)

    def declines(self) -> str | None:
        return "it does not compute filter gradients" if self.problem.result == "filter" else None

    def candidates(self) -> Iterator[GatherKnobs]:
        channels, options = self._fit("channels", 1).channels, ["channels"]
        full = self.target.vector_bytes // self.problem.total.size
        if self.problem.groups > 1 and channels.along < full:
            options = ["groups"] + options * (channels.along * channels.others > 1)
        if channels.along < full <= 2 * channels.others:
            options.append("sum")
        for lanes in options:
            fit = self._fit(lanes, 1)
            atom, vectors = fit.atom, fit.channels.vectors
            for height, width in self.costs.tiles(atom, vectors, lanes != "groups", math.prod(fit.sizes)):
                yield from self._schedules(self._fit(lanes, width), height, by_line=False)
            if lanes == "groups":
                height, width = self.costs.sliding_tile(atom, vectors, self.problem.axes[-1].taps)
                yield from self._schedules(self._fit(lanes, width), height, by_line=True)

    def check(self, knobs: GatherKnobs) -> None:
        require_choice("lanes", knobs.lanes, ("channels", "groups", "sum"))
        for name in ("pack_source", "filter_outside", "by_line", "prefetch", "bypass_cache"):
            require_choice(name, getattr(knobs, name), (False, True))
        require_tile(knobs, self._fit(knobs.lanes, 1).channels.vectors)
        fit = self._fit(knobs.lanes, knobs.tile_width)
        require_block(knobs.block, [MAX_ROWS, *fit.sizes[1:]], MAX_ROWS)
        require_count("columns", knobs.columns, fit.columns)
        require_count("chunk", knobs.chunk, fit.blocks)
        require_count("skipped_axes", knobs.skipped_axes, len(fit.walks) * fit.can_skip_padding, 0)
        require_choice("pack_filter", knobs.pack_filter, ["in place"] * fit.filter_in_place + ["per item", "shared"])
        few_pieces = fit.pieces(knobs.skipped_axes)[-1] <= 4 * _MAX_LINE_PIECES
        require(few_pieces or not knobs.by_line, "a line has too many pieces; clear by_line")
        meets_padding = any(walk.is_padded for walk in fit.walks[knobs.skipped_axes :])
        in_place = fit.source_in_place and not (meets_padding and fit.atom.depth > 1)
        require(knobs.pack_source or in_place, "this source cannot be read in place; set pack_source")

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        return self._cost(self._fit(knobs.lanes, knobs.tile_width)).estimate(knobs)

    def lower(self, knobs: GatherKnobs) -> Program:
        return GatherLowering(self._fit(knobs.lanes, knobs.tile_width), knobs).program()

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        fit = self._fit(knobs.lanes, knobs.tile_width)
        chunk = min(knobs.chunk * fit.block, fit.channels.others)
        source, panel = window(fit.walks, knobs.block) * chunk * fit.atom.a.size, fit.panel_bytes * chunk
        pieces = math.prod(fit.pieces(knobs.skipped_axes))
        borders = " and borders, whose padding is skipped" if knobs.skipped_axes else ""
        stored = "streamed past the caches, which it would overflow" if knobs.bypass_cache else "stored from registers"
        return [
            fit.channels.describe_tile(fit.atom, knobs.tile_height, knobs.tile_width, "pixels"),
            f"work item: {'x'.join(map(str, knobs.block))} images and pixels by {knobs.columns} columns of tiles, "
            f"{chunk} channels at a time, so {source >> 10} KiB of source and {panel >> 10} KiB of filter stay in L2",
            f"order: neighbouring items share their {'filter' if knobs.filter_outside else 'source'}, the larger",
            f"source: {'packed' if knobs.pack_source else 'read in place'}, in {pieces} pieces (phases{borders})",
            "filter: "
            + (
                "read in place" if knobs.pack_filter == "in place" else f"repacked along the lanes, {knobs.pack_filter}"
            ),
            "result: " + (f"{fit.result_copy} from a private block" if fit.result_copy else stored),
        ]

    def _schedules(self, fit: GatherFit, height: int, by_line: bool) -> Iterator[GatherKnobs]:
        threads = self.costs.useful_threads(self.problem.products / fit.channels.lanes / fit.atom.depth / 2)
        result, filters = self.problem.destination, self._filter_modes(fit)
        whole_lines = fit.width * fit.channels.lanes * result.element.size % CACHE_LINE == 0 and not fit.result_copy
        stream = whole_lines and self.costs.is_worth_streaming(self.problem, fit.source)
        column_counts = even_sizes(fit.columns, [fit.columns / 2**i for i in range(4)] + [1])
        for block in boxes(fit.sizes, shares(math.prod(fit.sizes), threads, 2 * height, MAX_ROWS // 4), height):
            for packs, skipped in self._source_modes(fit, block):
                if math.prod(block) > MAX_ROWS or (by_line and fit.pieces(skipped)[-1] > _MAX_LINE_PIECES):
                    continue
                # The most channels that keep a block of the source and a panel of the filter in L2.
                each = (source_footprint(fit, block, packs) + fit.panel_bytes * fit.channels.others) / fit.blocks
                (chunk,) = even_sizes(fit.blocks, [fit.blocks if fit.lanes == "groups" else self.costs.l2_room // each])
                for filter_mode, columns in itertools.product(filters, column_counts):
                    yield GatherKnobs(
                        lanes=fit.lanes,
                        tile_height=height,
                        tile_width=fit.width,
                        by_line=by_line,
                        block=block,
                        columns=columns,
                        chunk=chunk,
                        pack_source=packs,
                        skipped_axes=skipped,
                        pack_filter=filter_mode,
                        filter_outside=self.problem.filter.bytes > fit.source.bytes,
                        prefetch=filter_mode != "per item" and self.costs.comes_from_memory(self.problem.filter.bytes),
                        bypass_cache=stream,
                        threads=threads,
                    )

    def _source_modes(self, fit: GatherFit, block: tuple[int, ...]) -> list[tuple[bool, int]]:
        """(pack_source, skipped_axes)"""
        skipped = len(fit.walks) * any(walk.is_padded for walk in fit.walks)
        can_skip = fit.can_skip_padding and math.prod(fit.pieces(skipped)) <= _MAX_PIECES
        modes = [(False, skipped)] if fit.source_in_place and (can_skip or not skipped) else []
        awkward = fit.source_penalty or source_footprint(fit, block, False) > 1.5 * source_footprint(fit, block, True)
        if not modes or awkward:
            modes += [(True, skipped)] * bool(skipped and can_skip)
        return modes + [(True, 0)] * bool(not modes or awkward or skipped)

    def _filter_modes(self, fit: GatherFit) -> list[str]:
        if fit.filter_in_place and not fit.filter_penalty:
            return ["in place"]
        if self.problem.constant_filter:
            return ["shared"]
        widens = fit.atom.b.size > self.problem.filter.element.size  # a whole widened copy would undo a narrow type
        return ["per item"] if widens else ["shared", "per item"]
