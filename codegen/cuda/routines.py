"""Emits a `Routine` for one thread, with a C variable for each lane of each value."""

from __future__ import annotations

from collections.abc import Sequence

from convplan.codegen.cuda.epilogue import ThreadEpilogue
from convplan.codegen.cuda.grid import Grid, spread
from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.sweep import THREADS
from convplan.codegen.ir import routine
from convplan.codegen.ir.access import Access, Range
from convplan.codegen.ir.index import Index, index, last_value
from convplan.codegen.ir.routine import OPERATIONS, Instruction, Routine, varies
from convplan.codegen.maths.casts import storage_kind
from convplan.layouts.elements import Element


def emit_routines(code: Packs, routines: Sequence[Routine], outer: Sequence[Range]) -> Grid:
    """A thread for each point of `outer`, which runs `routines` in turn."""
    points, guards = spread(code, outer, THREADS)
    with code.when(code.holds(guards)):
        for each in routines:
            with code.scope(""):
                _ThreadRoutineEmitter(code, each.lane).run(each.body)
    return Grid(points, THREADS, THREADS, 0)


class _ThreadRoutineEmitter:
    def __init__(self, code: Packs, lane: Index) -> None:
        self.code = code
        self.lane = lane
        self.lanes = lane.high + 1
        self.values: dict[int, list[Scalar]] = {}

    def run(self, body: Sequence[Instruction]) -> None:
        code, values = self.code, self.values
        for each in body:
            match each:
                case routine.Repeat(span, inner):
                    with code.nest([span]):
                        self.run(inner)
                case routine.Branch(guards, inner, otherwise, condition):
                    assert condition is None  # only the CPU's solvers branch on values
                    with code.scope(f"if ({code.holds(code.resolve_guards(guards))})"):
                        self.run(inner)
                    with code.scope("else"):
                        self.run(otherwise)
                case routine.Locate(variable, operand):
                    value, high = values[operand][0], code.integer(last_value(variable))
                    within = f"{value} >= 0 && {value} < {high} ? i64({value}) : {high}"
                    code.bind(variable, code.fresh(last_value(variable) + 1, within))
                case routine.Prefetch():
                    pass  # other threads hide the wait
                case routine.Write():
                    self._write(each)
                case routine.Constant(result, number, element):
                    values[result] = [Scalar(code, storage_kind(element), "").constant(number)]
                case routine.Position(result, position, element):
                    places = [code.resolve(position.given(self.lane, i)) for i in self._lanes_of([position])]
                    values[result] = [Scalar(code, "", code.integer(at)).to(storage_kind(element)) for at in places]
                case routine.Holds(result, guards):
                    lanes = self._lanes_of([guard.position for guard in guards])
                    by_lane = [code.resolve_guards([guard.given(self.lane, i) for guard in guards]) for i in lanes]
                    values[result] = [Scalar(code, "i1", code.holds(own)) for own in by_lane]
                case routine.Load(result, access, element):
                    values[result] = self._load(access, element)
                case routine.Cast(result, operand, source, destination):
                    values[result] = [value.cast(source, destination) for value in values[operand]]
                case routine.Compute(result, operation, operands, numbers):
                    width = max(len(values[operand]) for operand in operands)
                    by_lanes = zip(*(self._widened(operand, width) for operand in operands), strict=True)
                    values[result] = [OPERATIONS[operation](*own, *numbers) for own in by_lanes]
                case routine.Across(result, operand, operation):
                    total, *others = self._widened(operand, self.lanes)
                    for other in others:
                        total = OPERATIONS[operation](total, other)
                    values[result] = [total]
                case routine.Assign():
                    self._assign(each)

    def _load(self, access: Access, element: Element) -> list[Scalar]:
        lane = self.lane if varies(access, self.lane) else index(0)
        pack = self.code.load(access, lane, reuses=False)
        return [self.code.get(pack, i, element) for i in range(lane.high + 1)]

    def _write(self, write: routine.Write) -> None:
        code = self.code
        lane = self.lane if varies(write.store.to, self.lane) else index(0)
        pack = code.pack(write.element, lane)
        for i, value in enumerate(self._widened(write.operand, lane.high + 1)):
            code.set(pack, i, value)
        with ThreadEpilogue(code, write.store, lane) as epilogue:
            epilogue.finish(pack)

    def _assign(self, assignment: routine.Assign) -> None:
        code, given = self.code, self._widened(assignment.operand, self.lanes)
        if assignment.result in self.values:
            for kept, value in zip(self.values[assignment.result], given, strict=True):
                code.line(f"{kept} = {value};")
        else:
            self.values[assignment.result] = [
                Scalar(code, each.kind, code.declare(each.kind, each.text)) for each in given
            ]

    def _widened(self, name: int, lanes: int) -> list[Scalar]:
        value = self.values[name]
        return (value * lanes)[:lanes]

    def _lanes_of(self, indices: Sequence[Index]) -> range:
        return range(self.lanes if any(each.uses(self.lane) for each in indices) else 1)
