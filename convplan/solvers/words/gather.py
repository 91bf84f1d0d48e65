"""The gather solver on 16-bit integers.

Each pixel of the source is scaled over a chunk of its channels as it is packed. Each tap then has an integer sum of its
own, which the scales of its pixel and of the filter turn into a float.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from convplan.codegen.ir.access import Access, Guard, Range, variables, whole
from convplan.codegen.ir.index import Index, assign, ravel, unravel
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.statements import Contract, Scaling, Statement
from convplan.codegen.ir.views import in_order_of, packed, period
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.elements import FLOAT32
from convplan.layouts.memo import cached_property
from convplan.solvers.common.blocking import even_size
from convplan.solvers.common.channels import ChannelIndex
from convplan.solvers.common.filter_home import FilterHome
from convplan.solvers.common.walks import Run
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_cost import GatherCost, ItemSizes
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering, Nest
from convplan.solvers.knobs import require, require_count
from convplan.solvers.words import cost
from convplan.solvers.words.panels import MOST_CHUNK, WordPanels
from convplan.solvers.words.scaling import BLOCK, as_vectors, as_words, atom_of, objection, scale_rows


class _Operands(GatherOperands):
    block = BLOCK
    source_in_place = filter_in_place = False

    @cached_property
    def atom(self) -> Atom:
        return atom_of(self.costs.target)

    @cached_property
    def as_floats(self) -> GatherOperands:
        return GatherOperands(self.problem, self.costs, self.lanes, self.width)


class _Lowering(GatherLowering):
    operands: _Operands

    def nest(self, axes: Sequence[Run], rows: Sequence[Range]) -> Nest:
        operands, knobs = self.operands, self.knobs
        home = FilterHome("shared", self.problem.constant_filter)
        counts = self.channels.groups, operands.columns, operands.blocks, self.problem.taps
        panels = WordPanels(self.tile, counts, knobs.chunk, home)
        tap = ravel([axis.tap for axis in axes], [axis.taps for axis in self.problem.axes])
        sum_at = self.groups.variable, self.columns.variable, self.chunks.variable, tap
        b = panels.words(sum_at, self.blocks.local, self.inner.variable)
        source_copy, a, row_norms = self._scaled_source(axes, panels)
        result_copy, store, unfinished = self._result(axes)
        contract = Contract(
            self.tile,
            rows,
            self.columns_within,
            [self.blocks, self.inner],
            a,
            b,
            store,
            unfinished,
            remaining=self.chunks.count - 1 - self.chunks.variable,
            prefetch=period(b, self.columns) if knobs.prefetch else 0,
            meanwhile=[] if self._by_column else self.source_fetches(),
            scaling=Scaling(row_norms, panels.norms(sum_at), [axis.taps for axis in axes]),
        )
        return Nest(contract, self._filter_stages(panels, home), source_copy, [], result_copy)

    def _scaled_source(self, axes: Sequence[Run], panels: WordPanels) -> tuple[list[Statement], Access, Access]:
        """The statements that pack the source, how to read it, and how to read the norm of a row."""
        block, channel = whole("packed block", self.knobs.chunk), whole("channel", BLOCK)
        place = self.place._replace(other=(self.blocks.start + block.variable) * BLOCK + channel.variable)
        copy, floats = self.pack_source(FLOAT32, place, axes, ([], [block, channel]))
        copies, vectors = as_vectors(copy, channel.variable)
        first, length = assign([(block.variable, 0), (channel.variable, 0)]), self.knobs.chunk * BLOCK
        buffer = replace(floats.buffer, name="source_norms", size=floats.buffer.size // length)
        written, read_back = (Access(buffer, each.where(first).offset // length) for each in (copy.store.to, floats))
        balance = panels.balance(self.groups.variable, self.chunks.variable, block.variable, channel.variable)
        rows = [span for span in copy.ranges if span is not block and span is not channel]
        to = as_words(copy.store.to, "source_words")
        scale = scale_rows(rows, block, channel.variable, vectors, balance, to, written)
        asked = assign([(block.variable, self.blocks.local), (channel.variable, 2 * self.inner.variable)])
        return [*copies, scale], as_words(floats, "source_words").where(asked), read_back

    def _filter_stages(self, panels: WordPanels, home: FilterHome) -> list[Stage]:
        channels, weights = self.channels, self.problem.filter
        kernel = [axis.taps for axis in self.problem.axes]

        def place_of(group: Index, column: Index, block: Index, channel: Index) -> ChannelIndex:
            return ChannelIndex(group, channels.in_column(column, self.tile), block * BLOCK + channel)

        def read(group: Index, column: Index, block: Index, tap: Index, channel: Index) -> Access:
            place = place_of(group, column, block, channel)
            stored = channels.filter_at(weights, place, *unravel(tap, kernel))
            return stored.guarded(Guard(place.other, channels.others), channels.exists(place))

        if self.operands.as_floats.filter_copy == "straight":
            return panels.stages(read)
        counts = channels.groups, self.operands.columns, self.operands.blocks, self.problem.taps, BLOCK
        spans = [whole(f"copied {number}", count) for number, count in enumerate(counts)]
        lanes = [self.tile.vector, self.tile.lane]
        to = packed("filter_panels", FLOAT32, "shared", [*spans, *lanes])
        source, (group, column, block, _, channel) = read(*variables(spans)), variables(spans)
        order = [*in_order_of(source, spans[2:4]), spans[4], *lanes]
        copy = channels.filter_copy(place_of(group, column, block, channel), source, order, to, prefetch=0)
        stages = panels.stages(lambda *point: to.where(assign(zip(variables(spans), point, strict=True))))
        return [home.stage("pack_filter", spans[:2], [copy]), *stages]


class _Cost(GatherCost):
    operands: _Operands

    def _source_packing(self, items: ItemSizes) -> float:
        floats, elements = self.operands.as_floats, items.source_elements * items.total
        is_copied = self.problem.prologue or floats.source_copy != "straight"
        copying = self.model.copy(elements, BLOCK, floats.source_copy) if is_copied else 0
        return copying + cost.scaling_rows(self.model, elements, floats.channels.others / items.chunks)

    def _filter_packing(self, knobs: GatherKnobs, items: ItemSizes, filter_traffic: float) -> float:
        if self.problem.constant_filter:
            return 0.0
        floats, elements = self.operands.as_floats, self.problem.filter.elements
        copying = 0 if floats.filter_copy == "straight" else self.model.copy(elements, BLOCK, floats.filter_copy)
        return copying + cost.scaling_filter(self.model, elements, self.footprint, knobs.threads)

    def _arithmetic(self, knobs: GatherKnobs, items: ItemSizes) -> float:
        sums = self.problem.products / self.operands.channels.others * items.chunks
        return super()._arithmetic(knobs, items) + cost.converting(self.model, sums, self.problem.taps > 1)


class WordGather(Gather):
    name = "word_gather"
    free_knobs = ()
    lane_choices = ("channels",)
    sum_knobs = ("chunk", "skipped_axes", "tile_width")  # the filter's norms are summed column by column
    operands_type = _Operands
    lowering_type = _Lowering
    cost_type = _Cost

    def limitation(self) -> str | None:
        return objection(self.problem, self.target)

    def check(self, knobs: GatherKnobs) -> None:
        super().check(knobs)
        require_count("chunk", knobs.chunk, MOST_CHUNK)
        require(knobs.pack_filter == "shared", "a filter is scaled once for all items; set pack_filter='shared'")

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        return [*super().reasons(knobs), cost.describe(f"{knobs.chunk * BLOCK} channels")]

    def _chunks(self, operands: GatherOperands, block: tuple[int, ...], packs: bool) -> list[int]:
        sizes = super()._chunks(operands, block, packs)
        return list(dict.fromkeys(even_size(operands.blocks, min(size, MOST_CHUNK)) for size in sizes))

    def _filter_modes(self, operands: GatherOperands) -> list[str]:
        return ["shared"]
