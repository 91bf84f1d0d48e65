"""The kinds of operand that only ONNX has. `frontend/operands.py` has the shared ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from convplan.layouts.elements import element
from convplan.memory.arrays import Array


class Given(NamedTuple):
    """An array that a piece receives on each run. It becomes an input of the graph if more than its shape is read."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    example: Array | None = None
    is_widened: bool = False  # the array arrives in float16, and is read as float32


@dataclass(frozen=True)
class Ratio:
    """A `Size` over a whole number, as a float, on its way to being rounded up or down."""

    numerator: int
    denominator: int
    roundings: int = 1  # that the float has been through

    def __float__(self) -> float:
        return self.numerator / self.denominator


class Numbers(NamedTuple):
    """A small tensor in which some elements are `Size`s or `Ratio`s, such as the result of a Shape node."""

    items: Array  # of Python objects
    dtype: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.items.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The whole numbers in it."""
        return tuple(each.numerator if isinstance(each, Ratio) else each for each in self.items.flat)


def dtype_of(operand: Any) -> Any:
    """The NumPy type of any operand. A `Value` has only the name of its own."""
    return element(operand.dtype).dtype if isinstance(operand.dtype, str) else operand.dtype
