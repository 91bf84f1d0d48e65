"""Which channels run along a vector's lanes, and where that puts each operand's elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Guard, Range, Step, Store, doubtful, whole
from convplan.codegen.ir.index import Index, Int, ceil_div, index, minimum, variable
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Map, Tile
from convplan.codegen.ir.views import View
from convplan.codegen.targets.atoms import Atom
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.layout import default_block
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.cost.factors import Factors


class ChannelIndex(NamedTuple):
    """A group, a channel along the lanes, and a channel of the other activation tensor within that group."""

    group: Index
    along: Index
    other: Index


@dataclass(frozen=True)
class Channels:
    """How a layer's channels map to vectors. The lanes run along the channels of one activation tensor.

    Ordinarily the lanes stay within a group, so they all meet the same element of the other tensor. With
    `across_groups` they run through all channels as if there were one group, and each lane meets its own element. That
    is how depthwise layers and narrow groups fill a vector.
    """

    problem: Contraction
    target: CpuTarget
    along_narrow: bool
    across_groups: bool
    one_lane: bool = False  # for an atom that fills its vectors from the sum
    overlaps: bool = False  # the last column of tiles starts early, so that it is full and needs no masks

    @cached_property
    def per_group(self) -> int:
        """Channels in one group of the tensor that the lanes run along."""
        view = self.problem.narrow if self.along_narrow else self.problem.wide
        return view.axes[1].size // self.problem.groups

    @cached_property
    def others(self) -> int:
        """Channels in one group of the other tensor."""
        view = self.problem.wide if self.along_narrow else self.problem.narrow
        return view.axes[1].size // self.problem.groups

    @cached_property
    def groups(self) -> int:
        """The number of groups that are left to loop over."""
        return 1 if self.across_groups else self.problem.groups

    @cached_property
    def along(self) -> int:
        """Channels that the lanes run through in each of `groups`."""
        return self.per_group * self.problem.groups // self.groups

    @cached_property
    def lanes(self) -> int:
        return 1 if self.one_lane else default_block(self.along, self.target.vector_bytes // self.problem.total.size)

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.along, self.lanes)

    @cached_property
    def block(self) -> int:
        """How many of the other tensor's channels are kept together."""
        return min(self.others, 16)

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.others, self.block)

    @property
    def is_depthwise(self) -> bool:
        return self.per_group == 1 and self.others == 1

    def tile(self, atom: Atom, height: int, width: int) -> Tile:
        return Tile(atom, height, whole("vector", width), whole("lane", self.lanes))

    def describe_tile(self, atom: Atom, height: int, width: int, rows: str) -> str:
        lanes = f"{atom.depth} summed channels" if atom.sums_across_lanes else f"{self.lanes} channels"
        if self.across_groups:
            lanes += " across groups"
        return (
            f"tile: {height} {rows} by {width} vectors of {lanes}, "
            f"so {height * width} {atom.name} sums stay in {self.target.registers} registers"
        )

    def in_column(self, column: Index, tile: Tile) -> Index:
        """The channel in one lane of one vector of a column of tiles."""
        first = self.first_of(column, tile.vector.count.constant)
        return first + tile.vector.variable * self.lanes + tile.lane.variable

    def in_block(self, block: Index, size: int, depth: int) -> tuple[Range, Index]:
        """The loop over a block of `size` channels of the other tensor, `depth` at a time, and its current channel."""
        steps = size // depth
        steps_left = ceil_div(self.others, depth) - block * steps
        inner = Range(variable("inner", steps), minimum(steps, steps_left))
        return inner, block * size + inner.variable * depth

    def in_chunk(self, blocks: int) -> int:
        """How many of the other tensor's channels a chunk of this many blocks holds."""
        return min(blocks * self.block, self.others)

    def first_of(self, column: Index, width: int) -> Index:
        first = column * width * self.lanes
        return minimum(first, self.along - width * self.lanes) if self.overlaps else first

    def flat(self, place: ChannelIndex) -> Index:
        """The lanes' channel, counted through all groups."""
        return place.group * self.along + place.along

    def exists(self, place: ChannelIndex) -> Guard:
        return Guard(place.along, self.along)

    def along_at(self, view: View, place: ChannelIndex, image: Int, *position: Int) -> Access:
        """An element of the tensor that the lanes run along. Unused lanes of its last block may be touched."""
        room = view.capacity(1) if self.groups == 1 else self.along
        return view.at(image, self.flat(place), *position).guarded(Guard(place.along, room))

    def other_at(self, view: View, place: ChannelIndex, image: Int, *position: Int) -> Access:
        """An element of the other activation tensor."""
        access = view.at(image, self._group(place) * self.others + place.other, *position)
        if not self.across_groups:
            return access
        room = view.capacity(1) // self.others * self.per_group
        return access.guarded(Guard(place.along, room))

    def prologue_at(self, place: ChannelIndex, image: Index, guards: Sequence[Guard]) -> tuple[Step, ...]:
        """The prologue's steps for the element of the source that `other_at` names."""
        prologue, channel = self.problem.prologue, self._group(place) * self.others + place.other
        return prologue.steps(self.problem.source.element, image, channel, guards) if prologue else ()

    def within_filter(self, view: View, place: ChannelIndex) -> ChannelIndex:
        """Clamp `place` for a tile that reads the filter in place, so that vectors past the last repeat that one.

        Their sums are never stored, and masking them instead can cost hundreds of cycles a load.
        """
        room = view.capacity(0 if self.along_narrow else 1) if self.groups == 1 else self.along
        if self.across_groups or room % self.lanes or not doubtful([Guard(place.along, room)]):
            return place
        vector, lane = divmod(place.along, self.lanes)
        return place._replace(along=minimum(vector, room // self.lanes - 1) * self.lanes + lane)

    def filter_at(self, view: View, place: ChannelIndex, *taps: Int) -> Access:
        if self.along_narrow:
            room = view.capacity(0) if self.groups == 1 else self.along
            return view.at(self.flat(place), place.other, *taps).guarded(Guard(place.along, room))
        if self.across_groups:
            within = place.along % self.per_group
            room = view.capacity(0) // self.others * self.per_group
        else:
            within = place.along
            room = view.capacity(1)
        return view.at(self._group(place) * self.others + place.other, within, *taps).guarded(Guard(place.along, room))

    def filter_copy(
        self, place: ChannelIndex, source: Access, spans: Sequence[Range], to: Access, prefetch: int
    ) -> Map:
        """The copy of the filter that subtracts its zero point, and has zeros past the other tensor's last channel."""
        source = source.guarded(Guard(place.other, self.others))
        zero_point = self.problem.filter.zero_point_at(self.flat(place))
        steps = (Step("sub", zero_point.guarded(*source.guards, self.exists(place))),) if zero_point else ()
        return Map(spans, source, Store(to, steps), to.buffer.element, prefetch=prefetch)

    def other_is_stored(self, view: View, place: ChannelIndex) -> Guard:
        """The guard for a channel of the other tensor. It lets unused lanes be read where those count as zeros."""
        return Guard(place.other, view.capacity(1) if self.problem.groups == 1 and not view.zero_point else self.others)

    def _group(self, place: ChannelIndex) -> Index:
        return place.along // self.per_group if self.across_groups else place.group


class LayoutProbe:
    """Finds how an operand lies under a tile, by building its access for an arbitrary group, column and channel."""

    def __init__(self, channels: Channels, width: int, inner: int = 1, depth: int = 1) -> None:
        self.lane = variable("lane", channels.lanes)
        self.inner = variable("inner", inner)  # a step of the innermost loop over the other tensor's channels
        self.member = variable("member", depth)  # one of the channels that an atom takes in a step
        column = variable("column", ceil_div(channels.vectors, width))
        outer = variable("outer", ceil_div(channels.others, inner * depth))
        other = (outer * inner + self.inner) * depth + self.member
        along = channels.first_of(column, width) + variable("vector", width) * channels.lanes + self.lane
        self.place = ChannelIndex(variable("group", channels.groups), along, other)
        self.origin = [index(0)] * len(channels.problem.axes)

    def is_contiguous(self, access: Access, depth: int = 1) -> bool:
        has_one_lane = not self.lane.terms
        return has_one_lane or access.offset.stride(self.lane) == depth

    def vector_penalty(self, factors: Factors, access: Access, depth: int = 1) -> float:
        """The slowdown of an inner loop that has to mask or gather this vector."""
        masking = factors.masked if access.guards else 0.0
        gathering = 0 if self.is_contiguous(access, depth) else factors.gathered
        return masking + gathering

    def copy_kind(self, access: Access, view: View, lane: Index | None = None) -> str:
        """How a `Map` would pack `access`, an element of `view`: "straight", "transposed" or "scattered"."""
        lane = self.lane if lane is None else lane
        if access.is_compact(lane):
            return "straight"
        innermost = [axis.factors[-1] for axis in view.axes]
        long_runs = any(stride == 1 and typical(extent) >= 4 for extent, stride in innermost)
        return "transposed" if long_runs and access.offset.stride(lane) is not None else "scattered"
