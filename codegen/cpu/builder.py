"""Writes LLVM IR as text, with loops and branches as context managers."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from convplan.codegen.ir.index import Index

_SCALARS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}


@functools.cache
def type_name(kind: str, lanes: int = 0) -> str:
    """The IR type of `lanes` values of `kind`. Zero lanes is a scalar."""
    scalar = _SCALARS.get(kind, kind)
    return f"<{lanes} x {scalar}>" if lanes else scalar


def bits_of(kind: str) -> int:
    return int(kind.lstrip("bfi"))


def _literal(kind: str, number: float) -> str:
    if kind[0] == "i":
        half = 1 << (bits_of(kind) - 1)
        assert kind != "i64" or -half <= number < 2 * half, "an index would wrap"
        return str((int(number) + half) % (2 * half) - half)
    if kind == "f32":
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return "0x" + struct.pack(">d", number).hex()


def _operator(integer: str, real: str = "") -> Callable[[LlvmValue, LlvmValue | float], LlvmValue]:
    def apply(self: LlvmValue, other: LlvmValue | float) -> LlvmValue:
        opcode = real if self.is_float else integer
        kind = "i1" if "cmp" in opcode else self.kind
        return self.fn.emit(kind, self.lanes, f"{opcode} {self}, {self.like(other).name}")

    return apply


@dataclass(eq=False, slots=True)
class LlvmValue:
    """An SSA value. Implements `Number` of `maths/arithmetic.py`."""

    fn: LlvmFunction
    kind: str
    lanes: int
    name: str

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("udiv", "fdiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    eq = _operator("icmp eq", "fcmp oeq")
    ne = _operator("icmp ne", "fcmp une")
    below = _operator("icmp ult")  # 0 <= self < other in one comparison

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind[0] == "f"

    @property
    def suffix(self) -> str:
        """How overloaded intrinsics spell this type."""
        return f"v{self.lanes}{self.kind}" if self.lanes else self.kind

    def constant(self, number: float) -> LlvmValue:
        return self.fn.constant(self.kind, number, self.lanes)

    def like(self, other: LlvmValue | float) -> LlvmValue:
        return other if isinstance(other, LlvmValue) else self.constant(other)

    def intrinsic(self, name: str, *others: LlvmValue | float) -> LlvmValue:
        return self.fn.call(f"llvm.{name}.{self.suffix}", self.kind, self.lanes, self, *map(self.like, others))

    def __neg__(self) -> LlvmValue:
        return self.fn.emit(self.kind, self.lanes, f"fneg {self}") if self.is_float else self.constant(0) - self

    def __abs__(self) -> LlvmValue:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def floor_divided(self, divisor: LlvmValue) -> LlvmValue:
        """The quotient of an i64 of either sign by a positive one, rounded down."""
        sign = self >> 63  # for a negative a, floor(a / b) is ~(~a / b)
        return ((self ^ sign) / divisor) ^ sign

    def sqrt(self) -> LlvmValue:
        return self.intrinsic("sqrt")

    @property
    def has_rounding(self) -> bool:
        return self.fn.module.has_rounding

    def library(self, name: str) -> LlvmValue:
        return self.intrinsic(name)

    def fma(self, factor: LlvmValue | float, addend: LlvmValue | float) -> LlvmValue:
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def select(self, if_true: LlvmValue | float, if_false: LlvmValue | float) -> LlvmValue:
        model = if_true if isinstance(if_true, LlvmValue) else if_false
        assert isinstance(model, LlvmValue)
        return self.fn.emit(model.kind, model.lanes, f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def to(self, kind: str, signed: bool = True) -> LlvmValue:
        if kind == self.kind:
            return self
        grows = bits_of(kind) > bits_of(self.kind)
        if self.is_float and kind[0] == "i":
            opcode = "fptosi" if signed else "fptoui"
        elif self.is_float:
            opcode = "fpext" if grows else "fptrunc"
        elif kind[0] == "f":
            opcode = "sitofp" if signed else "uitofp"
        elif grows:
            opcode = "sext" if signed else "zext"
        else:
            opcode = "trunc"
        return self.fn.emit(kind, self.lanes, f"{opcode} {self} to {type_name(kind, self.lanes)}")

    def bitcast(self, kind: str, lanes: int | None = None) -> LlvmValue:
        lanes = self.lanes if lanes is None else lanes
        return self.fn.emit(kind, lanes, f"bitcast {self} to {type_name(kind, lanes)}")

    def patched(self, where: LlvmValue, rare: Callable[[], LlvmValue]) -> LlvmValue:
        needed = self.fn.call(f"llvm.vector.reduce.or.{where.suffix}", "i1", 0, where)
        return self.fn.either(needed, lambda: [where.select(rare(), self)], lambda: [self])[0]

    def shuffle(self, picks: Sequence[int], other: LlvmValue | None = None) -> LlvmValue:
        """Lanes picked from this vector followed by `other`."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.fn.emit(self.kind, len(picks), f"shufflevector {self}, {other or self.type + ' poison'}, {mask}")

    def insert(self, lane: int, scalar: LlvmValue) -> LlvmValue:
        return self.fn.emit(self.kind, self.lanes, f"insertelement {self}, {scalar}, i32 {lane}")

    def extract(self, lane: int) -> LlvmValue:
        return self.fn.emit(self.kind, 0, f"extractelement {self}, i32 {lane}")

    def splat(self, lanes: int) -> LlvmValue:
        return LlvmValue(self.fn, self.kind, lanes, "poison").insert(0, self).shuffle([0] * lanes)

    def at(self, index: LlvmValue | int, kind: str = "i8") -> LlvmValue:
        """This pointer moved by `index` elements. It may leave its buffer as long as nothing is read there."""
        if isinstance(index, int):
            if index == 0:
                return self
            index = self.fn.constant("i64", index)
        return self.fn.emit("ptr", 0, f"getelementptr {type_name(kind)}, {self}, {index}")

    @property
    def is_null(self) -> LlvmValue:
        return self.fn.emit("i1", 0, f"icmp eq {self}, null")

    def load(self, kind: str, lanes: int = 0) -> LlvmValue:
        return self.fn.emit(kind, lanes, f"load {type_name(kind, lanes)}, {self}, align 1")

    def store(self, value: LlvmValue) -> None:
        self.fn.do(f"store {value}, {self}, align 1")


@dataclass
class LlvmScope:
    """The body of a loop or branch. It joins its parent only when it closes, so code can still be hoisted before it."""

    block: str
    lines: list[str] = field(default_factory=list)
    known: dict[tuple[str, Index], LlvmValue] = field(default_factory=dict)  # for later code in this scope to reuse


@dataclass
class LlvmLoop:
    index: LlvmValue
    values: list[LlvmValue]  # loop-carried values: the body assigns the next ones, and the last stay after the loop
    step: LlvmValue | int = 1


@dataclass
class _Iteration:
    """An iteration of a loop. Its body assigns the next iteration's state and values, and whether there is one."""

    state: LlvmValue
    values: list[LlvmValue]
    again: LlvmValue | None = None


class LlvmModule:
    def __init__(self, has_rounding: bool = False) -> None:
        self.has_rounding = has_rounding  # SSE2 has no instruction for it
        self.declarations: dict[str, str] = {}
        self.functions: list[LlvmFunction] = []
        self._tables: dict[tuple[int | str, ...], str] = {}

    def function(self, name: str, *kinds: str) -> LlvmFunction:
        self.functions.append(LlvmFunction(self, name, kinds))
        self.declarations[name] = ""
        return self.functions[-1]

    def table(self, numbers: tuple[int | str, ...]) -> str:
        """The name of a constant array of 64-bit integers. A string stands for that function's address."""
        if numbers not in self._tables:
            name = self._tables[numbers] = f"@table{len(self._tables)}"
            items = ", ".join(
                f"i64 ptrtoint (ptr @{each} to i64)" if isinstance(each, str) else f"i64 {each}" for each in numbers
            )
            self.declarations[name] = f"{name} = private constant [{len(numbers)} x i64] [{items}], align 64"
        return self._tables[numbers]

    def __str__(self) -> str:
        return "\n".join([*filter(None, self.declarations.values()), *map(str, self.functions)])


class LlvmFunction:
    """A function. It returns nothing, unless its `result` is set."""

    def __init__(self, module: LlvmModule, name: str, kinds: Sequence[str]) -> None:
        self.module, self.name = module, name
        self.arguments = [LlvmValue(self, kind, 0, f"%argument{i}") for i, kind in enumerate(kinds)]
        self.result: LlvmValue | None = None
        self.scopes = [LlvmScope("entry")]
        self._numbers = itertools.count()
        self._stack: list[str] = []

    def __str__(self) -> str:
        # Without the width attribute LLVM splits 512-bit vectors on CPUs that prefer 256.
        signature = f"{self.result.type if self.result else 'void'} @{self.name}({', '.join(map(str, self.arguments))})"
        head = f'define {signature} nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([head, "entry:", *self._stack, *self.scopes[0].lines, f"  ret {self.result or 'void'}", "}"])

    @property
    def null(self) -> LlvmValue:
        return LlvmValue(self, "ptr", 0, "null")

    def do(self, instruction: str) -> None:
        self.scopes[-1].lines.append("  " + instruction)

    def emit(self, kind: str, lanes: int, instruction: str) -> LlvmValue:
        value = self._fresh(kind, lanes)
        self.do(f"{value.name} = {instruction}")
        return value

    def constant(self, kind: str, number: float, lanes: int = 0) -> LlvmValue:
        text = _literal(kind, number)
        return LlvmValue(self, kind, lanes, f"splat ({type_name(kind)} {text})" if lanes else text)

    def vector(self, kind: str, numbers: Sequence[float]) -> LlvmValue:
        return LlvmValue(self, kind, len(numbers), f"<{', '.join(str(self.constant(kind, n)) for n in numbers)}>")

    def table(self, numbers: tuple[int | str, ...]) -> LlvmValue:
        return LlvmValue(self, "ptr", 0, self.module.table(numbers))

    def call(self, name: str, kind: str, lanes: int, *arguments: LlvmValue) -> LlvmValue:
        returned = type_name(kind, lanes)
        if name not in self.module.declarations:
            self.module.declarations[name] = f"declare {returned} @{name}({', '.join(a.type for a in arguments)})"
        instruction = f"call {returned} @{name}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(kind, lanes, instruction)
        self.do(instruction)
        return LlvmValue(self, kind, 0, "")

    def stack(self, size: int) -> LlvmValue:
        """A pointer to `size` bytes that last as long as the call."""
        pointer = self._fresh("ptr", 0)
        self._stack.append(f"  {pointer.name} = alloca [{size} x i8], align 64")
        return pointer

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Emit into the scope at `depth`, in front of the loops and branches that are open inside it."""
        inner = self.scopes[depth + 1 :]
        del self.scopes[depth + 1 :]
        yield
        self.scopes += inner

    @contextmanager
    def loop(
        self, stop: LlvmValue | int, carried: Sequence[LlvmValue] = (), runs: bool = False, usual: int = 4
    ) -> Iterator[LlvmLoop]:
        """Count from 0 while below `stop`. `runs` promises at least one iteration.

        `usual` is the rough trip count. Without it LLVM would give registers to the deepest loop, not the busiest.
        """
        stop = self.constant("i64", stop) if isinstance(stop, int) else stop
        with self._repeat(stop.constant(0), carried, None if runs else lambda: stop > 0, usual) as iteration:
            # Hides the index from loop strength reduction, which would take most of the compile time and gain nothing.
            loop = LlvmLoop(self.emit("i64", 0, f"freeze {iteration.state}"), iteration.values)
            yield loop
            iteration.state, iteration.values = loop.index + loop.step, loop.values
            iteration.again = iteration.state < stop
        loop.values = iteration.values

    @contextmanager
    def loop_over_bits(self, word: LlvmValue, carried: Sequence[LlvmValue]) -> Iterator[LlvmLoop]:
        """A loop whose index is the number of each bit that is set in `word`, from the lowest."""
        with self._repeat(word, carried, lambda: word.ne(0), usual=32) as iteration:
            never_zero = self.constant("i1", 1)
            loop = LlvmLoop(self.call("llvm.cttz.i64", "i64", 0, iteration.state, never_zero), iteration.values)
            yield loop
            iteration.state, iteration.values = iteration.state & (iteration.state - 1), loop.values
            iteration.again = iteration.state.ne(0)
        loop.values = iteration.values

    @contextmanager
    def _repeat(
        self, start: LlvmValue, carried: Sequence[LlvmValue], enters: Callable[[], LlvmValue] | None, usual: int
    ) -> Iterator[_Iteration]:
        """A loop that is tested at its end, and by `enters`, if given, before its first iteration."""
        phis = [self._fresh(value.kind, value.lanes) for value in (start, *carried)]
        head, done = self._label(), self._label()
        self.scopes.append(LlvmScope(head))
        iteration = _Iteration(phis[0], phis[1:])
        yield iteration
        weights = f'!{{!"branch_weights", i32 {min(max(usual, 2), 64) - 1}, i32 1}}'
        self.do(f"br {iteration.again}, label %{head}, label %{done}, !prof {weights}")
        body = self.scopes.pop()
        before = self.scopes[-1].block
        self.do(f"br {enters()}, label %{head}, label %{done}, !prof {weights}" if enters else f"br label %{head}")
        self._begin(head)
        for phi, first, last in zip(phis, [start, *carried], [iteration.state, *iteration.values], strict=True):
            self.do(f"{phi.name} = phi {phi.type} [{first.name}, %{before}], [{last.name}, %{body.block}]")
        self.scopes[-1].lines += body.lines
        self._begin(done)
        if enters:
            iteration.values = self._merge(carried, before, iteration.values, body.block)

    def either(
        self,
        condition: LlvmValue,
        if_true: Callable[[], Sequence[LlvmValue] | None],
        if_false: Callable[[], Sequence[LlvmValue] | None],
    ) -> list[LlvmValue]:
        """Branch, and return the values of whichever side ran."""
        labels, done, sides = (self._label(), self._label()), self._label(), []
        for label, side in zip(labels, (if_true, if_false), strict=True):
            self.scopes.append(LlvmScope(label))
            values = side() or ()
            self.do(f"br label %{done}")
            sides.append((values, self.scopes.pop()))
        self.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, (_, body) in zip(labels, sides, strict=True):
            self._begin(label, body.lines)
        self._begin(done)
        return self._merge(sides[0][0], sides[0][1].block, sides[1][0], sides[1][1].block)

    @contextmanager
    def when(self, condition: LlvmValue) -> Iterator[None]:
        label, done = self._label(), self._label()
        self.scopes.append(LlvmScope(label))
        yield
        self.do(f"br label %{done}")
        body = self.scopes.pop()
        self.do(f"br {condition}, label %{label}, label %{done}")
        self._begin(label, body.lines)
        self._begin(done)

    def _merge(self, ours: Sequence[LlvmValue], block: str, theirs: Sequence[LlvmValue], other: str) -> list[LlvmValue]:
        return [
            self.emit(a.kind, a.lanes, f"phi {a.type} [{a.name}, %{block}], [{b.name}, %{other}]")
            for a, b in zip(ours, theirs, strict=True)
        ]

    def _fresh(self, kind: str, lanes: int) -> LlvmValue:
        return LlvmValue(self, kind, lanes, f"%v{next(self._numbers)}")

    def _label(self) -> str:
        return f"block{next(self._numbers)}"

    def _begin(self, label: str, lines: Sequence[str] = ()) -> None:
        self.scopes[-1].lines += [f"{label}:", *lines]
        self.scopes[-1].block = label
