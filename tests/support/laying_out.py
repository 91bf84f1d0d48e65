"""Moves values into a tensor and back with NumPy, as `convert` would compile a kernel for nearly every tensor.

The long form also converts, and compares.
"""

import functools

import numpy as np
from effort import LONG

import convplan
from convplan.layouts.layout import arrange


def _places(tensor):
    """For each logical element, its place in the flattened physical array."""
    offsets = []
    for size, halo, factors in arrange(tensor.layout, tensor.shape).axes:
        rest, offset = np.arange(size) + halo, 0
        for extent, stride in reversed(factors):
            rest, digit = np.divmod(rest, max(extent, 1))
            offset = offset + digit * stride
        offsets.append(offset)
    return functools.reduce(np.add.outer, offsets)


def filled(tensor, values):
    """`tensor` holds zeros, and is no slice."""
    assert values.shape == tensor.shape
    tensor.data.reshape(-1)[_places(tensor)] = values
    if LONG:
        assert convplan.convert(values.astype(tensor.dtype), tensor.layout).data.tobytes() == tensor.data.tobytes()
    return tensor


def laid_out(values, layout):
    zeros = np.zeros(layout.physical_shape(values.shape), values.dtype)
    return filled(convplan.Tensor(zeros, layout, values.shape), values)


def contents(tensor):
    values = tensor.data.reshape(-1)[_places(tensor)]
    if LONG:
        assert tensor.numpy().tobytes() == values.tobytes()
    return values
