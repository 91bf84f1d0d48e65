"""The arithmetic that casts and epilogues are written in, so that each is defined once for every back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, Self, TypeVar


class Number(Protocol):
    """A run-time value, possibly many lanes wide. Operations emit code. Python numbers take the other operand's kind.

    `kind` is f32, f64, f16 (for `to` and `bitcast` only), i8, i16, i32, i64 or, for the result of a comparison, i1.
    Integers are signed and wrap. Float comparisons are false on NaN, except for `ne`.
    """

    @property
    def kind(self) -> str: ...
    @property
    def has_rounding(self) -> bool:
        """Whether `library("rint")` is one instruction."""

    def __add__(self, other: Self | float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def __neg__(self) -> Self: ...
    def __abs__(self) -> Self: ...
    def __and__(self, other: Self | int) -> Self: ...
    def __or__(self, other: Self | int) -> Self: ...
    def __xor__(self, other: Self | int) -> Self: ...
    def __lshift__(self, other: Self | int) -> Self: ...
    def __rshift__(self, other: Self | int) -> Self: ...  # keeps the sign
    def __lt__(self, other: Self | float) -> Self: ...
    def __le__(self, other: Self | float) -> Self: ...
    def __gt__(self, other: Self | float) -> Self: ...
    def __ge__(self, other: Self | float) -> Self: ...
    def eq(self, other: Self | float) -> Self: ...
    def ne(self, other: Self | float) -> Self: ...
    def sqrt(self) -> Self: ...

    def constant(self, number: float) -> Self:
        """`number` with this value's kind and width."""

    def fma(self, factor: Self | float, addend: Self | float) -> Self:
        """self * factor + addend, fused only where the target can fuse."""

    def select(self, if_true: Self | float, if_false: Self | float) -> Self:
        """Choose by this i1 value. At most one choice may be a Python number."""

    def to(self, kind: str, signed: bool = True) -> Self:
        """Convert the value. Floats become integers by truncation and must be in range."""

    def bitcast(self, kind: str) -> Self:
        """The same bits as another kind of the same size."""

    def patched(self, where: Self, rare: Callable[[], Self]) -> Self:
        """`where.select(rare(), self)`, with the code of `rare` run only if some lane needs it."""

    def library(self, name: str) -> Self:
        """A function of the platform's maths library, lane by lane. Slow, except for `rint` where `has_rounding`."""


N = TypeVar("N", bound=Number)  # a function of `N`s serves every back end
