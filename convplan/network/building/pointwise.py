"""Lets a layer that treats each pixel alone run on a permuted or reshaped variable, without moving its elements."""

from __future__ import annotations

from collections.abc import Mapping

from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Variable, roles_of
from convplan.network.building.renaming import Renamed
from convplan.problem.descriptor import Descriptor
from convplan.problem.kinds import operation_of
from convplan.problem.operation import Operation


def can_run_as_it_lies(layer: Operation, source: Renamed) -> bool:
    if len(source.variable.shape) < 2 or source == Renamed.of(source.variable):
        return False
    if layer.is_elementwise:
        return True
    only_drops_pixels = source.keeps_order and source.shape[:2] == source.variable.shape[:2]  # which is free anyway
    return layer.is_pointwise and source.axes[1] == (1,) and not only_drops_pixels


def as_it_lies(
    layer: Operation, operands: Mapping[str, Renamed], builder: Builder
) -> tuple[Descriptor, dict[str, Variable]]:
    """The layer's descriptor for the axes of the input's own variable, and the variables that it then reads."""
    source = operands["input"]
    shape = source.variable.shape
    reads = {"input": source.variable}
    if "residual" in operands:
        result = Variable((shape[0], layer.descriptor.output_shape[1], *shape[2:]), source.variable.element)
        seen = source if layer.is_elementwise else source.carried_to(result)
        reads["residual"] = seen.aligned(operands["residual"], builder)
    desc = layer.on_pixels(shape, reads["residual"].shape if "residual" in reads else None)
    roles = roles_of(operation_of(desc))
    for role, operand in operands.items():
        if role not in reads:
            reads[role] = operand.reshaped(roles[role].shape, builder).realised(builder)
    return desc, reads
