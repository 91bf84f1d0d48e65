"""Emits a `Store`: the steps that a value goes through in registers, and its rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeAlias

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.shuffles import across_lanes, concatenate
from convplan.codegen.cpu.vectors import Vectors, split_guards
from convplan.codegen.ir.access import Access, Guard, Step, Store
from convplan.codegen.ir.index import Index, Term, ceil_div, index
from convplan.codegen.ir.statements import Contract
from convplan.codegen.maths.postops import POST_OPS
from convplan.codegen.maths.steps import STATISTICS, apply_steps
from convplan.layouts.elements import Element

MOST_TOGETHER = 4  # the most vectors that are finished together; more would not fit the registers
# Values, each with the substitution that gives its place in a store.
Placed: TypeAlias = Sequence[tuple[Mapping[Term, Index], LlvmValue]]


def is_light(store: Store, *lanes: Index) -> bool:
    """Whether a store's code is short enough to be repeated for every accumulator."""
    masked = any(guard.position.uses(*lanes) for guard in store.to.guards)
    return not masked and all(map(_is_light_step, store.steps))


def _is_light_step(step: Step) -> bool:
    if step.name in POST_OPS:
        return POST_OPS[step.name].light
    return step.name in ("cast", "mask")


def finish(memory: Vectors, store: Store, lane: Index, value: LlvmValue, element: Element) -> None:
    """Take `value`, which has type `element`, through the steps of `store` and write it."""
    uniform, _ = split_guards(store.to.guards, lane)
    with memory.fn.when(memory.holds(uniform)) if uniform else nullcontext():
        memory.store(store.to, lane, rounded(memory, store, lane, value, element), store.streams)


def with_current_store(memory: Vectors, op: Contract, emit: Callable[[Store], None]) -> None:
    """Call `emit` for the contraction's store. If it has one for unfinished sums too, branch between the two."""
    if op.unfinished:
        memory.fn.either(memory.value(op.remaining) > 0, partial(emit, op.unfinished), partial(emit, op.store))
    else:
        emit(op.store)


def is_better_together(store: Store) -> bool:
    """Whether to finish several vectors at once. A long post-op is one dependency chain, so interleaving helps."""
    has_long_post_op = any(step.name in POST_OPS and not POST_OPS[step.name].light for step in store.steps)
    return has_long_post_op and not any(step.name in STATISTICS for step in store.steps)


def finish_each(memory: Vectors, store: Store, lane: Index, values: Placed, element: Element) -> None:
    """Call `finish` for several values, a few at a time if that is faster."""
    if not is_better_together(store):
        for place, value in values:
            finish(memory, store.where(place), lane, value, element)
        return
    groups = ceil_div(len(values), MOST_TOGETHER)
    for group in range(groups):
        own = values[len(values) * group // groups : len(values) * (group + 1) // groups]
        _finish_together(memory, store, lane, own, element)


def _finish_together(memory: Vectors, store: Store, lane: Index, values: Placed, element: Element) -> None:
    """Finish several values as one long vector, which LLVM cuts into registers. All reads precede the first write."""
    places, vectors = zip(*values, strict=True)
    lanes = vectors[0].lanes

    def read(access: Access, element: Element) -> LlvmValue:
        return concatenate([memory.read(access.where(place), lane, element) for place in places])

    bits = apply_steps(store, concatenate(vectors), element, memory.cast, read, record=None)
    for number, place in enumerate(places):
        part = bits.shuffle(range(number * lanes, (number + 1) * lanes))
        finish(memory, store._replace(steps=()).where(place), lane, part, store.to.buffer.element)


def rounded(memory: Vectors, store: Store, lane: Index, value: LlvmValue, element: Element) -> LlvmValue:
    """The bits to store for `value`, which has type `element`."""

    def zero_unless(guards: tuple[Guard, ...], value: LlvmValue) -> LlvmValue:
        return memory.mask(guards, lane).select(value, 0) if guards else value

    def read(access: Access, element: Element) -> LlvmValue:
        return memory.read(access, lane, element)

    def record(statistic: str, slot: Access, value: LlvmValue, element: Element) -> None:
        value = zero_unless(store.live + store.to.guards, value)
        _record(memory, statistic, slot, lane, memory.cast(value, element, slot.buffer.element))

    return zero_unless(store.live, apply_steps(store, value, element, memory.cast, read, record))


def _record(memory: Vectors, name: str, slot: Access, lane: Index, value: LlvmValue) -> None:
    """Combine `value` with the statistic that is kept in `slot`."""
    statistic = STATISTICS[name]
    value = statistic.term(value)
    if name == "magnitude":  # any lane may go to any slot, so keep a whole vector of them
        lane = memory.fresh(0, value.lanes - 1)
        slot = slot._replace(offset=slot.offset + lane, guards=())
    elif not slot.offset.uses(lane):  # all lanes share one slot
        value = across_lanes(value, statistic.combine)
        lane = index(0)
        slot = slot._replace(guards=())
    memory.store(slot, lane, statistic.combine(memory.load(slot, lane), value))
