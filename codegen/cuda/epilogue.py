"""Emits a `Store` for the lanes of one thread, and keeps its statistics in registers until the thread is done."""

from __future__ import annotations

from convplan.codegen.cuda.atoms import WARP
from convplan.codegen.cuda.packs import Pack, Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.ir.access import Access, Guard, Store
from convplan.codegen.ir.index import Index, index
from convplan.codegen.maths.steps import STATISTICS, apply_steps
from convplan.layouts.elements import Element


class ThreadEpilogue:
    """The epilogue of one thread, as a context that writes the thread's statistics on leaving.

    So while it is open, `store` must keep its statistics in the same slots, which no other thread may use.
    """

    def __init__(self, code: Packs, store: Store, lane: Index) -> None:
        self._code = code
        self._store = store
        self._lane = lane
        self._statistics: dict[str, tuple[Access, Pack]] = {}  # where each one goes, and its registers
        for step in store.steps:
            if step.operand and step.name in STATISTICS:
                kept = code.pack(step.operand.buffer.element, self._lanes_of(step.name))
                self._statistics[step.name] = step.operand, kept

    def finish(self, sums: Pack) -> None:
        """Take `sums` through the steps of the store and write them."""
        code, store, lane = self._code, self._store, self._lane
        uniform = [guard for guard in code.resolve_guards(store.to.guards) if not guard.position.uses(lane)]
        with code.when(code.holds(uniform)):
            operands = {}
            for step in store.steps:
                if step.name not in STATISTICS:
                    for access in step.accesses:
                        operands[access] = code.load(access, lane)
            result = code.pack(store.to.buffer.element, lane)
            with code.each(lane) as i:
                code.set(result, i, self._rounded(sums, operands, i))
            code.store(store.to, lane, result)

    def __enter__(self) -> ThreadEpilogue:
        return self

    def __exit__(self, *exception: object) -> None:
        code = self._code
        for name, (slot, kept) in self._statistics.items():
            if name == "magnitude":
                # Without their signs, floats and NaN are ordered as their bits are, so an atomic integer maximum does.
                own_slot = f"{code.pointer(code.resolve_access(slot))} + thread_index() % {WARP}"
                bits = f"same_bits<u32>({kept.name}.at[0]) << 1 >> 1"
                code.line(f"raise_to(reinterpret_cast<u32*>({own_slot}), {bits});")
            else:
                code.store(slot, self._lane, kept)

    def _rounded(self, sums: Pack, operands: dict[Access, Pack], i: Index) -> Scalar:
        """The bits to store for lane `i`."""
        code, store = self._code, self._store

        def holds(guards: tuple[Guard, ...]) -> Scalar:
            here = [guard.given(self._lane, i) for guard in code.resolve_guards(guards)]
            return Scalar(code, "i1", code.holds(here))

        def read(access: Access, element: Element) -> Scalar:
            return code.get(operands[access], i, element)

        def record(name: str, _slot: Access, value: Scalar, element: Element) -> None:
            statistic = STATISTICS[name]
            _, kept = self._statistics[name]
            place = i if self._lanes_of(name).terms else 0
            value = holds(store.live + store.to.guards).select(value.cast(element, kept.element), 0)
            code.set(kept, place, statistic.combine(code.get(kept, place), statistic.term(value)))

        value = apply_steps(store, code.get(sums, i), sums.element, Scalar.cast, read, record)
        return holds(store.live).select(value, 0) if store.live else value

    def _lanes_of(self, statistic: str) -> Index:
        """The lanes of a statistic's registers. All lanes share one magnitude, but each has its own sums."""
        return index(0) if statistic == "magnitude" else self._lane
