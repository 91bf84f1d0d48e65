"""The product of two activations on a CPU.

for each work item (a matrix of the result, rows, columns):
    for each matrix that it sums over, and each chunk of terms:
        pack both factors, and contract them into a private block
    copy that block to the result
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.ir.access import Step, Store, in_blocks
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import Program, each_item
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Contract, Loop, Map, Statement
from convplan.codegen.ir.views import in_order_of, packed
from convplan.problem.companions.product import ProductDescriptor
from convplan.solvers.common.blocking import even_size, even_sizes
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require_count, require_tile
from convplan.solvers.matrices.base import MatrixSolver, lanes_of
from convplan.solvers.matrices.factors import Factors

_MOST = 1024  # rows, lanes or terms of a work item


@dataclass(frozen=True, kw_only=True)
class ProductKnobs:
    tile_height: int
    tile_width: int
    rows: int  # in a work item
    columns: int  # columns of tiles in a work item
    terms: int  # summed at a time
    threads: int


class ProductSolver(MatrixSolver[ProductKnobs]):
    name, knob_type = "product", ProductKnobs
    descriptor_type = ProductDescriptor
    sum_knobs = ("terms",)

    def candidates(self) -> Iterator[ProductKnobs]:
        factors = Factors(self.problem)
        rows, columns, terms = map(typical, (factors.rows, factors.columns, factors.terms))
        threads = self.costs.useful_threads(typical(self.descriptor.flops) / self.lanes / 4)
        for height, width in self.tiles(rows, columns):
            wide = width * self.lanes
            row_counts = even_sizes(rows, [32, 96, 192])
            column_counts = even_sizes(ceil_div(columns, wide), [1, 128 / wide, 256 / wide])
            for per_item, column_count in itertools.product(row_counts, column_counts):
                sizes = {"rows": per_item, "columns": column_count, "terms": even_size(terms, 256)}
                yield ProductKnobs(tile_height=height, tile_width=width, **sizes, threads=threads)

    def check(self, knobs: ProductKnobs) -> None:
        require_tile(knobs, 8)
        require_count("rows", knobs.rows, _MOST)
        require_count("columns", knobs.columns, _MOST // (knobs.tile_width * self.lanes))
        require_count("terms", knobs.terms, _MOST)

    def estimate(self, knobs: ProductKnobs) -> Estimate:
        factors, model = Factors(self.problem), self.costs
        rows, columns, terms, pairs = map(typical, (factors.rows, factors.columns, factors.terms, factors.pairs))
        tile_columns = ceil_div(columns, knobs.tile_width * self.lanes)
        row_blocks, column_blocks = ceil_div(rows, knobs.rows), ceil_div(tile_columns, knobs.columns)
        step, ends = model.sweep(self.atom, min(knobs.rows, rows), knobs.tile_height, knobs.tile_width, shares_a=True)
        arithmetic = pairs * row_blocks * tile_columns * (step * terms + ends * ceil_div(terms, knobs.terms))
        moved = pairs * (terms * (rows * column_blocks + columns * row_blocks) + rows * columns)
        footprint = sum(view.bytes for view in self.problem.views.values())
        copying = model.copy(moved, self.lanes, "straight") + model.fetch(moved * self.problem.working.size, footprint)
        items = typical(factors.results) * row_blocks * column_blocks
        return model.estimate(arithmetic, copying, 0, items, knobs.threads)

    def lower(self, knobs: ProductKnobs) -> Program:
        factors, tile, working = Factors(self.problem), self.tile(knobs), self.problem.working
        row_blocks, rows = in_blocks("row", factors.rows, knobs.rows)
        all_columns = ceil_div(factors.columns, knobs.tile_width * self.lanes)
        column_blocks, columns = in_blocks("column", all_columns, knobs.columns)
        chunks, terms = in_blocks("term", factors.terms, knobs.terms)
        column, exists, lanes = lanes_of(tile, columns.variable, factors.columns)

        first, second = factors.a(rows.variable, terms.variable), factors.b(terms.variable, column).guarded(exists)
        a = packed("first_block", working, "private", [rows, terms], rows)
        b = packed("second_block", working, "private", [columns, terms, *lanes])
        sums = packed("result_block", working, "private", [columns, rows, *lanes])
        one_chunk: list[Statement] = [
            Map(in_order_of(first, [rows, terms]), first, Store(a), working),
            Map(in_order_of(second, [terms, columns, *lanes]), second, Store(b), working),
            Contract(tile, [rows], columns, [terms], a, b, Store(sums, (Step("add", sums),))),
        ]
        result = factors.result(rows.variable, column).guarded(exists)
        item: list[Statement] = [
            Map([columns, rows, *lanes], None, Store(sums), working),
            Loop([*factors.summed, chunks], one_chunk),
            Map(in_order_of(result, [rows, columns, *lanes]), sums, Store(result), working),
        ]
        return Program([each_item("product", [*factors.kept, row_blocks, column_blocks], item)])

    def reasons(self, knobs: ProductKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} rows by {knobs.tile_width} vectors of {self.lanes} columns",
            f"work item: {knobs.rows} rows by {knobs.columns} columns of tiles, packed {knobs.terms} terms at a time",
        ]
