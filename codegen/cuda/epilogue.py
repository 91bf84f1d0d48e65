"""Emits a `Store` for the lanes of one thread, and keeps its statistics in registers until the thread is done."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from convplan.codegen.cuda.packs import Pack, Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.statements import WARP
from convplan.codegen.index import Index, assign, index
from convplan.codegen.program import Access, Store
from convplan.codegen.steps import STATISTICS, apply_steps, updated_statistic
from convplan.layouts.elements import Element


class Epilogue:
    def __init__(self, code: Packs, store: Store, lane: Index) -> None:
        self._code, self._store, self._lane = code, store, lane
        self._statistics = {
            step.name: (step.operand, code.pack(step.operand.buffer.element, self._lanes_of(step.name)))
            for step in store.steps
            if step.operand and step.name in STATISTICS
        }

    def finish(self, sums: Pack) -> None:
        code, store, lane = self._code, self._store, self._lane
        with code.when(code.holds([g for g in code.resolve_guards(store.to.guards) if not g.position.uses(lane)])):
            operands = {
                access: code.load(access, lane)
                for step in store.steps
                for access in (step.operand, step.zero_point)
                if access and step.name not in STATISTICS
            }
            result = code.pack(store.to.buffer.element, lane)
            with code.each(lane) as i:

                def holds(*accesses: Access) -> Scalar:
                    guards = code.resolve_guards(store.live + tuple(g for access in accesses for g in access.guards))
                    here = [g._replace(position=g.position.substitute(assign([(lane, i)]))) for g in guards]
                    return Scalar(code, "i1", code.holds(here))

                def record(name: str, _: Access, value: Scalar, element: Element) -> None:
                    kept = self._statistics[name][1]
                    slot = i if self._lanes_of(name).terms else 0
                    value = holds(store.to).select(value.cast(element, kept.element), 0)
                    code.set(kept, slot, updated_statistic(name, code.get(kept, slot), value))

                value = apply_steps(
                    store,
                    code.get(sums, i),
                    sums.element,
                    Scalar.cast,
                    lambda a, e: code.get(operands[a], i, e),
                    record,
                )
                code.set(result, i, holds().select(value, 0) if store.live else value)
            code.store(store.to, lane, result)

    def flush(self) -> None:
        code, lane = self._code, self._lane
        for name, (slot, kept) in self._statistics.items():
            if name == "magnitude":  # as bits, magnitudes and NaN are in order; a maximum is the same in any order
                spread = f"{code.pointer(code.resolve_access(slot))} + thread_index() % {WARP}"
                code.line(f"raise_to(reinterpret_cast<u32*>({spread}), same_bits<u32>({kept.name}.at[0]) << 1 >> 1);")
            else:
                code.store(slot, lane, kept)

    def _lanes_of(self, statistic: str) -> Index:
        return index(0) if statistic == "magnitude" else self._lane


@contextmanager
def epilogue(code: Packs, store: Store, lane: Index) -> Iterator[Epilogue]:
    """Within it, the places of the sums in `store`'s statistics must not move, and no other thread may have them."""
    opened = Epilogue(code, store, lane)
    yield opened
    opened.flush()
