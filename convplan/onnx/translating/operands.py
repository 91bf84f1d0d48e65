"""The kinds of operand that only ONNX has. `frontend/operands.py` has the shared ones."""

from __future__ import annotations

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


class Numbers(NamedTuple):
    """A small tensor in which some elements are `Size`s, such as the result of a Shape node."""

    items: Array  # of Python objects
    dtype: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.items.shape)


def dtype_of(operand: Any) -> Any:
    """The NumPy type of any operand. A `Value` has only the name of its own."""
    return element(operand.dtype).dtype if isinstance(operand.dtype, str) else operand.dtype
