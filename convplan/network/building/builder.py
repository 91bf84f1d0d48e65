"""Appends nodes to a list, folding constants and leaving out operations that change nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from convplan.layouts.elements import ELEMENTS, FLOAT32, FLOAT64, Element
from convplan.layouts.stored import stored
from convplan.network.building.nodes import Node, Variable, constant
from convplan.network.building.rearrangements import Concat, Gradients, Permute, Rearrangement, Reshape, Slice, Widen
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.descriptor import Descriptor
from convplan.problem.kinds import operation_of

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@stored("Graph builder")
class Builder:
    """Builds nodes for `Graph`, fusion and differentiation. It does not check its arguments."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[tuple[Any, ...], Variable] = {}  # so that equal rearrangements and casts share one node
        self._slices: dict[Variable, tuple[Variable, int]] = {}  # what each is cut from, and where
        self.split_from: dict[Variable, Any] = {}  # for a reshape that splits an axis, the view that it started from

    def layer(
        self,
        desc: Descriptor,
        reads: Mapping[str, Variable],
        names: tuple[str, ...] = (),
        algorithm: str = "auto",
        precision: str | None = None,
    ) -> Variable:
        layer = operation_of(desc)
        output = Variable(layer.descriptor.output_shape, ELEMENTS[desc.output_dtype])
        updated = {role: Variable(reads[role].shape, reads[role].element) for role in layer.updated_roles}
        self.nodes.append(Node(desc, reads, {"output": output, **updated}, names, algorithm, precision=precision))
        return output

    def arithmetic(self, post_op: str, first: Variable, second: Variable | None = None) -> Variable:
        """Apply one of `_ARITHMETIC` to operands of one shape."""
        reads = {"input": first} if second is None else {"input": first, "residual": second}
        if all(each.is_constant for each in reads.values()):
            with np.errstate(all="ignore"):
                result = _ARITHMETIC[post_op](*(np.asarray(each.data, np.float64) for each in reads.values()))
            return constant(result, first.element)
        return self.layer(ElementwiseDescriptor(first.shape, [post_op], dtype=first.element.name), reads)

    def cast(self, variable: Variable, element: Element) -> Variable:
        if variable.element == element:
            return variable
        if variable.data is not None and variable.element in (FLOAT32, FLOAT64):
            return constant(variable.data.astype(variable.element.dtype, copy=False), element)
        if element == FLOAT64 or not variable.element.is_float:
            return self.rearranged(Widen(), variable, variable.shape, element=element)
        if len(variable.shape) == 1:  # a layer needs two axes
            return self.reshape(self.cast(self.reshape(variable, (1, *variable.shape)), element), variable.shape)
        if (key := (element, variable)) not in self._made:
            desc = ElementwiseDescriptor(variable.shape, [], dtype=variable.element.name, output_dtype=element.name)
            self._made[key] = self.layer(desc, {"input": variable})
        return self._made[key]

    def gradients(self, loss: Variable, weights: Sequence[Variable]) -> list[Variable]:
        found = [Variable(each.shape, each.element) for each in weights]
        reads, writes = ({str(number): each for number, each in enumerate(side)} for side in (weights, found))
        self.nodes.append(
            Node(Gradients(), {"input": loss, **reads}, {"output": Variable((1,), loss.element), **writes})
        )
        return found

    def reshape(self, variable: Variable, shape: tuple[int, ...]) -> Variable:
        if shape == variable.shape:
            return variable
        if variable.data is not None:
            return constant(variable.data.reshape(shape), variable.element)
        return self.rearranged(Reshape(), variable, shape)

    def permute(self, variable: Variable, order: tuple[int, ...]) -> Variable:
        if variable.data is not None:
            return constant(variable.data.transpose(order), variable.element)
        return self.rearranged(Permute(order), variable, tuple(variable.shape[axis] for axis in order))

    def channels(self, variable: Variable, start: int, stop: int) -> Variable:
        if variable.data is not None:
            return constant(variable.data[:, start:stop], variable.element)
        whole, offset = self._slices.get(variable, (variable, 0))
        if stop - start == whole.shape[1]:
            return whole
        result = self.rearranged(Slice(offset + start), whole, _with_channels(whole, stop - start))
        self._slices[result] = whole, offset + start
        return result

    def concat(self, variables: Sequence[Variable], names: tuple[str, ...] = ()) -> Variable:
        members = self._with_neighbours_joined(variables)
        if len(members) == 1:
            return members[0]
        result = Variable(_with_channels(members[0], sum(each.shape[1] for each in members)), members[0].element)
        reads = {str(number): each for number, each in enumerate(members)}
        self.nodes.append(Node(Concat(), reads, {"output": result}, names))
        return result

    def rearranged(
        self,
        op: Rearrangement,
        variable: Variable,
        shape: tuple[int, ...],
        names: tuple[str, ...] = (),
        element: Element | None = None,
    ) -> Variable:
        key = (op, variable, shape, element) if element else (op, variable, shape)
        if key not in self._made:
            self._made[key] = Variable(shape, element or variable.element)
            self.nodes.append(Node(op, {"input": variable}, {"output": self._made[key]}, names))
        return self._made[key]

    def _with_neighbours_joined(self, variables: Sequence[Variable]) -> list[Variable]:
        """Merge slices that already lie side by side."""
        joined = [variables[0]]
        for variable in variables[1:]:
            if joined[-1] in self._slices:
                whole, start = self._slices[joined[-1]]
                middle = start + joined[-1].shape[1]
                if self._slices.get(variable) == (whole, middle):
                    joined[-1] = self.channels(whole, start, middle + variable.shape[1])
                    continue
            joined.append(variable)
        return joined


def _with_channels(variable: Variable, channels: int) -> tuple[int, ...]:
    return (variable.shape[0], channels, *variable.shape[2:])
