"""Emits a `Store`: the steps that a value goes through in registers, and its rounding."""

from __future__ import annotations

from contextlib import nullcontext

from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.vectors import Vectors, across_lanes, split_guards
from convplan.codegen.index import Index, index
from convplan.codegen.postops import POST_OPS
from convplan.codegen.program import Access, Store
from convplan.codegen.steps import STATISTICS, apply_steps
from convplan.layouts.elements import Element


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

    def record(statistic: str, slot: Access, value: Value, element: Element) -> None:
        guards = store.live + store.to.guards
        value = memory.mask(guards, lane).select(value, 0) if guards else value
        _record(memory, statistic, slot, lane, memory.cast(value, element, slot.buffer.element))

    value = apply_steps(store, value, element, memory.cast, lambda access, to: memory.read(access, lane, to), record)
    return memory.mask(store.live, lane).select(value, 0) if store.live else value


def _record(memory: Vectors, statistic: str, slot: Access, lane: Index, value: Value) -> None:
    prepare, combine = STATISTICS[statistic]
    value = POST_OPS[prepare].apply(value) if prepare else value
    if statistic == "magnitude":  # any lane may go to any slot, so keep a whole vector of them
        lane = memory.fresh(0, value.lanes - 1)
        slot = slot._replace(offset=slot.offset + lane, guards=())
    elif not slot.offset.uses(lane):
        value, lane, slot = across_lanes(value, POST_OPS[combine].apply), index(0), slot._replace(guards=())
    memory.store(slot, lane, POST_OPS[combine].apply(memory.load(slot, lane), value))
