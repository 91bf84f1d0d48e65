"""The gather solver's knobs, and what follows from the layouts before any blocking is chosen."""

from __future__ import annotations

from dataclasses import dataclass, replace

from convplan.codegen.ir.access import Access, Buffer
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.views import View
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.solvers.common.blocking import count_blocks
from convplan.solvers.common.channels import Channels, LayoutProbe
from convplan.solvers.common.walks import Walk
from convplan.solvers.cost.cpu import Costs

_BLOCKS = (16, 8, 4)  # source channels in the innermost loop


@dataclass(frozen=True, kw_only=True)
class GatherKnobs:
    lanes: str  # what a vector holds: a group's result "channels", channels across "groups", or terms of the "sum"
    tile_height: int  # pixels in a register tile
    tile_width: int  # vectors in a register tile
    by_line: bool = False  # a tile stays within one image row, whose pieces each get code of their own
    block: tuple[int, ...]  # images, then points along each axis, in a work item
    columns: int  # columns of tiles in a work item
    chunk: int  # blocks of source channels summed at a time
    pack_source: bool
    skipped_axes: int = 0  # along this many leading axes, taps that fall in padding are left out
    pack_filter: str  # "in place", or repacked "per item" or once, "shared"
    filter_outside: bool = False  # neighbouring work items share their filter, not their source
    prefetch: bool = False  # the filter's next panel is fetched while this one is in use
    bypass_cache: bool = False  # results go straight to memory
    threads: int


class GatherOperands:
    """How the operands lie under tiles of one width."""

    filter_zero_point: Buffer | None = None  # set if it is left in the filter's bytes, and taken out of the sums

    def __init__(self, problem: Contraction, costs: Costs, lanes: str, width: int) -> None:
        self.problem = problem
        self.costs = costs
        self.lanes = lanes
        self.width = width
        self.source = problem.source
        self.walks = [Walk(axis, problem.is_backward) for axis in problem.axes]
        self.sizes = [typical(size) for size in (problem.batch, *(walk.points for walk in self.walks))]
        self.channels = Channels(
            problem,
            costs.target,
            along_narrow=not problem.is_backward,
            across_groups=lanes == "groups",
            one_lane=lanes == "sum",
        )
        self.channels = replace(self.channels, overlaps=self._can_overlap())
        self.columns = ceil_div(self.channels.vectors, width)

    @cached_property
    def atom(self) -> Atom:
        atoms = self.problem.atoms(self.costs.target, self.source, self.problem.filter)
        best, plain = atoms[0], atoms[-1]
        if self.lanes == "sum":
            return plain.across_lanes(self.costs.target)
        return best if self.lanes == "channels" and self.channels.others > 1 else plain

    @cached_property
    def block(self) -> int:
        """The number of source channels in the innermost loop."""
        return (self._probe.inner.high + 1) * self.atom.depth

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.channels.others, self.block)

    @cached_property
    def panel_bytes(self) -> int:
        """The bytes of the filter that one column of tiles reads for each channel summed."""
        return self.problem.taps * self.width * self.channels.lanes * self.atom.b.size

    @property
    def spare_vectors(self) -> int:
        """The accumulators that a row needs beside its results."""
        return 1 if self.filter_zero_point else 0

    @property
    def can_skip_padding(self) -> bool:
        return self.problem.padding_mode == "zeros" and all(walk.can_be_cut for walk in self.walks)

    def meets_padding(self, skipped_axes: int) -> bool:
        """Whether any tap falls in padding that is not skipped."""
        return any(walk.is_padded for walk in self.walks[skipped_axes:])

    def filter_readers(self, knobs: GatherKnobs) -> int:
        """How many threads read each part of the filter."""
        pixel_blocks = count_blocks(self.sizes, knobs.block)
        if not knobs.filter_outside:
            return min(knobs.threads, pixel_blocks)
        parts = self.channels.groups * ceil_div(self.columns, knobs.columns)
        return min(ceil_div(knobs.threads, parts), pixel_blocks)

    def fetches_filter_together(self, knobs: GatherKnobs) -> bool:
        """Whether that is worth a stage, if the filter is not in cache."""
        is_ready = self.problem.constant_filter and knobs.pack_filter != "per item"
        return is_ready and self.costs.is_worth_fetching_together(self.problem.filter.bytes, self.filter_readers(knobs))

    def pieces(self, skipped_axes: int) -> list[int]:
        """How many pieces each axis has."""
        return [len(walk.pieces(i < skipped_axes)) for i, walk in enumerate(self.walks)]

    @cached_property
    def keeps_zero_point(self) -> bool:
        """Whether the source reaches the atom with its zero point still in it, if it has one."""
        return self.atom.a == self.source.element

    @cached_property
    def source_in_place(self) -> bool:
        """Whether the source can be read without a copy."""
        if self.problem.prologue or self.source.element.size > self.atom.a.size:  # a copy rounds it only once
            return False
        if self.problem.padding_mode != "zeros" or (self.source.zero_point and not self.keeps_zero_point):
            return False
        return self._has_neighbours(self._a, self.source, axis=1, grouped=self.problem.groups > 1, run=self.atom.depth)

    @cached_property
    def filter_in_place(self) -> bool:
        return self._filter_has_whole(self.atom.depth)

    @cached_property
    def source_penalty(self) -> float:
        """The slowdown if the source is read in place."""
        a, factors = self._a, self.costs.factors
        converts = self.source.element != self.atom.a
        if self.channels.across_groups:
            is_masked_or_gathered = a.guards or not self._probe.is_contiguous(a)
            penalty = factors.gather_masked_source if is_masked_or_gathered else 0.0
        else:
            step = a.offset.stride(self._probe.inner)
            penalty = factors.gather_irregular_source
            if step is not None:
                penalty = self.costs.stride_penalty(step * self.source.element.size)
        if converts:
            loads_vectors = self.channels.across_groups or self.atom.sums_across_lanes
            penalty += factors.gather_converted_source if loads_vectors else factors.converted_element
        return penalty

    @cached_property
    def filter_penalty(self) -> float:
        """The slowdown if the filter is read in place."""
        stored, factors = self.problem.filter.element, self.costs.factors
        step = self._b.offset.stride(self._probe.inner)
        scattering = factors.gather_irregular_filter if step is None else self.costs.stride_penalty(step * stored.size)
        converting = factors.converted_vector if stored != self.atom.b else 0
        return scattering + self._probe.vector_penalty(factors, self._b, self.atom.depth) + converting

    @cached_property
    def source_copy(self) -> str:
        """The kind of copy that packs the source."""
        probe = self._probe
        if self.channels.across_groups:
            lane = probe.lane
        elif self.atom.depth > 1:
            lane = probe.member
        else:
            lane = probe.inner
        return probe.copy_kind(self._a, self.source, lane)

    @cached_property
    def filter_copy(self) -> str:
        return self._probe.copy_kind(self._b, self.problem.filter)

    @cached_property
    def result_copy(self) -> str | None:
        """The kind of copy that moves the result out of a private block, or None if tiles can be stored in place."""
        probe = self._probe
        result = self.problem.destination
        access = self.channels.along_at(result, probe.place, 0, *probe.origin)
        return None if probe.is_contiguous(access) else probe.copy_kind(access, result)

    @cached_property
    def _probe(self) -> LayoutProbe:
        """A probe for the longest block of channels in which the source has an even stride, or else the longest."""
        for size in _BLOCKS:
            if size >= self.atom.depth:
                probe = self._probe_for(size)
                access = self.channels.other_at(self.source, probe.place, 0, *probe.origin)
                if access.offset.stride(probe.inner) is not None:
                    return probe
        return self._probe_for(_BLOCKS[0])

    def _probe_for(self, block: int) -> LayoutProbe:
        depth = self.atom.depth
        steps = min(block // depth, ceil_div(self.channels.others, depth))
        return LayoutProbe(self.channels, self.width, steps, depth)

    @cached_property
    def _a(self) -> Access:
        return self.channels.other_at(self.source, self._probe.place, 0, *self._probe.origin)

    @cached_property
    def _b(self) -> Access:
        place = self.channels.within_filter(self.problem.filter, self._probe.place)
        return self.channels.filter_at(self.problem.filter, place, *self._probe.origin)

    def _can_overlap(self) -> bool:
        """Whether the last column may overlap the one before it, which spares its masks.

        That computes some depthwise channels twice. So they must lie in one run, and nothing may count or reread the
        result.
        """
        channels = self.channels
        epilogue = self.problem.epilogue
        is_depthwise = channels.across_groups and channels.is_depthwise
        channel_axes = (self.source.axes[1], self.problem.destination.axes[1])
        in_one_run = all(len(axis.factors) == 1 and axis.stride == 1 for axis in channel_axes)
        repeatable = not (epilogue.accumulates or epilogue.residual or epilogue.batch_stats)
        return is_depthwise and in_one_run and repeatable and channels.along > self.width * channels.lanes

    def _filter_has_whole(self, run: int) -> bool:
        """Whether the atom can read the filter where it lies, `run` channels at a time."""
        weights = self.problem.filter
        b = self._b
        depth = self.atom.depth
        axis = 1 if self.channels.along_narrow else 0
        whole_vectors = depth == 1 or (self._probe.is_contiguous(b, depth) and not b.guards)
        grouped = axis == 0 and self.problem.groups > 1
        is_changed = weights.zero_point or weights.element.size > self.atom.b.size
        return not is_changed and whole_vectors and self._has_neighbours(b, weights, axis, grouped, run)

    def _has_neighbours(self, access: Access, view: View, axis: int, grouped: bool, run: int) -> bool:
        """Whether the channels that the atom takes at once lie together, and zeros complete the last `run`."""
        complete = self.channels.others % run == 0 or (not grouped and view.capacity(axis) % run == 0)
        return self.atom.depth == 1 or (complete and access.offset.stride(self._probe.member) == 1)
