"""The attention solver on 16-bit integers. The softmax stays in float32.

Each query and each key is scaled over its head's channels. Each query's weights, and each channel of the values, are
scaled over a chunk of keys, unless there is a mask.
"""

from __future__ import annotations

from convplan.codegen.ir.access import ONCE, Access, Guard, Range, Store, whole
from convplan.codegen.ir.index import assign, ceil_div
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import INT16_PAIR, Contract, Scaling, Statement
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.elements import FLOAT32, INT16
from convplan.layouts.memo import cached_property
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.matrices.attention import AttentionKnobs, AttentionLowering, AttentionSolver
from convplan.solvers.words import cost
from convplan.solvers.words.scaling import (
    BLOCK,
    LARGE_NORM,
    MOST_TERMS,
    SMALL_NORM,
    UNIT,
    Columns,
    atom_of,
    in_pairs,
    objection_to_target,
    scale_columns,
    scale_rows,
)


class _Lowering(AttentionLowering):
    _lane = whole("packed lane", BLOCK)

    def scoring(self, queries: Access, store: Store) -> tuple[list[Statement], list[Statement], Contract]:
        pack, blocks, floats = self._in_blocks("key", self.channels)
        keys = packed("key_words", INT16, "shared", [*self.packing_items, self.keys, blocks, self._lane])
        key_norms = packed("key_norms", FLOAT32, "shared", [*self.packing_items, self.keys])
        scale_keys = scale_rows([self.keys], blocks, self._lane.variable, floats, None, keys, key_norms)
        scale_queries, pairs, words, norms = self._scaled("query", queries, self.channels)
        block, lane = divmod(2 * pairs.variable, BLOCK)
        a = keys.where(assign([(blocks.variable, block), (self._lane.variable, lane)]))
        contract = Contract(self.tile, [self.keys], ONCE, [pairs], a, words, store, scaling=Scaling(key_norms, norms))
        return [pack, scale_keys], [scale_queries], contract

    def mixing(self, store: Store) -> tuple[list[Statement], list[Statement]]:
        if self.solver.mixing_atom is self.solver.float_atom:
            return super().mixing(store)
        pack, blocks, floats = self._in_blocks("value", self.value_channels)
        scale_weights, pairs, words, norms = self._scaled("weight", self.scores, self.keys)
        _, member, source = in_pairs(floats, self.keys)
        values = packed("value_words", INT16_PAIR, "shared", [*self.packing_items, pairs, blocks, self._lane])
        value_norms = packed("value_norms", FLOAT32, "shared", [*self.packing_items, blocks, self._lane])
        columns = Columns([blocks], [pairs], member, self._lane.variable, SMALL_NORM)
        block, lane = divmod(self.value_channels.variable, BLOCK)
        of_row = assign([(blocks.variable, block), (self._lane.variable, lane)])
        scaling = Scaling(value_norms.where(of_row), norms)
        rows, a = [self.value_channels], values.where(of_row)
        contract = Contract(self.tile, rows, ONCE, [pairs], a, words, store, scaling=scaling)
        return [pack, scale_columns(columns, source, values, value_norms)], [scale_weights, contract]

    def _in_blocks(self, role: str, channels: Range) -> tuple[Statement, Range, Access]:
        """What copies a chunk of keys or values to a private buffer, its blocks of channels, and how to read those."""
        floats = packed(f"{role}_floats", FLOAT32, "private", [self.keys, channels])
        pack = self.copy(role, self.key_head, channels, [self.keys], floats, self.keys.variable)
        blocks = whole(f"{role} block", ceil_div(channels.count, BLOCK))
        channel = blocks.variable * BLOCK + self._lane.variable
        return pack, blocks, floats.given(channels.variable, channel).guarded(Guard(channel, channels.count))

    def _scaled(self, name: str, floats: Access, terms: Range) -> tuple[Routine, Range, Access, Access]:
        """What scales each query's `terms`, the range of their pairs, the integers and the norms."""
        pairs, member, source = in_pairs(floats, terms)
        words = packed(f"{name}_words", INT16_PAIR, "private", [pairs, *self.lanes])
        norms = self.private(f"{name}_norms")
        columns = Columns([self.tile.vector], [pairs], member, self.tile.lane.variable, LARGE_NORM, UNIT)
        return scale_columns(columns, source, words, norms), pairs, words, norms


class WordAttention(AttentionSolver):
    name = "word_attention"
    lowering_type = _Lowering

    @cached_property
    def atom(self) -> Atom:
        return atom_of(self.target)

    @property
    def mixing_atom(self) -> Atom:
        """A value that is masked must not change any scale, so under a mask the values stay floats."""
        return self.float_atom if self.descriptor.causal or self.descriptor.mask_shape else self.atom

    def declines(self) -> str | None:
        if self.problem.precision == "highest":
            return "precision is 'highest', or the operands are not float32"
        if self.descriptor.head_size > MOST_TERMS:
            return f"a head has more than {MOST_TERMS} channels"
        return objection_to_target(self.target)

    def estimate(self, knobs: AttentionKnobs) -> Estimate:
        floats, desc = super().estimate(knobs), self.descriptor
        scores = typical(desc.flops) / 2 / (desc.head_size + desc.value_size)
        operands = sum(self.problem.views[role].elements for role in ("input", "key", "value"))
        scaling = cost.converting(self.costs, scores, adds_on_stack=False)
        scaling += 2 * cost.scaling_rows(self.costs, operands, desc.head_size)
        if self.mixing_atom is self.atom:
            scaling = scaling * (1 + desc.value_size / knobs.keys) + cost.scaling_columns(self.costs, scores)
        return floats._replace(arithmetic=floats.arithmetic + scaling)

    def reasons(self, knobs: AttentionKnobs) -> list[str]:
        return [*super().reasons(knobs), cost.describe(f"one head's channels or {knobs.keys} keys")]
