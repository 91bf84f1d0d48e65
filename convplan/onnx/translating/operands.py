"""The kinds of operand that only ONNX has. `frontend/operands.py` has the shared ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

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


class Truth(NamedTuple):
    """A tensor of booleans that the graph computes."""

    numbers: Any  # a float32 `Value` of ones and zeros
    is_nan_of: Any = None  # the tensor that it tests, if it is an IsNaN

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.numbers.shape)

    @property
    def dtype(self) -> Any:
        return np.dtype(bool)
