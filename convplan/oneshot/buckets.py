"""Runs a pass on a layer for larger images, so that a few sizes of machine code serve all.

What a pass reads is extended with zeros at the high end of each axis, and what it writes is cropped. A padding mode
is written into the extended input, and its gradient is folded back.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from convplan.descriptor import ConvDescriptor
from convplan.layouts.elements import ELEMENTS

if TYPE_CHECKING:
    from convplan.oneshot.request import Request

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
    folds = pass_name == "bwd" and desc.padding_mode != "zeros"
    types = (desc.dtype, desc.filter_dtype, desc.output_dtype, desc.grad_input_dtype, desc.grad_filter_dtype)
    if (
        (*sizes,) == desc.input_shape[2:]
        or math.prod(sizes) > _MOST_GROWTH * math.prod(padded)
        or any(name.startswith("float8") for name in types)  # array libraries can do little with these
        or (folds and not ELEMENTS[desc.dtype].is_float)
    ):
        return None
    changes: dict[str, Any] = {
        "input_shape": (*desc.input_shape[:2], *sizes),
        "padding": [np.subtract(pads, border) for pads, border in zip(desc.padding, borders, strict=True)],
        "padding_mode": "zeros",
    }
    if folds:
        changes["grad_input_dtype"] = "float64" if desc.dtype == "float64" else "float32"
    return dataclasses.replace(desc, **changes)


def run(request: Request, bucket: Request, arrays: Mapping[str, Any]) -> Any:
    """The result of `request`, or None if an added zero may have met an infinity or a NaN."""
    desc, like, larger = request.desc, next(iter(arrays.values())), dict(arrays)
    inside = (
        ...,
        *(slice(low, low + size) for size, (low, _) in zip(desc.input_shape[2:], _borders(desc), strict=True)),
    )
    corner = (..., *map(slice, desc.output_shape[2:]))
    for role in arrays.keys() & {"input", "grad_output", "residual"}:
        larger[role] = bucket.empty(role, like)
        larger[role][...] = arrays.get(f"{role}_zero_point", 0)
        larger[role][inside if role == "input" else corner] = arrays[role]
    if "input" in arrays:
        for before, border, origins in _copies(desc):
            larger["input"][*before, border] = larger["input"][*before, origins]
    whole = bucket.execute(larger)
    # Added zeros multiply the filter or, in a filter gradient, the other activation, which then spoils the result.
    suspect = arrays.get("filter", whole)
    if ELEMENTS[desc.dtype].is_float and not request.library.module.isfinite(suspect).all():
        return None
    if request.pass_name == "upd":
        return whole
    result = request.empty(request.result, like)
    with np.errstate(all="ignore"):
        if request.pass_name == "bwd":
            _fold(whole, desc)
        result[...] = whole[corner if request.pass_name == "fwd" else inside]
    return result


def _fold(gradient: Any, desc: ConvDescriptor) -> None:
    """Add the gradient of each border to the elements that it copies."""
    for before, border, origins in _copies(desc):
        part = gradient[*before, border]
        if desc.padding_mode == "replicate":
            origins, part = origins[:1], part.sum(axis=len(before), keepdims=True)
        gradient[*before, origins] += part


def _borders(desc: ConvDescriptor) -> list[tuple[int, int]]:
    """The padding that is written out: a mode's, and zeros where "same" would give a long stride many paddings."""
    written = [desc.padding_mode != "zeros" or (stride > 2 and not desc.transposed) for stride in desc.stride]
    return [(max(low, 0) * out, max(high, 0) * out) for (low, high), out in zip(desc.padding, written, strict=True)]


def _copies(desc: ConvDescriptor) -> Iterator[tuple[tuple[slice, ...], slice, list[int]]]:
    """For each border of the padded input: all of the earlier axes, its place, and the places that it copies."""
    for axis, (low, high) in enumerate(_borders(desc), 2):
        size = desc.input_shape[axis]
        for border in (slice(0, low), slice(low + size, low + size + high)):
            if border.stop > border.start and desc.padding_mode != "zeros":
                mode: Any = _NUMPY_MODES[desc.padding_mode]
                yield (slice(None),) * axis, border, np.pad(low + np.arange(size), (low, high), mode)[border].tolist()
