"""Emits a `Routine` on vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from convplan.codegen.cpu import interleaving
from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.epilogue import finish
from convplan.codegen.cpu.shuffles import across_lanes, concatenate
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.ir import routine
from convplan.codegen.ir.access import Range
from convplan.codegen.ir.index import Index, Term, assign, index, last_value, maximum
from convplan.codegen.ir.routine import OPERATIONS, Instruction, Routine, flattened, varies
from convplan.codegen.maths.casts import storage_kind

_NO_LANE = index(0)


def emit_routine(memory: Vectors, op: Routine) -> None:
    _VectorRoutineEmitter(memory, op.lane).run(op.body)


class _VectorRoutineEmitter:
    def __init__(self, memory: Vectors, lane: Index) -> None:
        self.memory = memory
        self.lane = lane
        self.lanes = lane_count(lane)
        self.values: dict[int, LlvmValue] = {}

    def run(self, body: Sequence[Instruction]) -> None:
        memory, values = self.memory, self.values
        for each in body:
            match each:
                case routine.Repeat():
                    self._repeat(each)
                case routine.Branch():
                    self._branch(each)
                case routine.Locate(variable, operand):
                    found = memory.fn.emit("i64", 0, f"freeze {values[operand].extract(0).to('i64')}")
                    memory.bind(variable, found.intrinsic("umin", memory.value(last_value(variable))))
                case routine.Prefetch(access):
                    memory.prefetch(access, self.lane)
                case routine.Write(store, operand, element):
                    lane = self.lane if varies(store.to, self.lane) else _NO_LANE
                    finish(memory, store, lane, _widened(values[operand], lane_count(lane)), element)
                case routine.Constant(result, number, element):
                    values[result] = memory.fn.constant(storage_kind(element), number, 1)
                case routine.Position(result, position, element):
                    values[result] = self._position(position, storage_kind(element))
                case routine.Holds(result, guards):
                    is_uniform = not any(guard.position.uses(self.lane) for guard in guards)
                    values[result] = memory.holds(guards).splat(1) if is_uniform else memory.mask(guards, self.lane)
                case routine.Load(result, access, element):
                    values[result] = memory.read(access, self.lane if varies(access, self.lane) else _NO_LANE, element)
                case routine.Cast(result, operand, source, destination):
                    values[result] = memory.cast(values[operand], source, destination)
                case routine.Compute(result, operation, operands, numbers):
                    lanes = max(values[operand].lanes for operand in operands)
                    given = [_widened(values[operand], lanes) for operand in operands]
                    values[result] = OPERATIONS[operation](*given, *numbers)
                case routine.Across(result, operand, operation):
                    values[result] = across_lanes(_widened(values[operand], self.lanes), OPERATIONS[operation])
                case routine.Assign(result, operand):
                    values[result] = _widened(values[operand], self.lanes)

    def _repeat(self, loop: routine.Repeat) -> None:
        carried, span = self._reassigned(loop.body), loop.span
        together = interleaving.iterations_together(loop, carried, self.lanes, self.memory.target.vector_bytes)
        if together > 1:
            groups = self.memory.counter(maximum(span.count, 0) // together)
            first = span.start + groups.variable * together
            places = [assign([(span.variable, first + number)]) for number in range(together)]
            self._carry(groups, carried, lambda now: self._run_together(loop.body, places, carried, now))
            span = span._replace(start=span.start + groups.count * together, count=maximum(span.count, 0) % together)
        if span.count.high > 0:
            self._carry(span, carried, lambda now: self._run_from(loop.body, carried, now))

    def _carry(self, span: Range, carried: Sequence[int], body: Callable[[list[LlvmValue]], list[LlvmValue]]) -> None:
        after = self.memory.carry([span], [self.values[name] for name in carried], body)
        self.values.update(zip(carried, after, strict=True))

    def _run_together(
        self,
        body: Sequence[Instruction],
        places: Sequence[Mapping[Term, Index]],
        carried: Sequence[int],
        before: Sequence[LlvmValue],
    ) -> list[LlvmValue]:
        """Run several iterations in step. A long operation takes them as one vector, which LLVM cuts into registers."""
        self.values.update(zip(carried, before, strict=True))
        turns = [_VectorRoutineEmitter(self.memory, self.lane) for _ in places]
        for turn in turns:
            turn.values = dict(self.values)
        in_step, in_order = interleaving.divided(body, carried)
        for each in in_step:
            if not interleaving.is_long(each):
                for turn, place in zip(turns, places, strict=True):
                    turn.run([interleaving.at(each, place)])
                continue
            assert isinstance(each, routine.Compute)
            lanes = max(turn.values[name].lanes for turn in turns for name in each.operands)
            given = [concatenate([_widened(turn.values[name], lanes) for turn in turns]) for name in each.operands]
            result = OPERATIONS[each.operation](*given, *each.numbers)
            for number, turn in enumerate(turns):
                turn.values[each.result] = result.shuffle(range(number * lanes, (number + 1) * lanes))
        now = list(before)
        for turn in turns:
            now = turn._run_from(in_order, carried, now)
        return now

    def _branch(self, branch: routine.Branch) -> None:
        carried = self._reassigned([branch])
        before = [self.values[name] for name in carried]
        after = self.memory.fn.either(
            self._holds(branch),
            lambda: self._run_from(branch.body, carried, before),
            lambda: self._run_from(branch.otherwise, carried, before),
        )
        self.values.update(zip(carried, after, strict=True))

    def _holds(self, branch: routine.Branch) -> LlvmValue:
        if branch.condition is None:
            return self.memory.holds(branch.guards)
        mask = self.values[branch.condition]
        return self.memory.fn.call(f"llvm.vector.reduce.and.{mask.suffix}", "i1", 0, mask)

    def _reassigned(self, body: Sequence[Instruction]) -> list[int]:
        """The values that exist already, and that `body` changes."""
        assigned = dict.fromkeys(each.result for each in flattened(body) if isinstance(each, routine.Assign))
        return [name for name in assigned if name in self.values]

    def _run_from(
        self, body: Sequence[Instruction], carried: Sequence[int], before: Sequence[LlvmValue]
    ) -> list[LlvmValue]:
        self.values.update(zip(carried, before, strict=True))
        self.run(body)
        return [self.values[name] for name in carried]

    def _position(self, position: Index, kind: str) -> LlvmValue:
        memory = self.memory
        first = position.given(self.lane, 0)
        value = memory.value(first).to(kind).splat(1)
        if not position.uses(self.lane):
            return value
        value = _widened(value, self.lanes)
        gaps = [position.given(self.lane, i) - first for i in range(self.lanes)]
        if not any(gap.terms for gap in gaps):
            return value + memory.fn.vector(kind, [gap.constant for gap in gaps])
        for i, gap in enumerate(gaps):
            value = value.insert(i, memory.value(first + gap).to(kind))
        return value


def _widened(value: LlvmValue, lanes: int) -> LlvmValue:
    return value if value.lanes == lanes else value.shuffle([0] * lanes)
