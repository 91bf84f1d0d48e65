"""A layer that treats each pixel alone can run on a renamed variable as it lies, whatever the order of its pixels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Variable, roles_of
from convplan.network.building.renaming import Renamed
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import POINT_KINDS, NormDescriptor
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor


def is_pointwise(desc: ConvDescriptor) -> bool:
    is_plain = not desc.transposed and not any(map(any, desc.padding))
    return is_plain and {*desc.filter_shape[2:], *desc.stride} <= {1}


def can_run_as_it_lies(desc: Any, source: Renamed) -> bool:
    if len(source.variable.shape) < 2 or source == Renamed.of(source.variable):
        return False
    if isinstance(desc, ElementwiseDescriptor):
        return True
    only_drops_pixels = source.keeps_order and source.shape[:2] == source.variable.shape[:2]
    if source.axes[1] != (1,) or only_drops_pixels:  # the latter is free as it is
        return False
    if isinstance(desc, ConvDescriptor):
        return is_pointwise(desc)
    return isinstance(desc, SoftmaxDescriptor) or (isinstance(desc, NormDescriptor) and desc.kind in POINT_KINDS)


def as_it_lies(desc: Any, operands: Mapping[str, Renamed], builder: Builder) -> tuple[Any, dict[str, Variable]]:
    """The descriptor for the input's variable, and what that reads."""
    source = operands["input"]
    shape = source.variable.shape
    changes: dict[str, Any] = {"input_shape": shape, "input_halo": 0, "output_halo": 0}
    if isinstance(desc, ConvDescriptor):
        filter_shape = (*desc.filter_shape[:2], *[1] * (len(shape) - 2))
        changes |= {"filter_shape": filter_shape, "stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
    reads = {"input": source.variable}
    if "residual" in operands:
        result = Variable((shape[0], desc.output_shape[1], *shape[2:]), source.variable.element)
        seen = source if isinstance(desc, ElementwiseDescriptor) else source.carried_to(result)
        reads["residual"] = seen.aligned(operands["residual"], builder)
        if isinstance(desc, ElementwiseDescriptor):
            changes["residual_shape"] = reads["residual"].shape
    desc = replace(desc, **changes)
    roles = roles_of(desc)
    for role, operand in operands.items():
        if role not in reads:
            reads[role] = operand.reshaped(roles[role].shape, builder).realised(builder)
    return desc, reads
