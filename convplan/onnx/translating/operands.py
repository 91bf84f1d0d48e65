"""What a tensor of a model can be while it is translated, beside a graph's `Value` or a constant array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import ranges_in, varies
from convplan.layouts.errors import UnsupportedError
from convplan.memory.arrays import Array
from convplan.problem.descriptor import BYTES

MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)  # what a bad node gives rise to


class NeedsFixedSizes(UnsupportedError):
    def __init__(self, sizes: object) -> None:
        super().__init__("convplan has it only for sizes that are fixed")
        self.ranges = ranges_in(sizes)


def require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"convplan has it only {what}")


def require_fixed(*sizes: Any) -> None:
    if varies(*sizes):
        raise NeedsFixedSizes(sizes)


def require_wide(x: Any) -> None:
    """For an operator of several layers, whose intermediate values a narrow type might not hold."""
    require(str(x.dtype) in ("float32", "float64"), "in float32 and float64")


def checked_axis(axis: int, rank: int) -> int:
    """Counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def limits_of(dtype: Any) -> Any:
    """`np.iinfo` or `np.finfo`, for the narrow types too."""
    import ml_dtypes  # put off, because it can take most of a second

    return (ml_dtypes.iinfo if "int" in str(dtype) else ml_dtypes.finfo)(dtype)


def sliced_places(size: int, start: int, stop: int, step: int) -> Array:
    """Those that a Slice takes. Going backwards from before the first place, it takes that one, and NumPy none."""
    start, stop = (each + size if each < 0 else each for each in (start, stop))
    low, high = (-1, size - 1) if step < 0 else (0, size)
    return np.arange(min(max(start, 0), high), min(max(stop, low), high), step)


def quantisation_along(
    shape: Sequence[int], scales: Array, zero_points: Array, axis: int, block_size: int
) -> tuple[Array, Array]:
    """Both, in shapes that broadcast against a tensor of this one."""
    if scales.size == zero_points.size == 1:
        return scales.reshape(()), zero_points.reshape(())
    axis = checked_axis(axis, len(shape))
    if block_size:
        blocks = np.arange(shape[axis]) // block_size
        return scales.take(blocks, axis), zero_points.take(blocks, axis)
    along = [size if each == axis else 1 for each, size in enumerate(shape)]
    scales, zero_points = (np.broadcast_to(each.ravel(), along[axis]).reshape(along) for each in (scales, zero_points))
    return scales, zero_points


class Given(NamedTuple):
    """An array that a piece is handed on each run. It is an input of the graph if more than its shape is needed."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    example: Array | None = None
    is_widened: bool = False  # from float16, in which the array comes


class Numbers(NamedTuple):
    """A small tensor of which some elements are `Size`s."""

    items: Array  # of objects
    dtype: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.items.shape)


class Filled(NamedTuple):
    """One number throughout a shape that has `Size`s."""

    number: Array  # with no axes
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.number.dtype


@dataclass(frozen=True, eq=False)
class Quantised:
    """The result of a DequantizeLinear, which stays in 8 bits for the layers that can read those."""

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
        """Whether it is an activation of bytes with one scale."""
        return self.is_bytes and self.scale.size == 1 and not isinstance(self.stored, np.ndarray)

    def is_stored_as(self, scale: Array, zero_point: Array) -> bool:
        is_alike = self.is_plain and scale.size == 1 and str(self.stored.dtype) == str(zero_point.dtype)
        return is_alike and (self.scale.item(), self.zero_point.item()) == (scale.item(), zero_point.item())
