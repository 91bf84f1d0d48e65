"""Rewrites the layers that treat a signal's ends in ways that padding alone cannot express."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import whole_ratio
from convplan.network.building.arithmetic import ONES
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable, constant
from convplan.network.building.rearrangements import Pad
from convplan.network.streaming.signals import Signals
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.companions.resize import ResizeDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.roles import total_element


def with_plain_ends(nodes: list[Node], signals: Signals) -> list[Node]:
    builder = Builder()
    for node in nodes:
        axes = signals.axes_of_time(node.output)
        is_plain = not node.rearrangement and len(node.reads) == 1 and node.input.element.is_float
        if not is_plain or len(axes) != 1 or node.layer.window(axes[0]):
            builder.nodes.append(node)
        elif isinstance(node.op, PoolDescriptor):
            _average(node, node.op, builder)
        elif _is_linear_upsampling(node):
            _linear_upsampling(node, builder)
        else:
            builder.nodes.append(node)
    return builder.nodes


def _average(node: Node, desc: PoolDescriptor, builder: Builder) -> None:
    """An average whose divisor is smaller at the ends is a sum, divided by the same sum of ones."""
    wide = total_element(node.input.element)

    def summed(source: Variable, **changes: Any) -> Variable:
        result = Variable(node.output.shape, wide)
        pool = replace(desc, input_shape=source.shape, kind="sum", output_dtype=wide.name, **changes)
        builder.nodes.append(replace(node, op=pool, reads={"input": source}, writes={"output": result}))
        return result

    counted = _padded(node, desc.padding, "zeros", builder) if desc.count_padding else node.input
    ones = builder.layer(ElementwiseDescriptor(counted.shape, [ONES], dtype=desc.dtype), {"input": counted})
    reads = {"input": summed(node.input), "residual": summed(ones, padding=0 if desc.count_padding else desc.padding)}
    types = {"dtype": wide.name, "residual_dtype": wide.name, "output_dtype": desc.output_dtype}
    builder.nodes.append(replace(node, op=ElementwiseDescriptor(node.output.shape, ["div"], **types), reads=reads))  # type: ignore[arg-type]


def _is_linear_upsampling(node: Node) -> bool:
    desc = node.op
    if type(desc) is not ResizeDescriptor or desc.kind != "linear" or desc.align_corners:
        return False
    return len(desc.output_size) == 1 and bool(whole_ratio(desc.output_size[0], desc.input_shape[2]))


def _linear_upsampling(node: Node, builder: Builder) -> None:
    """It is a transposed convolution with a triangular filter, once each end has been repeated."""
    (_, channels, length), dtype = node.input.shape, node.input.element
    factor = whole_ratio(node.output.shape[2], length) or 1
    distances = (np.arange(-(factor // 2), factor + factor // 2) + 0.5) / factor - 0.5
    wide = total_element(dtype)
    weights = constant(np.tile(1 - abs(distances), (channels, 1, 1)), wide)
    source = _padded(node, ((1, 1),), "replicate", builder)
    desc = ConvDescriptor(
        source.shape,
        weights.shape,
        stride=factor,
        padding=factor + factor // 2,
        groups=channels,
        transposed=True,
        dtype=dtype.name,
        filter_dtype=wide.name,
        output_dtype=node.output.element.name,
    )
    builder.nodes.append(replace(node, op=desc, reads={"input": source, "filter": weights}))


def _padded(node: Node, padding: tuple[tuple[int, ...], ...], mode: str, builder: Builder) -> Variable:
    pad = Pad(padding, mode)
    return builder.rearranged(pad, node.input, pad.as_convolution(node.input).output_shape, node.names)
