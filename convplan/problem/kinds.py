"""The table of the kinds of layer."""

from __future__ import annotations

import itertools

from convplan.layouts.errors import DescriptorError
from convplan.problem.companions.attention import Attention, AttentionDescriptor
from convplan.problem.companions.elementwise import Elementwise, ElementwiseDescriptor
from convplan.problem.companions.formula import Formula, FormulaDescriptor
from convplan.problem.companions.norm import Normalisation, NormDescriptor
from convplan.problem.companions.pool import PoolDescriptor, Pooling
from convplan.problem.companions.product import Product, ProductDescriptor
from convplan.problem.companions.resize import ResizeDescriptor, Resizing
from convplan.problem.companions.softmax import Softmax, SoftmaxDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.convolution import Convolution
from convplan.problem.descriptor import Descriptor
from convplan.problem.operation import Operation

OPERATIONS: dict[type[Descriptor], type[Operation]] = {
    ConvDescriptor: Convolution,
    PoolDescriptor: Pooling,
    NormDescriptor: Normalisation,
    ResizeDescriptor: Resizing,
    ElementwiseDescriptor: Elementwise,
    SoftmaxDescriptor: Softmax,
    ProductDescriptor: Product,
    AttentionDescriptor: Attention,
}
_ONLY_IN_NETWORKS: dict[type[Descriptor], type[Operation]] = {FormulaDescriptor: Formula}


def operation_of(desc: object) -> Operation:
    for descriptor_type, operation in itertools.chain(OPERATIONS.items(), _ONLY_IN_NETWORKS.items()):
        if isinstance(desc, descriptor_type):
            return operation(desc)
    others = ", ".join(kind.__name__ for kind in OPERATIONS if kind is not ConvDescriptor)
    raise DescriptorError(
        f"desc is a {type(desc).__name__}; pass ConvDescriptor(input_shape, filter_shape, ...) or one of {others}"
    )
