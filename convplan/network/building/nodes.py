"""The parts of a graph: variables, and nodes that each apply a layer or rearrange elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convplan.codegen.targets.cpu import host_target
from convplan.layouts.elements import Element
from convplan.layouts.memo import cached_property
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array
from convplan.network.building.rearrangements import Rearrangement
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import Descriptor, PostOps
from convplan.problem.kinds import operation_of
from convplan.problem.operation import Operation
from convplan.problem.roles import Role


@stored("Graph variable")
@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that has no layout or memory yet. Exactly one node writes it, unless it is an input or a constant."""

    shape: tuple[int, ...]
    element: Element
    data: Array | None = None  # a constant's values, in any type

    @property
    def is_constant(self) -> bool:
        return self.data is not None


def constant(data: Any, element: Element) -> Variable:
    array = np.asarray(data)
    return Variable(array.shape, element, array)


@dataclass(frozen=True, eq=False)
class DerivedFilter(Variable):
    """A filter that fusion computed from other constants. The cache stores the recipe instead of the large result."""

    function: Callable[..., Array] = field(kw_only=True)  # takes the data of `operands`
    operands: tuple[Variable, ...] = field(kw_only=True)


def derived_filter(function: Callable[..., Array], weights: Variable, *others: Variable) -> DerivedFilter:
    data = function(weights.data, *(each.data for each in others))
    return DerivedFilter(data.shape, weights.element, data, function=function, operands=(weights, *others))


@stored("Graph node")
@dataclass(frozen=True, eq=False)
class Node:
    op: Descriptor | Rearrangement
    reads: Mapping[str, Variable]  # by role
    writes: Mapping[str, Variable]
    names: tuple[str, ...] = ()  # the names of the user's nodes that were fused into it
    algorithm: str = "auto"
    pass_name: str = "fwd"
    multiplies: Variable | None = None  # a convolution's input after its prologue, which is never stored
    precision: str | None = None  # None follows the network

    @property
    def input(self) -> Variable:
        return self.reads["input"]

    @property
    def output(self) -> Variable:
        return self.writes["output"]

    @cached_property
    def layer(self) -> Operation:
        """The layer's description of itself. A rearrangement has none."""
        return operation_of(self.op)

    @property
    def post_ops(self) -> PostOps:
        return () if self.rearrangement else self.layer.post_ops

    # Each of these is `op` if it has that type, and otherwise None. Fusion rules match their patterns with them.

    @property
    def rearrangement(self) -> Rearrangement | None:
        return self.op if isinstance(self.op, Rearrangement) else None

    @property
    def convolution(self) -> ConvDescriptor | None:
        return self.op if isinstance(self.op, ConvDescriptor) else None

    @property
    def elementwise(self) -> ElementwiseDescriptor | None:
        return self.op if isinstance(self.op, ElementwiseDescriptor) else None

    @property
    def norm(self) -> NormDescriptor | None:
        return self.op if isinstance(self.op, NormDescriptor) else None


def roles_of(layer: Operation) -> dict[str, Role]:
    """A layer's roles, for their shapes, types and passes. Those are the same on every target."""
    return layer.roles(host_target())


def count_readers(nodes: Iterable[Node], outputs: Iterable[Variable]) -> Counter[Variable]:
    readers = Counter(outputs)
    for node in nodes:
        readers.update(node.reads.values())
    return readers


def needed(nodes: list[Node], wanted: Iterable[Variable]) -> list[Node]:
    """The nodes that the `wanted` variables are computed from."""
    variables, kept = set(wanted), []
    for node in reversed(nodes):
        if not variables.isdisjoint(node.writes.values()):
            variables.update(node.reads.values())
            kept.append(node)
    return kept[::-1]
