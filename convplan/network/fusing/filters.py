"""The filters that fusion derives from a graph's constants. A warm start calls these again, without fusing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from convplan.memory.arrays import Array


def scaled(groups: int, transposed: bool, dtype: str, weights: Array, scale: Array) -> Array:
    """The filter with each output channel multiplied by its scale."""
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    per_channel = (groups, 1, -1) if transposed else (groups, -1, 1)
    factors = scale.reshape(*per_channel, *[1] * (weights.ndim - 2)).astype(dtype)
    with np.errstate(all="ignore"):
        product: Array = by_group.astype(dtype, copy=False) * factors
    return product.reshape(weights.shape)


def upsampled(groups: int, factors: Sequence[int], weights: Array) -> Array:
    """The transposed filter that does on a small image what `weights` does once its pixels are repeated."""
    summed: Array = np.asarray(weights, np.float64)
    for axis, factor in enumerate(factors, 2):  # a full convolution with `factor` ones, along each axis
        widths = [(factor - 1, factor - 1) if each == axis else (0, 0) for each in range(weights.ndim)]
        padded = np.pad(np.flip(summed, axis), widths)
        summed = np.lib.stride_tricks.sliding_window_view(padded, factor, axis).sum(-1)
    outputs, inputs, *kernel = summed.shape
    by_group = summed.reshape(groups, outputs // groups, inputs, *kernel)
    return by_group.swapaxes(1, 2).reshape(groups * inputs, outputs // groups, *kernel)
