"""A filter as pairs of 16-bit integers, with a scale for each result channel, point and chunk of summed channels.

A sum's error follows the norms of its two operands, so a small channel that meets large weights would drown. The
root mean square of each summed channel's weights, its **balance**, is therefore divided out of the filter and
multiplied into the source.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from convplan.codegen.ir.access import Access, Guard, Store, variables, whole
from convplan.codegen.ir.index import Index, Int, assign, ceil_div
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import ENERGY_FLOOR, INT16_PAIR, Tile
from convplan.codegen.ir.views import packed
from convplan.layouts.elements import FLOAT32, FLOAT64
from convplan.solvers.common.filter_home import FilterHome
from convplan.solvers.words.scaling import (
    BLOCK,
    LARGE_NORM,
    UNIT,
    Columns,
    is_usual_norm,
    scale_columns,
)

MOST_CHUNK = 16  # blocks that share a scale. The error grows with the square root of their number
# Reads the floats, given a group, a column, a block, a point and a channel of the block. A point is a tap, or one of
# a Winograd tile. The result is in terms of the tile's vector and lane, and is zero past the last channel.
Reader: TypeAlias = Callable[[Index, Index, Index, Index, Index], Access]


class WordPanels:
    def __init__(self, tile: Tile, counts: tuple[int, int, int, int], chunk: int, home: FilterHome) -> None:
        """`counts` are those of the groups, the columns, the blocks and the points. `chunk` is in blocks."""
        groups, columns, self._blocks, points = counts
        self._tile, self._home = tile, home
        self._group, self._column = whole("word group", groups), whole("word column", columns)
        self._chunk, self._block = whole("word chunk", ceil_div(self._blocks, chunk)), whole("word block", chunk)
        self._point, self._pair = whole("word point", points), whole("word pair", BLOCK // 2)
        self._channel = whole("word channel", BLOCK)
        self._sums = [self._group, self._column, self._chunk, self._point]
        lanes = [tile.vector, tile.lane]
        self._words = packed("filter_words", INT16_PAIR, home.memory, [*self._sums, self._block, self._pair, *lanes])
        self._norms = packed("filter_norms", FLOAT32, home.memory, [*self._sums, *lanes])
        self._channels = [self._group, self._chunk, self._block, self._channel]
        self._balance = packed("balances", FLOAT32, home.memory, self._channels)
        self._inverse = packed("inverse_balances", FLOAT32, home.memory, self._channels)

    def words(self, sum_at: tuple[Index, Index, Index, Index], block: Index, pair: Index) -> Access:
        """`sum_at` is a group, a column, a chunk and a point. `block` counts from the start of the chunk."""
        spans = [*self._sums, self._block, self._pair]
        return self._words.where(assign(zip(variables(spans), [*sum_at, block, pair], strict=True)))

    def norms(self, sum_at: tuple[Index, Index, Index, Index]) -> Access:
        """What multiplies an integer sum, together with the stored norm of its row."""
        return self._norms.where(assign(zip(variables(self._sums), sum_at, strict=True)))

    def balance(self, group: Index, chunk: Index, block: Int, channel: Index) -> Access:
        return self._balance.where(assign(zip(variables(self._channels), [group, chunk, block, channel], strict=True)))

    def stages(self, read: Reader) -> list[Stage]:
        block = self._chunk.variable * self._block.count + self._block.variable
        source = read(self._group.variable, self._column.variable, block, self._point.variable, self._channel.variable)
        source = source.guarded(Guard(block, self._blocks))
        member = whole("word member", 2).variable
        in_pairs = assign([(self._channel.variable, 2 * self._pair.variable + member)])
        each, terms = [self._point, self._tile.vector], [self._block, self._pair]
        columns = Columns(each, terms, member, self._tile.lane.variable, LARGE_NORM, UNIT)
        scale = scale_columns(columns, source.where(in_pairs), self._words, self._norms, self._inverse.where(in_pairs))
        return [
            self._home.stage("balance_filter", self._channels[:-1], [self._balancing(source)]),
            self._home.stage("scale_filter", self._sums[:-1], [scale]),
        ]

    def _balancing(self, source: Access) -> Routine:
        code = Recorder(self._tile.lane.variable)
        spans = [self._column, self._point, self._tile.vector]
        to_mean = math.prod(typical(span.count) for span in [*spans, self._tile.lane]) ** -0.5

        def write(channel: int, norm: Recorded) -> None:
            balance = (norm * to_mean).apply("clamp", numbers=(2.0**-126, 2.0**126)).to(FLOAT32)
            is_used = norm.eq(0).select(norm, norm.like(1)).to(FLOAT32)
            for access, value in ((self._balance, balance), (self._inverse, balance.like(1) / balance)):
                code.write(Store(access.given(self._channel.variable, channel)), value * is_used)

        squares = [code.cell(code.constant(ENERGY_FLOOR, FLOAT32)) for _ in range(BLOCK)]
        for _ in code.nest(spans, unroll=0):
            for channel, cell in enumerate(squares):
                weight = code.load(source.given(self._channel.variable, channel), FLOAT32)
                cell.value = weight.fma(weight, cell.value)
        for channel, cell in enumerate(squares):
            norm = cell.value.across().apply("sqrt")
            is_usual = is_usual_norm(norm)
            for _ in code.when_all(is_usual):
                write(channel, norm)
            for _ in code.when_all(is_usual, holds=False):
                wide = code.cell(code.constant(0, FLOAT64))
                for _ in code.nest(spans, unroll=0):
                    size = code.load(source.given(self._channel.variable, channel), FLOAT64).apply("abs")
                    finite = (size < math.inf).select(size, 0)  # a NaN must not spread to other results
                    wide.value = finite.fma(finite, wide.value)
                write(channel, wide.value.across().apply("sqrt"))
        return code.routine
