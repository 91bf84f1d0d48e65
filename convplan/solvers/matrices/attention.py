"""Attention on a CPU. The lanes are queries, so the softmax never has to combine lanes.

pack the keys and values
for each work item (image, head, one tile's width of queries):
    pack the queries
    for each chunk of keys:
        scores[key, query] = keys . queries + mask
        turn the scores into weights, relative to the greatest score so far
        sums[channel, query] = sums * (how much that has grown) + values . weights
    divide the sums by the total of the weights
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convplan.codegen.ir.access import ONCE, Access, Guard, Range, Step, Store, in_blocks, whole
from convplan.codegen.ir.index import Index, ceil_div, minimum, round_up
from convplan.codegen.ir.program import Program, each_item
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Contract, Loop, Map, Statement
from convplan.codegen.ir.views import in_order_of, packed
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.checks import MAX_EXTENT
from convplan.problem.companions.attention import AttentionDescriptor
from convplan.solvers.common.blocking import even_size
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require_count, require_tile
from convplan.solvers.matrices.base import MatrixSolver, broadcast_at, lanes_of

_MOST_KEYS = 1024  # in a chunk
_USUAL_KEYS = 128  # their scores then about fill L1
_SOFTMAX_INSTRUCTIONS = 18  # for each vector of scores


@dataclass(frozen=True, kw_only=True)
class AttentionKnobs:
    tile_height: int  # keys, or channels of the values
    tile_width: int  # vectors of queries
    keys: int  # in a chunk
    threads: int


class AttentionLowering:
    def __init__(self, solver: AttentionSolver, knobs: AttentionKnobs) -> None:
        self.desc: AttentionDescriptor = solver.descriptor
        desc, self.views, self.working = self.desc, solver.problem.views, solver.problem.working
        self.solver, self.tile = solver, solver.tile(knobs)
        batch, _, queries = desc.input_shape
        self.image, self.head = whole("image", batch), whole("head", desc.heads)
        self.key_head = whole("key head", desc.key_heads)
        self.columns = whole("column", ceil_div(queries, knobs.tile_width * solver.lanes))
        self.query, self.is_query, self.lanes = lanes_of(self.tile, self.columns.variable, queries)
        self.chunks, self.keys = in_blocks("key", desc.key_shape[2], knobs.keys)
        self.channels, self.value_channels = whole("channel", desc.head_size), whole("value channel", desc.value_size)
        self.packing_items = [self.image, self.key_head, self.chunks]
        self.scores = self.private("scores", self.keys)
        self.mask = self.private("mask_block", self.keys) if desc.mask_replaces else self.scores
        self.sums = self.private("sums", self.value_channels)
        self.greatest, self.total, self.decline = map(self.private, ("greatest", "total", "decline"))

    def private(self, name: str, *spans: Range) -> Access:
        """A buffer with an element for each query at each point of `spans`."""
        return packed(name, self.working, "private", [*spans, *self.lanes])

    def program(self) -> Program:
        scaled = self.private("queries", self.channels)
        pack_queries = self.copy("input", self.head, self.channels, self.lanes, scaled, self.query, self.is_query)
        scaling = (Step("times", numbers=(self.desc.scale,)),)
        pack_queries = Map(pack_queries.ranges, pack_queries.source, Store(scaled, scaling), self.working)

        mask, store = self._mask()
        pack_keys, prepare_queries, score = self.scoring(scaled, store)
        earlier = Step("add", self.sums, scale=self.decline)
        pack_values, mix = self.mixing(Store(self.sums, (earlier,)))
        chunk = [*mask, score, self._weights(), *mix]
        shared_head = self.head.variable // (self.desc.heads // self.desc.key_heads)
        key_head = Range(self.key_head.variable, ONCE.count, shared_head)
        item = [
            pack_queries,
            *prepare_queries,
            *self._start(),
            Loop([key_head, self._chunks()], chunk),
            *self._finish(),
        ]
        return Program(
            [
                each_item("pack_keys", self.packing_items, [*pack_keys, *pack_values]),
                each_item("attention", [self.image, self.head, self.columns], item),
            ]
        )

    def scoring(self, queries: Access, store: Store) -> tuple[list[Statement], list[Statement], Contract]:
        """What packs a chunk of the keys, what prepares a work item's queries, and the product of the two."""
        keys = packed("keys", self.working, "shared", [*self.packing_items, self.keys, self.channels])
        pack = self.copy("key", self.key_head, self.channels, [self.keys], keys, self.keys.variable)
        return [pack], [], Contract(self.tile, [self.keys], ONCE, [self.channels], keys, queries, store)

    def mixing(self, store: Store) -> tuple[list[Statement], list[Statement]]:
        """What packs a chunk of the values, and what multiplies them by the weights."""
        values = packed("values", self.working, "shared", [*self.packing_items, self.keys, self.value_channels])
        pack = self.copy("value", self.key_head, self.value_channels, [self.keys], values, self.keys.variable)
        tile = self.tile._replace(atom=self.solver.float_atom)
        return [pack], [Contract(tile, [self.value_channels], ONCE, [self.keys], values, self.scores, store)]

    def copy(
        self, role: str, head: Range, channels: Range, tokens: Sequence[Range], to: Access, token: Index, *guards: Guard
    ) -> Map:
        """Pack one head of a role."""
        place, spans = self._of_head(role, head, channels, token, tokens)
        return Map(spans, place.guarded(*guards), Store(to), self.working)

    def _of_head(
        self, role: str, head: Range, channels: Range, token: Index, tokens: Sequence[Range]
    ) -> tuple[Access, list[Range]]:
        place = self.views[role].at(self.image.variable, head.variable * channels.count + channels.variable, token)
        return place, in_order_of(place, [*tokens, channels])

    def _chunks(self) -> Range:
        """The chunks that a work item's queries may attend to."""
        if not self.desc.causal:
            return self.chunks
        queries = (self.columns.variable + 1) * self.tile.vector.count * self.tile.lane.count
        return self.chunks._replace(count=minimum(self.chunks.count, ceil_div(queries, self.keys.count.high)))

    def _mask(self) -> tuple[list[Statement], Store]:
        """What packs the mask, and the store of the scores. A mask that is added lies where the scores will be."""
        if "mask" not in self.views:
            return [], Store(self.scores)
        mask = broadcast_at(self.views["mask"], self.image.variable, self.head.variable, self.query, self.keys.variable)
        spans = [self.keys, *self.lanes]
        if self.views["mask"].axes[2].size != 1:
            mask, spans = mask.guarded(self.is_query), in_order_of(mask, spans)
        steps = () if self.desc.mask_replaces else (Step("add", self.mask),)
        return [Map(spans, mask, Store(self.mask), self.working)], Store(self.scores, steps)

    def _start(self) -> list[Statement]:
        code = Recorder(self.tile.lane.variable)
        lowest = float(np.finfo(self.working.dtype).min)  # finite, so that a score of minus infinity gets no weight
        for _ in code.loop(self.tile.vector, unroll=0):
            code.write(Store(self.greatest), code.constant(lowest, self.working))
            code.write(Store(self.total), code.constant(0, self.working))
        return [code.routine, Map([self.value_channels, *self.lanes], None, Store(self.sums), self.working)]

    def _weights(self) -> Routine:
        code, working = Recorder(self.tile.lane.variable), self.working
        vectors = range(self.tile.vector.count.constant)

        def at(access: Access, vector: int) -> Access:
            return access.given(self.tile.vector.variable, vector)

        def score(vector: int) -> Recorded:
            value = code.reload(at(self.scores, vector), working)
            if self.desc.mask_replaces:
                value = replaced(value, code.reload(at(self.mask, vector), working))
            is_earlier = Guard(self.query - self.keys.variable, MAX_EXTENT).given(self.tile.vector.variable, vector)
            return value.where([is_earlier], -np.inf) if self.desc.causal else value

        before = [code.reload(at(self.greatest, vector), working) for vector in vectors]
        cells = [code.cell(each) for each in before]
        for _ in code.loop(self.keys, unroll=0):
            for vector, cell in enumerate(cells):
                cell.value = score(vector).apply("greater", cell.value)  # this may miss a NaN, but the total does not
        greatest = [cell.value for cell in cells]
        totals = [code.cell(code.constant(0, working)) for _ in vectors]
        for _ in code.loop(self.keys, unroll=0, are_apart=True):
            for vector, total in enumerate(totals):
                weight = (score(vector) - greatest[vector]).apply("flushed decay")
                code.write(Store(at(self.scores, vector)), as_factor(weight, self.desc))
                total.value += weight
        for vector, total in enumerate(totals):
            decline = (before[vector] - greatest[vector]).apply("flushed decay")
            so_far = code.reload(at(self.total, vector), working)
            code.write(Store(at(self.total, vector)), so_far.fma(decline, total.value))
            code.write(Store(at(self.decline, vector)), as_factor(decline, self.desc))
            code.write(Store(at(self.greatest, vector)), greatest[vector])
        return code.routine

    def _finish(self) -> list[Statement]:
        code = Recorder(self.tile.lane.variable)
        for _ in code.loop(self.tile.vector, unroll=0):
            factor = reciprocal_of_total(code.load(self.total, self.working), self.desc)
            for _ in code.loop(self.value_channels, unroll=0):
                code.write(Store(self.sums), code.reload(self.sums, self.working) * factor)
        place, spans = self._of_head("output", self.head, self.value_channels, self.query, self.lanes)
        return [code.routine, Map(spans, self.sums, Store(place.guarded(self.is_query)), self.working)]


def replaced(score: Recorded, mask: Recorded) -> Recorded:
    return mask.eq(0).select(score, mask)


def as_factor(weight: Recorded, desc: AttentionDescriptor) -> Recorded:
    """A weight as it multiplies the values. The total always keeps a NaN, which then stands for the whole row."""
    return weight.is_nan().select(weight.like(0), weight) if desc.nan_to_zero else weight


def reciprocal_of_total(total: Recorded, desc: AttentionDescriptor) -> Recorded:
    """What turns weights into shares. Their total is zero only if every key is masked."""
    factor = as_factor(total.like(1) / total, desc)
    return total.eq(0).select(total, factor) if desc.all_masked == "zero" or desc.nan_to_zero else factor


class AttentionSolver(MatrixSolver[AttentionKnobs]):
    name, knob_type = "attention", AttentionKnobs
    descriptor_type = AttentionDescriptor
    sum_knobs = ("keys",)
    lowering_type: type[AttentionLowering] = AttentionLowering

    @property
    def mixing_atom(self) -> Atom:
        """What multiplies the values by the weights."""
        return self.float_atom

    def candidates(self) -> Iterator[AttentionKnobs]:
        desc = self.descriptor
        keys = round_up(even_size(typical(desc.key_shape[2]), _USUAL_KEYS), 2)
        threads = self.costs.useful_threads(typical(desc.flops) / self.lanes / 4)
        for height, width in self.tiles(max(keys, desc.value_size), desc.input_shape[2]):
            yield AttentionKnobs(tile_height=height, tile_width=width, keys=keys, threads=threads)

    def check(self, knobs: AttentionKnobs) -> None:
        require_tile(knobs, 8)
        require_count("keys", knobs.keys, _MOST_KEYS)

    def estimate(self, knobs: AttentionKnobs) -> Estimate:
        desc, model = self.descriptor, self.costs
        (batch, _, queries), length = map(typical, desc.input_shape), typical(desc.key_shape[2])
        items = batch * desc.heads * ceil_div(queries, knobs.tile_width * self.lanes)
        keys = min(knobs.keys, length)
        per_chunk = keys * knobs.tile_width * _SOFTMAX_INSTRUCTIONS * self.target.vector_cycles / 3
        for atom, rows, terms in ((self.atom, keys, desc.head_size), (self.mixing_atom, desc.value_size, keys)):
            step, ends = model.sweep(atom, rows, knobs.tile_height, knobs.tile_width, shares_a=True)
            per_chunk += step * ceil_div(terms, atom.depth) + ends
        footprint = sum(view.bytes for view in self.problem.views.values())
        copying = model.copy(footprint / self.problem.working.size, self.lanes, "transposed")
        arithmetic = items * per_chunk * length / keys * (0.5 if desc.causal else 1)
        return model.estimate(arithmetic, copying, model.fetch(footprint, footprint), items, knobs.threads)

    def lower(self, knobs: AttentionKnobs) -> Program:
        return self.lowering_type(self, knobs).program()

    def reasons(self, knobs: AttentionKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} keys or channels by {knobs.tile_width} vectors of {self.lanes} queries",
            f"work item: one head of {knobs.tile_width * self.lanes} queries, by {knobs.keys} keys at a time",
        ]
