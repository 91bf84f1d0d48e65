"""The table of the kinds of layer."""

from __future__ import annotations

from typing import TypeAlias

from convplan.layouts.errors import DescriptorError
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.convolution import Convolution
from convplan.problem.operation import Operation

Descriptor: TypeAlias = ConvDescriptor
OPERATIONS: dict[type, type[Operation]] = {ConvDescriptor: Convolution}


def operation_of(desc: object) -> Operation:
    for descriptor_type, operation in OPERATIONS.items():
        if isinstance(desc, descriptor_type):
            return operation(desc)
    raise DescriptorError(f"desc is a {type(desc).__name__}; pass ConvDescriptor(input_shape, filter_shape, ...)")
