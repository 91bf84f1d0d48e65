"""Fuses padding and nearest upsampling into the convolution after them, or moves that convolution first."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import is_sure
from convplan.layouts.elements import ELEMENTS, INT32
from convplan.layouts.errors import DescriptorError
from convplan.network.building.nodes import Node, Variable, constant, derived_filter
from convplan.network.building.rearrangements import Pad
from convplan.network.fusing import filters
from convplan.network.fusing.quantised import pads_with_zero_point
from convplan.problem.companions.resize import ResizeDescriptor, copies_along
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import FLOATS


def as_layer(node: Node, pad: Pad) -> Node:
    desc = pad.as_convolution(node.input)
    reads = {"input": node.input, "filter": constant(np.ones(desc.filter_shape), ELEMENTS[desc.filter_dtype])}
    reads |= {f"{role}_zero_point": constant([pad.zero_point], INT32) for role in desc.zero_points}
    return replace(node, op=desc, reads=reads)


def with_padding(pad: Node, conv: Node) -> Node | None:
    desc = conv.layer.descriptor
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
    """Turn upsampling and a convolution into a transposed convolution of the small image.

    Taps that meet copies of one pixel are added up, so each phase has fewer: after doubling, 2x2 in place of 3x3.
    """
    desc, weights = conv.layer.descriptor, conv.reads["filter"]
    factors = _repeats(resize.op)
    if not factors or not weights.is_constant or not _can_be_transposed(desc):
        return None
    summed = derived_filter(functools.partial(filters.upsampled, desc.groups, factors), weights)
    cropping = [
        [taps - 1 - each for each in pads] for taps, pads in zip(desc.filter_shape[2:], desc.padding, strict=True)
    ]
    shapes: dict[str, Any] = {"input_shape": resize.input.shape, "filter_shape": summed.shape}
    try:
        desc = replace(desc, **shapes, transposed=True, stride=factors, padding=cropping)
    except DescriptorError:  # past the limit of a stride
        return None
    reads = {**conv.reads, "input": resize.input, "filter": summed}
    return replace(conv, op=desc, reads=reads, names=resize.names + conv.names)


def before_upsampling(resize: Node, conv: Node) -> list[Node] | None:
    """Move a pointwise convolution before the upsampling, where it has fewer pixels."""
    desc = conv.convolution
    if not (desc and _repeats(resize.op) and desc.output_dtype in FLOATS):
        return None
    if not conv.layer.is_pointwise or desc.stats or "residual" in conv.reads:
        return None
    desc = replace(desc, input_shape=resize.input.shape)
    small = Variable(desc.output_shape, conv.output.element)
    repeating = ResizeDescriptor(small.shape, resize.output.shape[2:], dtype=desc.output_dtype)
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
    """Whether `with_upsampling` applies. Narrow types would round the summed taps, and one tap has nothing to sum."""
    is_plain = not desc.transposed and desc.padding_mode == "zeros" and {*desc.stride, *desc.dilation} == {1}
    is_wide = desc.filter_dtype == ("float64" if desc.dtype == "float64" else "float32")
    return is_plain and is_wide and max(desc.filter_shape[2:]) > 1
