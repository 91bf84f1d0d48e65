"""Padding and upsampling by repetition before a convolution, which takes them into its geometry or goes first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import is_sure
from convplan.layouts.elements import ELEMENTS, INT32
from convplan.layouts.errors import DescriptorError
from convplan.network.building.builder import constant
from convplan.network.building.nodes import Node, Pad, Variable
from convplan.network.building.pointwise import is_pointwise
from convplan.network.fusing.quantised import pads_with_zero_point
from convplan.problem.companions.resize import ResizeDescriptor, copies_along
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import FLOATS


def padding_layer(variable: Variable, padding: Any, mode: str, zero_point: int = 0) -> ConvDescriptor:
    """Padding alone is a depthwise convolution with one tap of weight 1."""
    channels, ones, dtype = variable.shape[1], [1] * (len(variable.shape) - 1), variable.element.name
    keywords: dict[str, Any] = {"padding": padding, "padding_mode": mode, "dtype": dtype, "output_dtype": dtype}
    zero_points = ("input", "output") if zero_point else ()
    return ConvDescriptor(variable.shape, (channels, *ones), groups=channels, zero_points=zero_points, **keywords)


def as_layer(pad: Node) -> Node:
    desc = padding_layer(pad.input, pad.op.padding, pad.op.mode, pad.op.zero_point)
    reads = {"input": pad.input, "filter": constant(np.ones(desc.filter_shape), ELEMENTS[desc.filter_dtype])}
    reads |= {f"{role}_zero_point": constant([pad.op.zero_point], INT32) for role in desc.zero_points}
    return replace(pad, op=desc, reads=reads)


def with_padding(pad: Node, conv: Node) -> Node | None:
    desc = conv.op
    if not isinstance(pad.op, Pad) or desc.transposed or not pads_with_zero_point(conv, pad.op.zero_point):
        return None
    crops_nothing = all(is_sure(each >= 0) for pads in pad.op.padding + desc.padding for each in pads)
    are_all_zeros = {pad.op.mode, desc.padding_mode} == {"zeros"} and crops_nothing
    if any(map(any, desc.padding)) and not are_all_zeros:
        return None
    padding = [(a + c, b + d) for (a, b), (c, d) in zip(pad.op.padding, desc.padding, strict=True)]
    desc = replace(desc, input_shape=pad.input.shape, padding=padding, padding_mode=pad.op.mode)
    return replace(conv, op=desc, reads={**conv.reads, "input": pad.input}, names=pad.names + conv.names)


def with_upsampling(resize: Node, conv: Node) -> Node | None:
    """Taps that meet copies of one pixel are added up, which leaves a transposed convolution of the small image.

    Each of its phases has fewer taps: after doubling an image, 2x2 in place of 3x3.
    """
    desc, weights = conv.op, conv.reads["filter"].data
    factors = _repeats(resize.op)
    if not factors or weights is None or not _can_be_transposed(desc):
        return None
    summed = np.asarray(weights, np.float64)
    for axis, factor in enumerate(factors, 2):
        summed = _box_sums(np.flip(summed, axis), axis, factor)
    outputs, inputs, *kernel = summed.shape
    by_group = summed.reshape(desc.groups, outputs // desc.groups, inputs, *kernel)
    swapped = by_group.swapaxes(1, 2).reshape(desc.groups * inputs, outputs // desc.groups, *kernel)
    cropping = [
        [taps - 1 - each for each in pads] for taps, pads in zip(desc.filter_shape[2:], desc.padding, strict=True)
    ]
    shapes: dict[str, Any] = {"input_shape": resize.input.shape, "filter_shape": swapped.shape}
    try:
        desc = replace(desc, **shapes, transposed=True, stride=factors, padding=cropping)
    except DescriptorError:  # past the limit of a stride
        return None
    reads = {**conv.reads, "input": resize.input, "filter": constant(swapped, conv.reads["filter"].element)}
    return replace(conv, op=desc, reads=reads, names=resize.names + conv.names)


def before_upsampling(resize: Node, conv: Node) -> list[Node] | None:
    """A layer that treats each pixel alone need not see its copies, so it goes first."""
    desc = conv.op
    if not (isinstance(desc, ConvDescriptor) and _repeats(resize.op) and desc.output_dtype in FLOATS):
        return None
    if not is_pointwise(desc) or desc.stats or "residual" in conv.reads:
        return None
    desc = replace(desc, input_shape=resize.input.shape)
    small = Variable(desc.output_shape, conv.output.element)
    repeating = ResizeDescriptor(small.shape, resize.op.output_size, dtype=desc.output_dtype)
    return [
        replace(conv, op=desc, reads={**conv.reads, "input": resize.input}, writes={"output": small}),
        replace(resize, op=repeating, reads={"input": small}, writes=conv.writes),
    ]


def _repeats(desc: Any) -> list[int]:
    """How often a layer repeats each pixel along each axis. Empty if it does anything else."""
    if type(desc) is not ResizeDescriptor or desc.kind != "nearest" or desc.tensor_scales:
        return []
    factors = [copies_along(desc, axis) or 0 for axis in range(len(desc.output_size))]
    return factors if all(factors) and desc.dtype == desc.output_dtype else []


def _can_be_transposed(desc: ConvDescriptor) -> bool:
    """Narrow types are left alone, since they would round the summed taps. One tap has nothing to sum."""
    is_plain = not desc.transposed and desc.padding_mode == "zeros" and {*desc.stride, *desc.dilation} == {1}
    is_wide = desc.filter_dtype == ("float64" if desc.dtype == "float64" else "float32")
    return is_plain and is_wide and max(desc.filter_shape[2:]) > 1


def _box_sums(weights: Any, axis: int, length: int) -> Any:
    """The full convolution with `length` ones along an axis."""
    widths = [(length - 1, length - 1) if each == axis else (0, 0) for each in range(weights.ndim)]
    return np.lib.stride_tricks.sliding_window_view(np.pad(weights, widths), length, axis).sum(-1)
