"""Emits a `Store`: the steps that a value goes through in registers, and its rounding."""

from __future__ import annotations

from contextlib import nullcontext

from convplan.codegen.casts import rint
from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.vectors import Vectors, across_lanes, split_guards
from convplan.codegen.index import Index, index
from convplan.codegen.postops import POST_OPS
from convplan.codegen.program import Step, Store
from convplan.layouts.elements import Element

# What each statistic takes from a value, and the post-op that combines it.
_STATISTICS = {"sum": (None, "add"), "sum_of_squares": ("square", "add"), "magnitude": ("abs", "max")}


def is_light(store: Store, *lanes: Index) -> bool:
    """Whether the code is short enough to be repeated for every accumulator."""
    masked = any(guard.position.uses(*lanes) for guard in store.to.guards)
    steps = (
        step.name in ("cast", "rint") or (step.name in POST_OPS and POST_OPS[step.name].light) for step in store.steps
    )
    return not masked and all(steps)


def finish(memory: Vectors, store: Store, lane: Index, value: Value, element: Element) -> None:
    uniform = split_guards(store.to.guards, lane)[0]
    with memory.fn.when(memory.holds(uniform)) if uniform else nullcontext():
        memory.store(store.to, lane, rounded(memory, store, lane, value, element), store.streams)


def rounded(memory: Vectors, store: Store, lane: Index, value: Value, element: Element) -> Value:
    """The bits to store for `value`, which has type `element`."""
    for step in store.steps:
        if step.element:
            value, element = memory.cast(value, element, step.element), step.element
        elif step.name == "rint":
            value = rint(value)
        elif step.name == "divide_exactly":
            divisor = int(step.numbers[0])
            twos = (divisor & -divisor).bit_length() - 1
            value = value * pow(divisor >> twos, -1, 2**32) >> twos
        elif step.name in _STATISTICS:
            guards = store.live + store.to.guards
            _record(memory, step, lane, memory.mask(guards, lane).select(value, 0) if guards else value, element)
        elif step.operand:
            operand = memory.read(step.operand, lane, element)
            if step.zero_point:
                operand -= memory.read(step.zero_point, lane, element)
            value = POST_OPS[step.name].apply(value, operand)
        else:
            value = POST_OPS[step.name].apply(value, *step.numbers)
    value = memory.cast(value, element, store.to.buffer.element)
    return memory.mask(store.live, lane).select(value, 0) if store.live else value


def _record(memory: Vectors, step: Step, lane: Index, value: Value, element: Element) -> None:
    slot, (prepare, combine) = step.operand, _STATISTICS[step.name]
    assert slot
    value = memory.cast(value, element, slot.buffer.element)
    value = POST_OPS[prepare].apply(value) if prepare else value
    if step.name == "magnitude":  # any lane may go to any slot, so keep a whole vector of them
        lane = memory.fresh(0, value.lanes - 1)
        slot = slot._replace(offset=slot.offset + lane, guards=())
    elif not slot.offset.uses(lane):
        value, lane, slot = across_lanes(value, POST_OPS[combine].apply), index(0), slot._replace(guards=())
    memory.store(slot, lane, POST_OPS[combine].apply(memory.load(slot, lane), value))
