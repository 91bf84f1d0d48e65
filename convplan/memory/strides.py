"""The strides of arrays without gaps."""

from __future__ import annotations

import functools


def memory_order(axes: int, channels_last: bool) -> tuple[int, ...]:
    """The axes of an (N, C, *spatial) array, outermost in memory first."""
    return (0, *range(2, axes), 1) if channels_last and axes > 2 else tuple(range(axes))


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], channels_last: bool, itemsize: int = 1) -> tuple[int, ...]:
    """In elements or, given `itemsize`, in bytes."""
    strides = [0] * len(shape)
    step = itemsize
    for axis in reversed(memory_order(len(shape), channels_last)):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)
