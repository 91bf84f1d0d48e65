"""Each pass of a `ProductDescriptor` as one sum:

result[*kept, row, column] = sum over the other stack axes and over terms of a[..., row, term] * b[..., term, column]
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from convplan.codegen.ir.access import Access, Range, whole
from convplan.codegen.ir.index import Index
from convplan.problem.companions.base import CompanionPass
from convplan.solvers.matrices.base import broadcast_at

# By pass: the role of the result, and of each factor with whether it is transposed.
_ROLES = {
    "fwd": ("output", ("input", False), ("other", False)),
    "bwd": ("grad_input", ("grad_output", False), ("other", True)),
    "upd": ("grad_other", ("input", True), ("grad_output", False)),
}


class Factors:
    def __init__(self, problem: CompanionPass) -> None:
        result, self._a, self._b = _ROLES[problem.passes[0]]
        self._views, self._result = problem.views, problem.views[result]
        *own, self.rows, self.columns = (axis.size for axis in self._result.axes)
        role, is_transposed = self._a
        self.terms = self._views[role].axes[-2 if is_transposed else -1].size
        full = problem.descriptor.output_shape[:-2]
        self._stack = [whole(f"stack {axis}", size) for axis, size in enumerate(full)]
        # A gradient sums over the axes along which its tensor was broadcast.
        self.kept: Sequence[Range] = [span for span, a, b in zip(self._stack, own, full, strict=True) if a == b]
        self.summed: Sequence[Range] = [span for span, a, b in zip(self._stack, own, full, strict=True) if a != b]
        self.results = math.prod(own)  # matrices
        self.pairs = math.prod(full)  # of matrices that are multiplied

    def a(self, row: Index, term: Index) -> Access:
        return self._at(*self._a, row, term)

    def b(self, term: Index, column: Index) -> Access:
        return self._at(*self._b, term, column)

    def result(self, row: Index, column: Index) -> Access:
        return broadcast_at(self._result, *(span.variable for span in self._stack), row, column)

    def _at(self, role: str, is_transposed: bool, row: Index, column: Index) -> Access:
        place = (column, row) if is_transposed else (row, column)
        return broadcast_at(self._views[role], *(span.variable for span in self._stack), *place)
