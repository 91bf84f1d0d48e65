"""Runs a pass on a layer for larger images, so that a few sizes of machine code serve all.

What a pass reads is extended with zeros at the high end of each axis, and what it writes is cropped. A padding mode
is written into the extended input, and the gradient of that border is added to the elements that it copies.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convplan.layouts.elements import ELEMENTS
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.locality import is_one_sided

_MOST_GROWTH = 2.5
_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def bucket_size(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return size + -size % step


def enlarged(desc: ConvDescriptor, pass_name: str, changing: Sequence[bool]) -> ConvDescriptor | None:
    """The bucket of `desc`, rounded up along the `changing` axes. None if it has none, or is one."""
    borders = _borders(desc)
    padded = [size + sum(border) for size, border in zip(desc.input_shape[2:], borders, strict=True)]
    sizes = [bucket_size(size) if changes else size for size, changes in zip(padded, changing, strict=True)]
    sums_borders = pass_name == "bwd" and desc.padding_mode != "zeros"
    types = (desc.dtype, desc.filter_dtype, desc.output_dtype, desc.grad_input_dtype, desc.grad_filter_dtype)
    if (
        tuple(sizes) == desc.input_shape[2:]
        or math.prod(sizes) > _MOST_GROWTH * math.prod(padded)
        or any(name.startswith("float8") for name in types)  # array libraries can do little with these
        or (sums_borders and not ELEMENTS[desc.dtype].is_float)
    ):
        return None
    changes: dict[str, Any] = {
        "input_shape": (*desc.input_shape[:2], *sizes),
        "padding": [np.subtract(pads, border) for pads, border in zip(desc.padding, borders, strict=True)],
        "padding_mode": "zeros",
    }
    if sums_borders:
        changes["grad_input_dtype"] = "float64" if desc.dtype == "float64" else "float32"
    return dataclasses.replace(desc, **changes)


def loses_one_sided_padding(desc: ConvDescriptor) -> bool:
    """Whether a bucket hides from the planner that an axis may be causal, by writing its padding out."""
    return any(is_one_sided(pads) and any(border) for pads, border in zip(desc.padding, _borders(desc), strict=True))


def extend(desc: ConvDescriptor, role: str, array: Any, larger: Any, zero: Any) -> None:
    """Fill `larger`, the bucket's array for `role`, from `array`."""
    larger[...] = zero
    if role != "input":
        larger[_output_part(desc)] = array
        return
    larger[_input_part(desc)] = array
    for before, border, origins in _copies(desc):
        larger[*before, border] = larger[*before, origins]


def crop(desc: ConvDescriptor, role: str, larger: Any, result: Any) -> None:
    """Fill `result` from `larger`, the bucket's output or input gradient."""
    with np.errstate(all="ignore"):
        if role == "output":
            result[...] = larger[_output_part(desc)]
        else:
            _add_borders_to_origins(larger, desc)
            result[...] = larger[_input_part(desc)]


def _input_part(desc: ConvDescriptor) -> tuple[Any, ...]:
    axes = zip(desc.input_shape[2:], _borders(desc), strict=True)
    return ..., *[slice(low, low + size) for size, (low, _) in axes]


def _output_part(desc: ConvDescriptor) -> tuple[Any, ...]:
    return ..., *[slice(size) for size in desc.output_shape[2:]]


def _add_borders_to_origins(gradient: Any, desc: ConvDescriptor) -> None:
    """Add the gradient of each border to the elements that it copies."""
    for before, border, origins in _copies(desc):
        part = gradient[*before, border]
        if desc.padding_mode == "replicate":
            origins, part = origins[:1], part.sum(axis=len(before), keepdims=True)
        gradient[*before, origins] += part


def _borders(desc: ConvDescriptor) -> list[tuple[int, int]]:
    """The padding that is written into the extended input, and not left to the layer.

    That is all of a padding mode's. Under a long stride it is zeros too, because "same" padding then varies with the
    size, and each amount would need a bucket of its own.
    """
    borders = []
    for (low, high), stride in zip(desc.padding, desc.stride, strict=True):
        is_written = desc.padding_mode != "zeros" or (stride > 2 and not desc.transposed)
        borders.append((max(low, 0), max(high, 0)) if is_written else (0, 0))
    return borders


def _copies(desc: ConvDescriptor) -> Iterator[tuple[tuple[slice, ...], slice, list[int]]]:
    """For each border of the padded input: slices over the earlier axes, its own slice, and the indices it copies."""
    if desc.padding_mode == "zeros":
        return
    mode: Any = _NUMPY_MODES[desc.padding_mode]
    for axis, (low, high) in enumerate(_borders(desc), 2):
        size = desc.input_shape[axis]
        before = (slice(None),) * axis
        origins = np.pad(low + np.arange(size), (low, high), mode)
        for border in (slice(0, low), slice(low + size, low + size + high)):
            if border.stop > border.start:
                yield before, border, origins[border].tolist()
