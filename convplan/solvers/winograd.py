"""What the two Winograd solvers share: their register tiles, and the transform of an activation's input tiles."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from convplan.codegen.atoms import Atom, atoms_for
from convplan.codegen.index import Index, assign, ceil_div, ravel
from convplan.codegen.program import Access, Guard, Loop, Range, Store, Transform, whole
from convplan.codegen.views import View
from convplan.layouts.layout import MAX_EXTENT, default_block
from convplan.solvers.base import Knobs, Solver, require_count
from convplan.solvers.channels import Channels, Place, Probe
from convplan.solvers.tilings import Tiling, checked_tiling, objection, tilings


class Winograd(Solver[Knobs]):
    algorithm = "winograd"

    @cached_property
    def channels(self) -> Channels:
        return Channels(self.problem, self.target, self.problem.result != "wide", across_groups=False)

    @cached_property
    def atom(self) -> Atom:
        total = self.problem.total
        return atoms_for(self.target, total, total, total)[0]

    @cached_property
    def source(self) -> View:
        """The tensor whose tiles overlap."""
        return self.problem.narrow if self.problem.result == "wide" else self.problem.wide

    @cached_property
    def source_lanes(self) -> int:
        return default_block(self.channels.block, self.target.vector_bytes // self.problem.total.size)

    @cached_property
    def tiling(self) -> functools._lru_cache_wrapper[Tiling]:
        return functools.cache(functools.partial(Tiling, self.problem))

    @cached_property
    def scattered(self) -> dict[str, bool]:
        """Whether the lanes of the "inputs", "outputs" or "taps" have to be moved one by one."""
        problem, channels, probe = self.problem, self.channels, Probe(self.channels, 1, self.source_lanes)
        along = problem.wide if problem.result == "wide" else problem.narrow
        return {
            "inputs": channels.other_at(self.source, probe.place, 0, *probe.origin).offset.stride(probe.inner)
            not in (0, 1),
            "outputs": not probe.is_contiguous(channels.along_at(along, probe.place, 0, *probe.origin)),
            "taps": not probe.is_contiguous(channels.filter_at(problem.filter, probe.place, *probe.origin)),
        }

    def declines(self) -> str | None:
        return objection(self.problem)

    def shapes(self) -> Iterator[tuple[Tiling, int, int]]:
        """(tiling, tile height, tile width)"""
        height, width = self.costs.tiles(self.atom, self.channels.vectors, True, 1000)[0]
        return ((tiling, height, width) for tiling in tilings(self.problem))

    def check_shape(self, knobs: Any) -> Tiling:
        require_count("tile_height", knobs.tile_height, 32)
        require_count("tile_width", knobs.tile_width, min(self.channels.vectors, 8))
        require_count("threads", knobs.threads, MAX_EXTENT)
        return checked_tiling(self.problem, knobs.outputs)

    def transform_cycles(self, tiling: Tiling, side: str) -> float:
        """For one vector of one tile."""
        lanes = self.source_lanes if side == "inputs" else self.channels.lanes
        return (
            25 + 1.5 * tiling.work(side) + 0.5 * tiling.points + self.scattered[side] * tiling.plain(side) * lanes * 1.2
        )

    def transform_inputs(
        self, tiling: Tiling, group: Index, tiles: Range, blocks: Range, phase: Index, block: Index, to: Access
    ) -> Loop:
        """Write the points of `tiles` for `blocks`, which stand for a `block` of channels in a `phase`.

        `to` is in terms of `point_range`, `channel_range` and those ranges.
        """
        channels, lane = self.channels, whole("source lane", self.source_lanes)
        vector = whole("source vector", ceil_div(channels.block, self.source_lanes))
        inner = vector.variable * lane.count + lane.variable
        place = Place(group, inner * 0, block * channels.block + inner)
        positions, guards = tiling.positions("inputs", tiles.variable, phase)
        room = self.source.capacity(1) if self.problem.groups == 1 else channels.others
        source = channels.other_at(self.source, place, *positions).guarded(*guards, Guard(place.other, room))
        store = Store(at_points(tiling, to).where(assign([(self.channel_range.variable, inner)])))
        transform = Transform(tiling.mixings("inputs"), lane.variable, source, store, self.problem.total)
        return Loop([blocks, tiles, vector], [transform])

    @cached_property
    def channel_range(self) -> Range:
        """The channels of one block in a buffer of transformed inputs, which holds whole vectors."""
        return whole("channel", ceil_div(self.channels.block, self.source_lanes) * self.source_lanes)


def point_range(tiling: Tiling) -> Range:
    return whole("point", tiling.points)


def at_points(tiling: Tiling, access: Access) -> Access:
    """An access in terms of `point_range`, in terms of each axis's points."""
    spans = tiling.point_ranges
    flat = ravel([span.variable for span in spans], [span.count for span in spans])
    return access.where(assign([(point_range(tiling).variable, flat)]))
