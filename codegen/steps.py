"""What the steps of a `Store` mean, for every back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from convplan.codegen.arithmetic import Number
from convplan.codegen.casts import rint
from convplan.codegen.postops import POST_OPS
from convplan.codegen.program import Access, Store
from convplan.layouts.elements import Element

N = TypeVar("N", bound=Number)

# The post-ops with which each statistic takes something from a value, and combines it with the rest.
STATISTICS = {"sum": (None, "add"), "sum_of_squares": ("square", "add"), "magnitude": ("abs", "max")}


def apply_steps(
    store: Store,
    value: N,
    element: Element,
    cast: Callable[[N, Element, Element], N],
    read: Callable[[Access, Element], N],
    record: Callable[[str, Access, N, Element], None],
) -> N:
    """The bits to store for `value`, which has type `element`. `record` is told of each statistic."""
    for step in store.steps:
        if step.element:
            value, element = cast(value, element, step.element), step.element
        elif step.name == "rint":
            value = rint(value)
        elif step.name == "divide_exactly":
            divisor = int(step.numbers[0])
            twos = (divisor & -divisor).bit_length() - 1
            value = value * pow(divisor >> twos, -1, 2**32) >> twos
        elif not step.operand:
            value = POST_OPS[step.name].apply(value, *step.numbers)
        elif step.name in STATISTICS:
            record(step.name, step.operand, value, element)
        else:
            operand = read(step.operand, element)
            value = POST_OPS[step.name].apply(
                value, operand - read(step.zero_point, element) if step.zero_point else operand
            )
    return cast(value, element, store.to.buffer.element)


def updated_statistic(statistic: str, so_far: N, value: N) -> N:
    prepare, combine = STATISTICS[statistic]
    return POST_OPS[combine].apply(so_far, POST_OPS[prepare].apply(value) if prepare else value)
