"""The strides of arrays without gaps."""

from __future__ import annotations

import functools
from collections.abc import Sequence


def memory_order(axes: int, channels_last: bool) -> tuple[int, ...]:
    """The axes of an (N, C, *spatial) array, outermost in memory first."""
    return (0, *range(2, axes), 1) if channels_last and axes > 2 else tuple(range(axes))


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], channels_last: bool, itemsize: int = 1) -> tuple[int, ...]:
    """The strides of a contiguous array, in elements or, given `itemsize`, in bytes."""
    strides = [0] * len(shape)
    step = itemsize
    for axis in reversed(memory_order(len(shape), channels_last)):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def has_strides(shape: tuple[int, ...], strides: Sequence[float], channels_last: bool) -> bool:
    wanted = dense_strides(shape, channels_last)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def runs_along_channels(shape: Sequence[int], strides: Sequence[float]) -> bool:
    """Whether an array with these strides is nearer to channels-last than to channels-first."""
    steps = [abs(stride) for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1 and stride]
    return bool(steps) and shape[1] > 1 and 0 < abs(strides[1]) < min(steps)
