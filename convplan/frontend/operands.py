"""The operands that operators take besides `Value`s and constant arrays, and the checks that refuse a node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.memory.arrays import Array
from convplan.network.building.arithmetic import working_type
from convplan.problem.descriptor import BYTES

FLOATS = ("float32", "float64", "float16", "bfloat16")


class Filled(NamedTuple):
    """A tensor that holds one number throughout, and whose shape has `Size`s."""

    number: Array  # a scalar
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.number.dtype


class Truth(NamedTuple):
    """A tensor of booleans that the graph computes, or is given."""

    numbers: Any  # a `Value` of ones and zeros: float32, or bytes as it is given
    is_nan_of: Any = None  # the tensor that it tests, if it is an IsNaN

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.numbers.shape)

    @property
    def dtype(self) -> Any:
        return np.dtype(bool)


@dataclass(frozen=True, eq=False)
class Quantised:
    """The tensor `(stored - zero_point) * scale`. Layers that can read 8 bits take `stored` directly."""

    stored: Any
    scale: Array  # like the zero point, it broadcasts against the stored tensor
    zero_point: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape)

    @property
    def dtype(self) -> Any:
        return self.scale.dtype

    @property
    def is_bytes(self) -> bool:
        return str(self.stored.dtype) in BYTES and self.scale.dtype == np.float32

    @property
    def is_plain(self) -> bool:
        """Whether it is an 8-bit activation with a single scale."""
        return self.is_bytes and self.scale.size == 1 and not isinstance(self.stored, np.ndarray)

    def is_stored_as(self, scale: Array, zero_point: Array) -> bool:
        is_alike = self.is_plain and scale.size == 1 and str(self.stored.dtype) == str(zero_point.dtype)
        return is_alike and (self.scale.item(), self.zero_point.item()) == (scale.item(), zero_point.item())


def is_constant(x: Any) -> bool:
    return isinstance(x.stored if isinstance(x, Quantised) else x, np.ndarray)


class NeedsFixedSizes(UnsupportedError):
    """A node could be translated if some sizes did not vary."""

    def __init__(self) -> None:
        super().__init__("convplan has it only for sizes that are fixed")


def require(condition: Any, what: str) -> None:
    """Refuse the node unless `condition` holds. `what` completes the reason that the user sees."""
    if not condition:
        raise UnsupportedError(f"convplan has it only {what}")


def require_fixed(*sizes: Any) -> None:
    if varies(*sizes):
        raise NeedsFixedSizes


def require_wide(x: Any) -> None:
    """Refuse 16-bit floats, for an operator whose intermediate results might not fit in them."""
    require(str(x.dtype) == working_type(x), "in float32 and float64")


def require_storable(x: Any) -> None:
    require(str(x.dtype) in (*FLOATS, *BYTES) and 0 not in x.shape, "on floats and bytes, if not empty")


def checked_axis(axis: int, rank: int) -> int:
    """The axis counted from the front. A negative one counts from the back."""
    if not -rank <= axis < rank:
        raise DescriptorError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank
