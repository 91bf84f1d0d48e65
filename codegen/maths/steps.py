"""What the steps of a `Store` mean, for every back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Store
from convplan.codegen.maths.arithmetic import N
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import Element


class Statistic(NamedTuple):
    """A reduction over the values that are stored, given by the names of two post-ops."""

    term_op: str | None
    combine_op: str

    def term(self, value: N) -> N:
        return POST_OPS[self.term_op].apply(value) if self.term_op else value

    def combine(self, so_far: N, term: N) -> N:
        return POST_OPS[self.combine_op].apply(so_far, term)


STATISTICS = {
    "sum": Statistic(None, "add"),
    "sum_of_squares": Statistic("square", "add"),
    "magnitude": Statistic("abs", "max"),
}


def apply_steps(
    store: Store,
    value: N,
    element: Element,
    cast: Callable[[N, Element, Element], N],
    read: Callable[[Access, Element], N],
    record: Callable[[str, Access, N, Element], None] | None,
) -> N:
    """The bits to store for `value`, which has type `element`. `record` is called for each statistic."""
    kept = value
    for step in store.steps:
        if step.element:
            value = cast(value, element, step.element)
            element = step.element
        elif step.name == "divide_exactly":
            value = _divide_exactly(value, int(step.numbers[0]))
        elif step.name == "keep":
            kept = value
        elif not step.operand:
            post_op = POST_OPS[step.name]
            value = post_op.apply(value, kept) if post_op.uses_kept else post_op.apply(value, *step.numbers)
        elif step.name == "mask":
            value = (read(step.operand, element) <= 0).select(0, value)
        elif step.name in STATISTICS:
            assert record
            record(step.name, step.operand, value, element)
        else:
            operand = read(step.operand, element)
            if step.zero_point:
                operand = operand - read(step.zero_point, element)
            if step.scale:
                operand = operand * read(step.scale, element)
            value = POST_OPS[step.name].apply(value, operand)
    return cast(value, element, store.to.buffer.element)


def _divide_exactly(multiple: N, divisor: int) -> N:
    """Multiply by the inverse of the odd factor modulo 2^32, which survives wrapping, then shift out the twos."""
    twos = (divisor & -divisor).bit_length() - 1
    inverse = pow(divisor >> twos, -1, 2**32)
    return (multiple * inverse) >> twos
