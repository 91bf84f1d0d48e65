"""Turns users' arrays into memory that kernels can read."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from convplan.layouts.elements import ELEMENTS, Element, element
from convplan.layouts.errors import BindError, DescriptorError
from convplan.layouts.layout import Layout, Placement, arrange
from convplan.memory.arrays import Memory, as_array
from convplan.memory.gpu_arrays import GpuArray
from convplan.memory.sides import Side


def native_element(array: Memory, argument: str) -> Element:
    """The element type of an array that kernels can use as it is."""
    kind = element_of(array.dtype)
    if kind is None or not array.flags.aligned:
        problem = "is not aligned to its elements" if kind else f"has type {array.dtype}"
        raise BindError(f"{argument} {problem}, which kernels cannot use; copy it with layer.tensor(role, array)")
    return kind


@functools.lru_cache(maxsize=64)
def element_of(dtype: np.dtype[Any]) -> Element | None:
    return ELEMENTS.get(dtype.name) if dtype.isnative else None


def readable(source: Any, argument: str, may_be_unaligned: bool = False) -> tuple[Memory, Side]:
    """An array's memory, and how its elements lie there. Any strides do; it is copied if kernels cannot read it."""
    array: Memory
    if isinstance(source, list | tuple):
        try:
            array = np.array(source)
        except (TypeError, ValueError) as error:
            raise BindError(f"{argument} is not an array of numbers: {error}") from None
    else:
        array = as_array(source, argument)
    kind = element_of(array.dtype)
    if not kind and array.dtype.kind not in "biuf":
        raise BindError(f"{argument} has type {array.dtype}; pass real numbers")
    is_aligned = array.flags.aligned or (
        may_be_unaligned and not any(each % array.dtype.itemsize for each in array.strides)
    )
    if not (kind and is_aligned):
        if isinstance(array, GpuArray):
            raise BindError(f"{argument} is misaligned or has type {array.dtype}; on a GPU, copy it to float32 first")
        array = array.astype(array.dtype.name if array.dtype.name in ELEMENTS else np.float64)
    return array, _strided(array.shape, array.strides, array.dtype)


@functools.lru_cache(maxsize=1024)
def in_logical_order(physical: Side, layout: Layout | str) -> Side:
    """The side of an array whose axes are in the order of `layout`."""
    layout = layout if isinstance(layout, Layout) else Layout(layout)
    axes = tuple(range(len(physical.axes)))
    try:
        order = arrange(layout, axes).physical_shape  # each axis has its number as its size
    except DescriptorError:
        order = ()
    if tuple(sorted(order)) != axes or layout.within:
        raise DescriptorError(
            f"source_layout={layout!r} does not name the axes of shape {physical.shape}; give one capital for each, "
            "such as NHWC for image[None]. For blocks or a halo, make the source a Tensor(data, layout, shape)"
        )
    return physical._replace(axes=tuple(physical.axes[order.index(axis)] for axis in axes))


@functools.lru_cache(maxsize=1024)
def _strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Side:
    axes = (Placement.plain(size, stride // dtype.itemsize) for size, stride in zip(shape, strides, strict=True))
    return Side(element(dtype), tuple(axes))
