"""What the Winograd solvers share: their register tiles, and the transform of an activation's input tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from convplan.codegen.ir.access import CACHE_LINE, Access, Range, Store, whole
from convplan.codegen.ir.index import Index, Int, ceil_div, index, round_up
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Loop, Map, Transform
from convplan.codegen.targets.atoms import Atom, atoms_for
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import INT16
from convplan.layouts.layout import default_block
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.base import CpuSolver, Knobs
from convplan.solvers.common.channels import ChannelIndex, Channels, LayoutProbe
from convplan.solvers.cost.cpu import Costs
from convplan.solvers.knobs import require_tile
from convplan.solvers.winograd.screens import widest_spread
from convplan.solvers.winograd.tile_sizes import checked_tiling, objection, tilings
from convplan.solvers.winograd.tilings import Side, Tiling

_TILES_AHEAD = 2  # a transform fetches what it will read and write this many tiles later
_PRODUCT_COST = 1.5  # the cost of a product in the transformed domain, over one in a direct kernel
_ORDINARY_SPREAD = 2.5  # in trained models: a tile's largest root mean square, over any window's largest input
MAX_PRIVATE_BYTES = 8 << 20  # the most that a candidate may take for each thread


class Winograd(CpuSolver[Knobs]):
    algorithm = "winograd"

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.channels = Channels(problem, target, along_narrow=not problem.is_backward, across_groups=False)
        self.source = problem.source  # the tensor that input tiles are cut from
        self.tiling = functools.cache(lambda sizes: Tiling(problem, sizes))

    @cached_property
    def atom(self) -> Atom:
        transformed = self.problem.total if self.problem.total.is_float else INT16
        return atoms_for(self.target, transformed, transformed, self.problem.total)[0]

    @cached_property
    def product_atom(self) -> Atom:
        """What multiplies the points. A variant may take them in another type than the transforms give."""
        return self.atom

    @cached_property
    def _product_costs(self) -> Costs:
        return self.costs.on_vectors(self.channels.lanes * self.problem.total.size)

    @cached_property
    def block(self) -> int:
        """The number of source channels that are transformed and summed together."""
        return round_up(self.channels.block, self.atom.depth)

    @cached_property
    def source_lanes(self) -> int:
        return default_block(self.block, self.target.vector_bytes // self.atom.a.size)

    @cached_property
    def channel(self) -> Range:
        """The channels of one block in a buffer of transformed inputs, which holds whole vectors."""
        return whole("channel", round_up(self.block, self.source_lanes))

    @cached_property
    def source_lane(self) -> Range:
        return whole("source lane", self.source_lanes)

    @cached_property
    def source_vector(self) -> Range:
        return whole("source vector", self.channel.count // self.source_lanes)

    @property
    def channel_in_block(self) -> Index:
        return self.source_vector.variable * self.source_lanes + self.source_lane.variable

    @property
    def is_screened(self) -> bool:
        """Whether the data is checked as the pass runs. Integer transforms need no check, as they are exact."""
        return self.problem.total.is_float and not self.problem.trusts_data

    @cached_property
    def scattered(self) -> dict[Side, bool]:
        """Whether the lanes of each side have to be moved one by one."""
        problem, channels = self.problem, self.channels
        probe = LayoutProbe(channels, 1, self.source_lanes)
        source = channels.other_at(self.source, probe.place, 0, *probe.origin)
        along = problem.wide if problem.is_backward else problem.narrow
        return {
            "inputs": source.offset.stride(probe.inner) not in (0, 1),
            "outputs": not probe.is_contiguous(channels.along_at(along, probe.place, 0, *probe.origin)),
            "taps": not probe.is_contiguous(channels.filter_at(problem.filter, probe.place, *probe.origin)),
        }

    @cached_property
    def useful_threads(self) -> int:
        return self.costs.useful_threads(self.problem.products / self.channels.lanes / 4)

    def limitation(self) -> str | None:
        return objection(self.problem)

    def scattered_activations(self) -> list[str]:
        inputs, outputs = ("narrow", "wide") if self.problem.is_backward else ("wide", "narrow")
        sides: dict[str, Side] = {inputs: "inputs", outputs: "outputs"}
        return [name for name, side in sides.items() if self.scattered[side] and self._is_plain(name)]

    def _is_plain(self, name: str) -> bool:
        """Whether a tensor is scattered by its plain layout. Reblocking cannot help groups that straddle blocks."""
        view = getattr(self.problem, name)
        per_group = view.axes[1].size // self.problem.groups
        return bool(view.is_channels_first and (self.problem.groups == 1 or per_group % 16 == 0))

    def is_local(self, knobs: Any) -> bool:
        return self.tiling(knobs.tile_outputs).is_local()

    def shapes(self) -> Iterator[tuple[Tiling, int, int]]:
        """Each tiling that is worth trying, with the height and width of the best register tile."""
        # Of the best ones, the tallest reads the transformed filter least often.
        height, width = max(self.costs.tiles(self.product_atom, self.channels.vectors, shares_a=True, rows=1000))
        return ((tiling, height, width) for tiling in tilings(self.problem))

    def check_shape(self, knobs: Any) -> Tiling:
        require_tile(knobs, self.channels.vectors)
        return checked_tiling(self.problem, knobs.tile_outputs)

    def transform_cycles(self, tiling: Tiling, side: Side) -> float:
        """Cycles to transform one vector of one tile."""
        factors = self.costs.factors
        one_by_one = 0.0
        lanes = self.source_lanes if side == "inputs" else self.channels.lanes
        if self.scattered[side]:
            one_by_one = factors.transform_lane * (0.5 if side == "taps" else 1) * tiling.plain(side) * lanes
        takes_lines = self.target.vector_bytes >= CACHE_LINE
        per_unit: float = getattr(factors, f"{side}_line_transform" if takes_lines else f"{side}_transform")
        # A point is in a cache line of its own, and many of those push each other out of L1.
        per_point = factors.transform_point + factors.transform_l1_misses * tiling.points * CACHE_LINE / self.target.l1
        vector_work = per_unit * tiling.work(side) + per_point * tiling.points
        if lanes * self.problem.total.size > self.target.datapath_bytes:
            vector_work *= self.target.vector_cycles
        elif lanes == 1:
            vector_work *= factors.transform_lone_lane
        return factors.transform_start + vector_work + one_by_one

    def sweep(self, rows: int, height: int, width: int) -> tuple[float, float]:
        """Like `Costs.sweep`, for the products of one point."""
        step, ends = self._product_costs.sweep(self.product_atom, rows, height, width, shares_a=True)
        accumulators = rows / ceil_div(rows, height) * width
        return step, ends + self.costs.factors.winograd_store_wait * accumulators * rows * width

    def fits_registers(self, knobs: Any) -> bool:
        return bool(knobs.tile_height <= self.costs.tallest(self.product_atom, knobs.tile_width))

    def transform_crowding(self, private_bytes: int) -> float:
        """The slowdown of the transforms. Their scattered points miss L2 well before a work item's buffers fill it."""
        return 1 + self.costs.factors.transform_l2_misses * min(private_bytes / self.target.l2, 2)

    def source_bytes(self, tiling: Tiling) -> float:
        """The bytes fetched to transform the source once. Tiles overlap, and their short rows defeat prefetching."""
        overlap = tiling.plain("inputs") / tiling.plain("outputs") - 1
        waste = self.costs.waste(self.channels.others, self.source)
        return self.source.bytes * waste * (1 + self.costs.factors.winograd_overlap * overlap)

    def input_vectors(self, tiling: Tiling, phases: int) -> int:
        """How many input transforms cover the source once."""
        per_tile = self.channels.groups * phases * self.channels.blocks * ceil_div(self.block, self.source_lanes)
        return typical(self.problem.batch * tiling.per_image) * per_tile

    def ahead_in_tensor(self, tiling: Tiling, side: Side) -> int:
        """How many elements ahead a transform prefetches one side's activation, or zero if it should not."""
        is_narrow = (side == "inputs") == self.problem.is_backward
        view = self.problem.narrow if is_narrow else self.problem.wide
        if self.scattered[side] or not self.costs.is_worth_fetching(view):
            return 0
        pixels = _TILES_AHEAD * tiling.sizes[-1] * (1 if is_narrow else self.problem.axes[-1].stride)
        return pixels * view.axes[-1].stride

    def ahead_in_scratch(self, points: Access, along: Index) -> int:
        """The prefetch distance in a buffer of points. Each point is a stream, too many for the hardware to follow."""
        if typical(points.buffer.size) * points.buffer.element.size <= self.target.l2 // 4:
            return 0
        return _TILES_AHEAD * (points.offset.stride(along) or 0)

    def read_inputs(self, tiling: Tiling, tile: Index, group: Index, block: Index, phase: Int) -> Store:
        """An input of one tile, in terms of `source_vector` and `source_lane`, with the steps of the prologue."""
        place = ChannelIndex(group, index(0), block * self.block + self.channel_in_block)
        positions, guards = tiling.positions("inputs", tile, source_phase=phase)
        exists = self.channels.other_is_stored(self.source, place)
        source = self.channels.other_at(self.source, place, *positions).guarded(*guards, exists)
        return Store(source, self.channels.prologue_at(place, positions[0], source.guards))

    def transform_inputs(self, tiling: Tiling, along: Index, reading: Store, to: Access, energy: Access | None) -> Loop:
        """Write the points of one tile for one block of channels. `to` is in terms of `tiling.point` and `channel`.

        The next transform is one step further `along`, so that is where this one prefetches.
        """
        store = Store(tiling.by_axis(to).given(self.channel.variable, self.channel_in_block))
        zero_point = self.source.zero_point_at()
        ahead = self.ahead_in_tensor(tiling, "inputs"), self.ahead_in_scratch(to, along)
        lane = self.source_lane.variable
        transform = Transform(tiling.mixings("inputs"), lane, reading.to, store, self.atom.a, zero_point, *ahead)
        transform = replace(transform, prologue=reading.steps, source_factor=1 / tiling.headroom, energy=energy)
        return Loop([self.source_vector], [transform])

    def copy_inputs(self, tiling: Tiling, reading: Store, to: Access) -> Map:
        """Write the inputs of one tile as they are. `to` is in terms of them and of `channel`."""
        store = reading._replace(to=to.given(self.channel.variable, self.channel_in_block))
        spans = [*tiling.elements("inputs"), self.source_vector, self.source_lane]
        return Map(spans, reading.to, store, self.atom.a)

    def passes_ordinary_data(self, tiling: Tiling, terms: int) -> bool:
        """Whether few tiles would fail their screen. Large tiles under long sums of `terms` leave too little room."""
        if not (self.is_screened and tiling.mixes_windows):
            return True
        return widest_spread(tiling.amplification, terms) >= _ORDINARY_SPREAD * math.sqrt(tiling.plain("inputs"))

    def screen_cycles(self, tiling: Tiling) -> float:
        """Cycles to screen one tile, apart from its transforms."""
        return self.costs.factors.winograd_screen if self.is_screened and tiling.mixes_windows else 0.0

    def direct_height(self, width: int) -> int:
        """The height of the direct kernel's tile. Each row has its own address, and the loops need registers too."""
        return max(min(self.atom.tallest(self.target.registers, width), self.target.pointer_registers - 2), 1)

    def most_unsafe(self, tiling: Tiling) -> Fraction:
        """The share of unsafe tiles in a block above which it is faster to multiply all its tiles directly."""
        is_reproducible = self.problem.reproducible and self.problem.result != "filter"
        if is_reproducible or any(axis.local for axis in self.problem.axes):  # no tile may change another's rounding
            return Fraction(1)
        return Fraction(max(round(16 * (1 - _PRODUCT_COST / tiling.gain)), 0), 16)

    def screening(self, tiling: Tiling) -> list[str]:
        """The lines with which `explain` describes the screens."""
        if not self.is_screened:
            return []
        filters = [] if self.problem.result == "filter" else ["a filter that is masked, whole or not finite"]
        tiles = ["a tile whose windows differ widely or that is not finite"] if tiling.mixes_windows else []
        return [f"screened: a direct kernel takes {', and '.join([*tiles, *filters])}"]
