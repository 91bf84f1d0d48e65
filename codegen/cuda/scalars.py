"""`Number` for CUDA: one value of one thread, as the name of a C constant."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from convplan.codegen.cuda.writer import Writer
from convplan.codegen.maths import casts
from convplan.layouts.elements import BFLOAT16, FLOAT32, Element


def _operator(symbol: str, kind: str | None = None, wraps: bool = False) -> Callable[[Scalar, Scalar | float], Scalar]:
    """The method for a binary C operator. `kind` is the result's, and `wraps` says that integers may overflow."""

    def apply(self: Scalar, other: Scalar | float) -> Scalar:
        if wraps and not self._is_float:
            unsigned = "u64" if self.kind == "i64" else "u32"  # only unsigned arithmetic may wrap in C
            return self._new(f"{unsigned}({self}) {symbol} {unsigned}({self._like(other)})")
        return self._new(f"{self} {symbol} {self._like(other)}", kind)

    return apply


@dataclass(frozen=True, eq=False)
class Scalar:
    code: Writer
    kind: str
    text: str

    __add__ = _operator("+", wraps=True)
    __sub__ = _operator("-", wraps=True)
    __mul__ = _operator("*", wraps=True)
    __truediv__ = _operator("/")
    __and__ = _operator("&")
    __or__ = _operator("|")
    __xor__ = _operator("^")
    __lshift__ = _operator("<<", wraps=True)
    __rshift__ = _operator(">>")
    __lt__ = _operator("<", "i1")
    __le__ = _operator("<=", "i1")
    __gt__ = _operator(">", "i1")
    __ge__ = _operator(">=", "i1")
    eq = _operator("==", "i1")
    ne = _operator("!=", "i1")

    def __str__(self) -> str:
        return self.text

    def __neg__(self) -> Scalar:
        return self._new(f"-{self}") if self._is_float else self.constant(0) - self

    def __abs__(self) -> Scalar:
        return self.library("fabs") if self._is_float else (self < 0).select(-self, self)

    def sqrt(self) -> Scalar:
        return self.library("sqrt")

    def constant(self, number: float) -> Scalar:
        literal = _float_literal(self.kind, number) if self._is_float else _integer_literal(int(number))
        return Scalar(self.code, self.kind, f"{self.kind}({literal})")

    def fma(self, factor: Scalar | float, addend: Scalar | float) -> Scalar:
        return self._new(f"multiply_add({self}, {self._like(factor)}, {self._like(addend)})")

    def select(self, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
        model = if_true if isinstance(if_true, Scalar) else if_false
        assert isinstance(model, Scalar)
        return self._new(f"{self} ? {model._like(if_true)} : {model._like(if_false)}", model.kind)

    def to(self, kind: str, signed: bool = True) -> Scalar:
        if kind == self.kind:
            return self
        if kind == "f16":
            return self._new(f"to_half({self})", kind)
        if self.kind == "f16":
            return self._new(f"from_half({self})", kind)
        if signed or self._is_float:
            return self._new(self.text, kind)  # the declaration converts it
        return self._new(f"u{self.kind[1:]}({self})", kind)

    def bitcast(self, kind: str) -> Scalar:
        return self._new(f"same_bits<{kind}>({self})", kind)

    def patched(self, where: Scalar, rare: Callable[[], Scalar]) -> Scalar:
        name = self.code.declare(self.kind, self.text)
        with self.code.when(where.text):
            self.code.line(f"{name} = {rare()};")
        return self._new(name)

    @property
    def has_rounding(self) -> bool:
        return True

    def library(self, name: str) -> Scalar:
        suffix = "f" if self.kind == "f32" else ""
        return self._new(f"{name}{suffix}({self})")

    def cast(self, source: Element, destination: Element) -> Scalar:
        if (source, destination) == (FLOAT32, BFLOAT16):
            return self._new(f"to_bfloat16({self})", "i16")
        return casts.cast(self, source, destination, hardware_half=True)

    @property
    def _is_float(self) -> bool:
        return self.kind.startswith("f")

    def _new(self, expression: str, kind: str | None = None) -> Scalar:
        kind = kind or self.kind
        return Scalar(self.code, kind, self.code.define(kind, expression))

    def _like(self, other: Scalar | float) -> Scalar:
        return other if isinstance(other, Scalar) else self.constant(other)


def _float_literal(kind: str, number: float) -> str:
    """An exact C literal. C has none for an infinity or a NaN, so those are given by their bits."""
    size = kind[1:]
    with np.errstate(over="ignore"):
        rounded = np.array(number, f"float{size}")
    if np.isfinite(rounded):
        return float(rounded).hex()
    bits = rounded.view(f"uint{size}")
    return f"same_bits<{kind}>(u{size}({bits}u))"


def _integer_literal(number: int) -> str:
    return str(number) if abs(number) < 2**31 else f"{number % 2**64}ull"
