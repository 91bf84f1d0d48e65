"""`Routine`: a statement that spells out its loads, arithmetic and stores, for layers that are not sums of products.

`recorder.py` writes one from ordinary Python. Values are numbered. Each has as many lanes as the routine, or a single
lane that is broadcast.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from convplan.codegen.ir.access import Access, Guard, Range, Store
from convplan.codegen.ir.index import Index
from convplan.codegen.maths.elementary import decay, flushed_decay
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import Element


def _in_low_half(value: Any, factor: Any) -> Any:
    """Adding 1.5 * 2^23 to a float32 leaves its nearest whole number in the low bits."""
    return value.fma(factor, 1.5 * 2**23).bitcast("i32")


def _hashed_with(bits: Any, key: Any) -> Any:
    """Each bit of the two int32s changes about half of the result's. Both go through MurmurHash3's finaliser."""

    def mixed(x: Any) -> Any:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> shift & (1 << 32 - shift) - 1)) * (factor - 2**32)
        return x ^ (x >> 16 & 0xFFFF)

    return mixed(mixed(bits + 1) ^ key)


# What a `Compute` can name. Each takes values of `Number`.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: post_op.function for name, post_op in POST_OPS.items()},
    **{f"{name} gradient": post_op.gradient for name, post_op in POST_OPS.items()},
    **{f"{name} residual gradient": op.residual_gradient for name, op in POST_OPS.items() if op.residual_gradient},
    "less": operator.lt,
    "greater": lambda a, b: (a > b).select(a, b),  # one instruction, where "max" must look for NaN
    "decay": decay,
    "flushed decay": flushed_decay,
    "or": operator.or_,
    "equal": lambda a, b: a.eq(b),
    "unequal": lambda a, b: a.ne(b),
    "fma": lambda a, b, c: a.fma(b, c),
    # The nearest whole number to `a * b` as an int16, and two of those as a pair. Any other value gives some number.
    "int16": lambda a, b: _in_low_half(a, b).to("i16"),
    "int16 pair": lambda a, b, factor: _in_low_half(a, factor) & 0xFFFF | _in_low_half(b, factor) << 16,
    "hashed with": _hashed_with,
    "as fraction": lambda bits: (bits & 2**24 - 1).to("f32") * 2.0**-24,  # a float32 from 0 to below 1
    "select": lambda condition, a, b: condition.select(a, b),
}


@dataclass(frozen=True)
class Constant:
    result: int
    number: float
    element: Element


@dataclass(frozen=True)
class Position:
    """An index as a value."""

    result: int
    position: Index
    element: Element


@dataclass(frozen=True)
class Locate:
    """The reverse of `Position`: `variable` becomes the whole part of a value of one lane.

    The variable is clamped to its bounds, so that damaged scratch cannot send an access astray.
    """

    variable: Index
    operand: int


@dataclass(frozen=True)
class Holds:
    """Whether all of `guards` hold, lane by lane."""

    result: int
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class Load:
    result: int
    access: Access
    element: Element


@dataclass(frozen=True)
class Cast:
    result: int
    operand: int
    source: Element
    destination: Element


@dataclass(frozen=True)
class Compute:
    """Apply one of `OPERATIONS` to the values `operands` and then the constants `numbers`."""

    result: int
    operation: str
    operands: tuple[int, ...]
    numbers: tuple[float, ...] = ()


@dataclass(frozen=True)
class Across:
    """Combine all lanes into one, in a fixed order."""

    result: int
    operand: int
    operation: str


@dataclass(frozen=True)
class Assign:
    """Give `result` all lanes of `operand`. Only this may assign a value again, and so carry one through a loop."""

    result: int
    operand: int


@dataclass(frozen=True)
class Write:
    """Store a value. If the address does not depend on the lane, the value must have one lane."""

    store: Store
    operand: int
    element: Element


@dataclass(frozen=True)
class Prefetch:
    """Prefetch an address, which may lie outside its buffer."""

    access: Access


@dataclass(frozen=True)
class Repeat:
    span: Range
    body: Sequence[Instruction]
    are_apart: bool = False  # a promise that no iteration touches memory that another writes


@dataclass(frozen=True)
class Branch:
    """Run `body` if the guards hold, and else `otherwise`. The guards must be the same in every lane."""

    guards: tuple[Guard, ...]
    body: Sequence[Instruction]
    otherwise: Sequence[Instruction]
    condition: int | None = None  # on a CPU, a comparison that stands in for the guards, and must hold in all lanes


Instruction: TypeAlias = (
    Constant | Position | Locate | Holds | Load | Cast | Compute | Across | Assign | Write | Prefetch | Repeat | Branch
)


@dataclass(frozen=True)
class Routine:
    """Run `body` for all values of `lane` at once: in a vector on a CPU, and in one thread on a GPU."""

    lane: Index
    body: Sequence[Instruction]

    @property
    def accesses(self) -> list[Access]:
        accesses = []
        for instruction in flattened(self.body):
            if isinstance(instruction, Load | Prefetch):
                accesses.append(instruction.access)
            elif isinstance(instruction, Write):
                accesses += instruction.store.accesses
        return accesses


def flattened(body: Sequence[Instruction]) -> Iterator[Instruction]:
    """The instructions of `body`, and of the loops and branches in it."""
    for instruction in body:
        yield instruction
        if isinstance(instruction, Repeat | Branch):
            yield from flattened(instruction.body)
        if isinstance(instruction, Branch):
            yield from flattened(instruction.otherwise)


def varies(access: Access, lane: Index) -> bool:
    """Whether the lanes of `access` can differ."""
    return access.offset.uses(lane) or any(guard.position.uses(lane) for guard in access.guards)
