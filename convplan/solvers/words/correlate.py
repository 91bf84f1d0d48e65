"""The correlate solver on 16-bit integers. Each channel of both operands is scaled over a block of pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from convplan.codegen.ir.access import Access, Buffer, whole
from convplan.codegen.ir.index import Index
from convplan.codegen.ir.statements import INT16_PAIR, Scaling, Statement
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.elements import FLOAT32
from convplan.layouts.memo import cached_property
from convplan.solvers.common.walks import Walk, window
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.correlate_cost import CorrelateCost
from convplan.solvers.direct.correlate_operands import ActivationOperand, CorrelateKnobs, CorrelateOperands
from convplan.solvers.direct.correlate_program import CorrelateLowering
from convplan.solvers.knobs import require
from convplan.solvers.words import cost
from convplan.solvers.words.scaling import (
    BLOCK,
    LARGE_NORM,
    MOST_TERMS,
    SMALL_NORM,
    Columns,
    atom_of,
    objection,
    scale_columns,
    scaling_of_columns,
)

_MOST_SCALED = 2 * MOST_TERMS  # elements that share a scale, over all taps. The error grows with their square root


class _Operands(CorrelateOperands):
    @cached_property
    def atom(self) -> Atom:
        return atom_of(self.costs.target)


class _Lowering(CorrelateLowering):
    @cached_property
    def scaling(self) -> Scaling:
        of_rows = self._norms(gives_lanes=False).given(self._channel.variable, self.item.inner.variable)
        return scaling_of_columns(of_rows, self._norms(gives_lanes=True))

    _channel = whole("channel", BLOCK)

    def _norms(self, gives_lanes: bool) -> Access:
        if gives_lanes:
            return packed("lane_norms", FLOAT32, "private", [self.item.columns, self.tile.vector, self.tile.lane])
        return packed("row_norms", FLOAT32, "private", [self.item.blocks, self._channel])

    def _operand(
        self, name: str, operand: ActivationOperand, walks: list[Walk], packs: bool
    ) -> tuple[list[Statement], Access]:
        """Scaling takes the place of the copy, and writes what that would write."""
        copy, access = self._packed(name, operand, walks)
        assert copy.source
        *spans, member = copy.ranges
        each = [self.item.columns, self.tile.vector] if operand.gives_lanes else [self.item.blocks]
        lane = self.tile.lane if operand.gives_lanes else self._channel
        terms = [span for span in spans if not any(span is other for other in each) and span != lane]
        norm = LARGE_NORM if operand.view is self.problem.wide else SMALL_NORM
        columns = Columns(each, terms, member.variable, lane.variable, norm)
        to = _in_pairs(copy.store.to, member.variable)
        scale = scale_columns(columns, copy.source, to, self._norms(operand.gives_lanes))
        return [scale], _in_pairs(access, member.variable)


def _in_pairs(words: Access, member: Index) -> Access:
    buffer = Buffer(words.buffer.name, INT16_PAIR, words.buffer.home, words.buffer.size // 2)
    return Access(buffer, words.offset.given(member, 0) // 2)


class _Cost(CorrelateCost):
    def _packing(self, operand: ActivationOperand, elements: float) -> float:
        if operand.view is self.problem.wide and self.knobs.paired_axis:  # each of that axis's taps has its own copy
            elements *= self.problem.axes[self.knobs.paired_axis - 1].taps
        gathering = 0 if operand.copy == "straight" else 2 * self.model.copy(elements, BLOCK, "scattered")
        return cost.scaling_columns(self.model, elements) + gathering

    def _arithmetic(self) -> float:
        sums = self.problem.filter.elements * self.pixel_blocks
        return super()._arithmetic() + 2 * cost.converting(self.model, sums, adds_on_stack=False)


class WordCorrelate(Correlate):
    name = "word_correlate"
    free_knobs = ()
    operands_type = _Operands
    lowering_type = _Lowering
    cost_type = _Cost

    def limitation(self) -> str | None:
        if self.problem.must_skip_any_padding:
            return "it cannot skip the padding of a transposed layer"
        return objection(self.problem, self.target)

    def scattered_activations(self) -> list[str]:
        if self.problem.groups > 1 and self.problem.wide.axes[1].size // self.problem.groups % BLOCK:
            return []
        return [name for name in ("wide", "narrow") if getattr(self.problem, name).is_channels_first]

    def candidates(self) -> Iterator[CorrelateKnobs]:
        return filter(self._is_accurate, super().candidates())

    def check(self, knobs: CorrelateKnobs) -> None:
        require(knobs.lanes != "groups", "its lanes are the channels of one group; set lanes to 'narrow' or 'wide'")
        super().check(knobs)
        require(self._is_accurate(knobs), "too many pixels would share a scale; give a smaller block")

    def reasons(self, knobs: CorrelateKnobs) -> list[str]:
        return [*super().reasons(knobs), cost.describe(f"{math.prod(knobs.block)} pixels")]

    def _is_accurate(self, knobs: CorrelateKnobs) -> bool:
        copies = self.problem.axes[knobs.paired_axis - 1].taps if knobs.paired_axis else 1
        read = window(self._operands(knobs.lanes, 1).walks, knobs.block)
        return math.prod(knobs.block) <= MOST_TERMS and read * copies <= _MOST_SCALED
