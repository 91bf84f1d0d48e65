"""Calls that differ only in their batch and spatial sizes. After the first size, they share kernels for a range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from convplan.codegen.ir.sizes import SizeRange, Sizes, ranges_in, sizes_around
from convplan.layouts.errors import DescriptorError
from convplan.problem.conv_descriptor import ConvDescriptor

T = TypeVar("T")

_MOST_RANGES = 8  # of one family


class _Member(NamedTuple, Generic[T]):
    axes: Sequence[SizeRange | int]  # of the input
    value: T


class Family(Generic[T]):
    """Two threads may both add a range, which costs only time."""

    def __init__(self, first: tuple[int, ...]) -> None:
        """`first` is the input's shape in the first call."""
        self._first = first
        self._members: list[_Member[T]] = []

    def is_first_size(self, shape: tuple[int, ...]) -> bool:
        """A new batch needs no new code, unless the layer is fully connected: its images are its pixels."""
        return shape[2:] == self._first[2:] if len(shape) > 2 else shape == self._first

    def find(self, shape: tuple[int, ...]) -> tuple[T, Sizes] | None:
        """What was added for a range that holds this shape of the input."""
        for axes, value in self._members:
            given = {}
            for axis, size in zip(axes, shape, strict=True):
                if isinstance(axis, SizeRange) and axis.holds(size):
                    given[axis.name] = size
                elif axis != size:
                    break
            else:
                return value, Sizes(given)
        return None

    def widened(self, shape: tuple[int, ...], describe: Callable[[tuple[int, ...]], ConvDescriptor]) -> ConvDescriptor:
        """For the sizes around `shape`. The batch, and an axis of one element, stay fixed until they have changed."""
        changing = [axis for axis, size in enumerate(shape) if size != self._first[axis] or (axis > 1 and size > 1)]
        names = {axis: f"axis{axis}" for axis in changing}

        def described(sizes: dict[str, int]) -> ConvDescriptor:
            return describe(tuple(sizes[names[axis]] if axis in names else size for axis, size in enumerate(shape)))

        def is_valid(sizes: dict[str, int]) -> bool:
            try:
                described(sizes)
            except DescriptorError:
                return False
            return True

        return described(sizes_around({name: shape[axis] for axis, name in names.items()}, is_valid))

    def add(self, desc: ConvDescriptor, value: T) -> None:
        axes = [ranges_in(size)[0] if ranges_in(size) else size for size in desc.input_shape]
        self._members = [*self._members[1 - _MOST_RANGES :], _Member(axes, value)]
