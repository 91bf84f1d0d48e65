"""Direct forward and backward-data: each output gathers its sum over channels and taps.

Rows of a tile are output pixels, lanes are output channels. A work item is a block of pixels by a block of channels.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from convplan.codegen.atoms import Atom
from convplan.codegen.index import ceil_div
from convplan.codegen.program import CACHE_LINE, MAX_ROWS, Program
from convplan.codegen.target import Target
from convplan.codegen.views import View
from convplan.contraction import Axis, Contraction
from convplan.layouts.layout import MAX_EXTENT
from convplan.solvers import costs
from convplan.solvers.base import Solver, require, require_block, require_choice, require_count
from convplan.solvers.channels import Channels, Probe
from convplan.solvers.costs import Estimate
from convplan.solvers.gather_program import Fit, GatherKnobs, gather_program
from convplan.solvers.walks import Walk

_MAX_PHASES = 2**20
_MAX_LINE_PIECES = 7  # that are worth compiling one by one
_MAX_PIECES = 1000  # that a work item is worth looping through


class Gather(Solver[GatherKnobs]):
    name, algorithm, knob_type = "gather", "direct", GatherKnobs

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.fit, self._sweeps = functools.cache(self._fit), functools.cache(self._count_sweeps)

    @cached_property
    def source(self) -> View:
        return self.problem.narrow if self.problem.result == "wide" else self.problem.wide

    @cached_property
    def walks(self) -> list[Walk]:
        return [Walk(axis, self.problem.result == "wide") for axis in self.problem.axes]

    @cached_property
    def sizes(self) -> list[int]:
        return [self.problem.batch, *(walk.points for walk in self.walks)]

    def declines(self) -> str | None:
        if self.problem.result == "filter":
            return "it does not compute filter gradients"
        if any(min(walk.out_step, walk.out_size) > _MAX_PHASES for walk in self.walks):
            return f"a stride above {_MAX_PHASES} has too many phases"
        return None

    def candidates(self) -> Iterator[GatherKnobs]:
        plain, options = self._channels("channels"), ["channels"]
        full = self.target.vector_bytes // self.problem.total.size
        if self.problem.groups > 1 and plain.along < full:
            options = ["groups"] + options * (plain.along * plain.others > 1)
        for lanes in options + ["sum"] * (plain.along < full <= 2 * plain.others):
            channels, atom, across_groups = self._channels(lanes), self._atom(lanes), lanes == "groups"
            rows = min(math.prod(self.sizes), 1000)
            for height, width in self.costs.tiles(atom, channels.vectors, not across_groups, rows):
                yield from self._schedules(lanes, height, width, by_line=False)
            if across_groups:
                height, width = self.costs.sliding_tile(atom, channels.vectors, self.walks[-1].axis.taps)
                yield from self._schedules(lanes, height, width, by_line=True)

    def _schedules(self, lanes: str, height: int, width: int, by_line: bool) -> Iterator[GatherKnobs]:
        fit = self.fit(lanes, width)
        problem, channels, rank = self.problem, fit.channels, len(self.walks)
        threads = self.costs.useful_threads(problem.products / channels.lanes / fit.atom.depth / fit.atom.per_cycle)
        columns, padded = ceil_div(channels.vectors, width), any(walk.is_padded for walk in self.walks)
        can_skip = problem.padding_mode == "zeros" and math.prod(self._pieces(rank)) <= _MAX_PIECES
        sources = [(False, rank if padded else 0)] if fit.source_in_place and can_skip else []
        if not sources or padded or fit.source_penalty:
            sources += [(True, 0)] + [(True, rank)] * (padded and can_skip and not fit.source_in_place)
        sources = [(packs, n) for packs, n in sources if not by_line or self._pieces(n)[-1] <= _MAX_LINE_PIECES]
        if fit.filter_in_place and not fit.filter_penalty:
            filters = ["in place"]
        else:
            widens = fit.atom.b.size > problem.filter.element.size and not problem.constant_filter
            filters = ["per item"] if widens else ["shared"] if problem.constant_filter else ["shared", "per item"]
        for block in costs.boxes(
            self.sizes, costs.shares(math.prod(self.sizes), threads, 2 * height, MAX_ROWS // 2), height
        ):
            if math.prod(block) > MAX_ROWS:
                continue
            for chunk in self._chunks(fit, block, width):
                for (packs, skipped), filter_mode, per_item in itertools.product(
                    sources, filters, costs.even_sizes(columns, [columns, columns / 2, columns / 4, columns / 8, 1])
                ):
                    yield GatherKnobs(
                        lanes, height, width, block, per_item, chunk, packs, skipped, filter_mode,
                        problem.filter.bytes > self.source.bytes, by_line, self._streams(fit, width), threads,
                    )  # fmt: skip

    def _pieces(self, skipped_axes: int) -> list[int]:
        return [len(walk.pieces(i < skipped_axes)) for i, walk in enumerate(self.walks)]

    def _streams(self, fit: Fit, width: int) -> bool:
        """Whether tiles write whole cache lines of a result that would not stay in the caches anyway."""
        result = self.problem.destination
        whole_lines = width * fit.channels.lanes * result.element.size % CACHE_LINE == 0 and not fit.result_copy
        return whole_lines and self.costs.is_worth_streaming(self.problem, self.source)

    def _chunks(self, fit: Fit, block: tuple[int, ...], width: int) -> list[int]:
        """The most channels at a time that keep a block of the source and a panel of the filter in L2."""
        each = fit.block * (self._window(block) * fit.atom.a.size + self._panel(fit, width))
        return costs.even_sizes(fit.blocks, [fit.blocks if fit.channels.across_groups else self.costs.l2_room / each])

    def check(self, knobs: GatherKnobs) -> None:
        require_choice("lanes", knobs.lanes, ("channels", "groups", "sum"))
        for name in ("pack_source", "filter_outside", "by_line", "stream"):
            require_choice(name, getattr(knobs, name), (False, True))
        require_count("tile_height", knobs.tile_height, 32)
        require_count("tile_width", knobs.tile_width, min(self._channels(knobs.lanes).vectors, 8))
        fit = self.fit(knobs.lanes, knobs.tile_width)
        require_block(knobs.block, [MAX_ROWS, *self.sizes[1:]])
        require(math.prod(knobs.block) <= MAX_ROWS, f"block has more than {MAX_ROWS} points")
        require_count("columns", knobs.columns, ceil_div(fit.channels.vectors, knobs.tile_width))
        require_count("chunk", knobs.chunk, fit.blocks)
        require_count("skipped_axes", knobs.skipped_axes, len(self.walks) * (self.problem.padding_mode == "zeros"), 0)
        require_choice("filter", knobs.filter, ["in place"] * fit.filter_in_place + ["per item", "shared"])
        require_count("threads", knobs.threads, MAX_EXTENT)
        require(
            not knobs.by_line or self._pieces(knobs.skipped_axes)[-1] <= 4 * _MAX_LINE_PIECES,
            "too many pieces for by_line",
        )
        padded = any(walk.is_padded for walk in self.walks[knobs.skipped_axes :])
        in_place = fit.source_in_place and not (padded and fit.atom.depth > 1)
        require(knobs.pack_source or in_place, "this source cannot be read in place; set pack_source")

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        problem, model, fit = self.problem, self.costs, self.fit(knobs.lanes, knobs.tile_width)
        channels, atom, width = fit.channels, fit.atom, knobs.tile_width
        columns = ceil_div(channels.vectors, width)
        pixel_blocks = math.prod(map(ceil_div, self.sizes, knobs.block))
        channel_blocks, chunks = ceil_div(columns, knobs.columns), ceil_div(fit.blocks, knobs.chunk)
        per_step, per_chunk = self._sweeps(
            knobs.lanes, knobs.tile_height, width, knobs.block, knobs.skipped_axes, knobs.by_line
        )
        penalty = fit.source_penalty * (not knobs.pack_source) + fit.filter_penalty * (knobs.filter == "in place")
        steps = ceil_div(channels.others, atom.depth) * (1 + penalty) + 0.3 * fit.blocks * (fit.block > 1)
        arithmetic = channels.groups * columns * (per_step * steps + per_chunk * (2 * chunks - 1))

        source, weights, result = self.source.bytes, problem.filter.bytes, problem.destination.bytes
        footprint = source + weights + result
        window = self._window(knobs.block) * channels.others * (channels.along if channels.across_groups else 1)
        read = window * pixel_blocks * channels.groups * (1 if channels.across_groups else channel_blocks)
        own_weights = weights / channels.groups / channel_blocks
        own_result = result / channels.groups / channel_blocks / pixel_blocks
        own_source = window * self.source.element.size / (channel_blocks if channels.across_groups else 1)
        stays = own_source + own_result + (own_weights if knobs.filter_outside else weights) <= model.l2_room
        filter_traffic = model.fetch(weights * (min(knobs.threads, pixel_blocks) if stays else pixel_blocks), weights)
        source_traffic = model.fetch(read * self.source.element.size, footprint)
        if not knobs.filter_outside and own_source + own_weights + own_result <= model.l2_room:
            source_traffic /= 1 if channels.across_groups else (1 + channel_blocks) / 2
        # Short runs give the hardware prefetcher no time to start.
        source_traffic *= 1 + 4 / math.prod(knobs.block)
        if channels.across_groups:
            source_traffic *= model.waste(
                width * channels.lanes * (knobs.columns if knobs.pack_source else 1), self.source
            )
        spills = chunks > 1 and own_result + own_source / chunks > model.l2_room
        traffic = filter_traffic + model.fetch(
            (1 if knobs.stream else 1.5)
            * model.waste(width * channels.lanes, problem.destination)
            * result
            * (2 * chunks - 1 if spills else 1),
            footprint,
        )

        copying = 0.0
        if knobs.pack_source:
            copying += (
                model.copy(read, channels.lanes if channels.across_groups else min(fit.block, 8), fit.source_copy)
                + source_traffic
            )
        else:
            traffic += source_traffic
        filter_copy = model.copy(weights / problem.filter.element.size, channels.lanes, fit.filter_copy)
        if knobs.filter == "per item":
            copying += filter_copy * pixel_blocks + 0.5 * filter_traffic
        elif knobs.filter == "shared" and not problem.constant_filter:
            copying += filter_copy + model.fetch(2.5 * weights, footprint) + 2000 * knobs.threads
        if fit.result_copy:
            copying += model.copy(result / problem.destination.element.size, channels.lanes, fit.result_copy)
            copying += model.fetch(result, footprint) * (own_result > model.l2_room / 2)
        return Estimate(arithmetic, copying, traffic, pixel_blocks * channel_blocks * channels.groups, knobs.threads)

    def lower(self, knobs: GatherKnobs) -> Program:
        return gather_program(self.problem, self.source, self.walks, self.fit(knobs.lanes, knobs.tile_width), knobs)

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        fit = self.fit(knobs.lanes, knobs.tile_width)
        channels, accumulators = fit.channels, knobs.tile_height * knobs.tile_width
        chunk = min(knobs.chunk * fit.block, channels.others)
        window = self._window(knobs.block) * chunk * fit.atom.a.size
        pieces = math.prod(self._pieces(knobs.skipped_axes))
        return [
            f"tile: {knobs.tile_height} pixels by {knobs.tile_width} vectors of {channels.lanes} channels"
            f"{' across groups' * channels.across_groups}, so {accumulators} {fit.atom.name} sums stay in "
            f"{self.target.registers} registers",
            f"work item: {'x'.join(map(str, knobs.block))} images and pixels by {knobs.columns} columns of tiles, "
            f"{chunk} channels at a time, so {window / 1024:.0f} KiB of source and "
            f"{self._panel(fit, knobs.tile_width) * chunk / 1024:.0f} KiB of filter are reused from L2",
            f"order: neighbouring items share their {'filter' if knobs.filter_outside else 'source'}",
            f"source: {'copied for each item' if knobs.pack_source else 'read in place'}, in {pieces} pieces "
            f"(stride phases{' and borders, whose padding is skipped' * (knobs.skipped_axes > 0)})",
            f"filter: {'read in place' if knobs.filter == 'in place' else f'repacked along the lanes, {knobs.filter}'}",
            "result: " + (f"{fit.result_copy} from a private block" if fit.result_copy else "stored from registers"),
        ]

    def _channels(self, lanes: str) -> Channels:
        return Channels(self.problem, self.target, self.problem.result == "narrow", lanes == "groups", lanes == "sum")

    def _atom(self, lanes: str) -> Atom:
        atoms = self.problem.atoms(self.target, self.source, self.problem.filter)
        if lanes == "channels" and self._channels(lanes).others > 1:
            return atoms[0]
        return atoms[-1].folded(self.target) if lanes == "sum" else atoms[-1]

    def _fit(self, lanes: str, width: int) -> Fit:
        problem, source, channels, atom = self.problem, self.source, self._channels(lanes), self._atom(lanes)
        across_groups = channels.across_groups
        depth, weights = atom.depth, problem.filter
        # Sum over blocks of channels within which both operands step evenly, if there are any.
        for inner in [
            min(16 // depth, ceil_div(channels.others, depth)),
            *(n // depth for n in (8, 4) if depth <= n < channels.others),
        ]:
            probe = Probe(channels, width, inner, depth)
            a = channels.other_at(source, probe.place, 0, *probe.origin)
            b = channels.filter_at(weights, probe.place, *probe.origin)
            if a.offset.stride(probe.inner) is not None:
                break
        whole_groups = channels.others % depth == 0
        paired_a = a.offset.stride(probe.member) == 1 and (
            whole_groups or (problem.groups == 1 and source.capacity(1) % depth == 0)
        )
        paired_b = b.offset.stride(probe.member) == 1 and probe.is_contiguous(b, depth) and not b.guards
        summed_axis = 1 if channels.along_narrow else 0
        paired_b &= whole_groups or (
            (summed_axis == 1 or problem.groups == 1) and weights.capacity(summed_axis) % depth == 0
        )
        result = channels.along_at(problem.destination, probe.place, 0, *probe.origin)
        a_step, b_step = a.offset.stride(probe.inner), b.offset.stride(probe.inner)
        if across_groups:
            source_penalty = 0.0 if probe.is_contiguous(a) and not a.guards else 2.0
        else:
            source_penalty = 1.0 if a_step is None else self.costs.stride_penalty(a_step * source.element.size)
        filter_penalty = 0.3 if b_step is None else self.costs.stride_penalty(b_step * weights.element.size)
        filter_penalty += 0.5 * bool(b.guards) + 5 * (not probe.is_contiguous(b, depth))
        return Fit(
            channels,
            atom,
            inner * depth,
            source_in_place=not source.zero_point and problem.padding_mode == "zeros" and (depth == 1 or paired_a),
            filter_in_place=not weights.zero_point and (depth == 1 or paired_b),
            source_penalty=source_penalty + (source.element != atom.a) * (0.2 if across_groups or atom.folds else 1),
            filter_penalty=filter_penalty + 0.15 * (weights.element != atom.b),
            source_copy=probe.copy_kind(
                a, source, probe.lane if across_groups else probe.member if depth > 1 else probe.inner
            ),
            filter_copy=probe.copy_kind(b, weights),
            result_copy="" if probe.is_contiguous(result) else probe.copy_kind(result, problem.destination),
        )

    def _count_sweeps(
        self, lanes: str, height: int, width: int, block: tuple[int, ...], skipped: int, by_line: bool
    ) -> tuple[float, float]:
        """For one column of tiles over all pixels: (cycles for each channel summed, cycles for each chunk)."""
        runs = {1: (1, 1)}
        for i, walk in enumerate([Walk(Axis(self.sizes[0], self.sizes[0], 1)), *self.walks]):
            grown: dict[int, tuple[int, int]] = {}
            for (rows, (count, taps)), (length, more) in itertools.product(
                runs.items(), walk.census(block[i], 0 < i <= skipped).items()
            ):
                lines, longer = (length, 1) if by_line and i < len(self.walks) else (1, rows * length)
                known = grown.get(longer, (0, 0))
                grown[longer] = (known[0] + count * more[0] * lines, known[1] + taps * more[1] * lines)
            runs = grown
        atom, per_step, per_chunk = self.fit(lanes, width).atom, 0.0, 0.0
        for rows, (count, taps) in runs.items():
            step, ends = self.costs.sweep(atom, rows, height, width, by_line or lanes != "groups")
            if by_line:  # short unrolled sums, which overlap each other
                step, ends = min(step, 1.2 * rows * width / atom.per_cycle + 0.5), ends / 3
            else:
                step += ceil_div(rows, height) * 2 * (self.fit(lanes, width).block == 1)
                ends += costs.CALL_CYCLES + 2 * rows * (sum(size > 1 for size in block) > 1)
            ends += 3 * rows * width * atom.folds
            per_step, per_chunk = per_step + step * taps, per_chunk + ends * count
        return per_step, per_chunk

    def _window(self, block: tuple[int, ...]) -> int:
        return block[0] * math.prod(walk.window(size) for walk, size in zip(self.walks, block[1:], strict=True))

    def _panel(self, fit: Fit, width: int) -> int:
        """Bytes of filter that one column of tiles reads for each channel summed."""
        return self.problem.taps * width * fit.channels.lanes * fit.atom.b.size
