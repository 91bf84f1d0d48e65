"""What a graph is made of: variables, and nodes that each apply a descriptor or rearrange elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from convplan.codegen.targets.cpu import host_target
from convplan.layouts.elements import Element
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array
from convplan.problem.descriptor import Descriptor
from convplan.problem.kinds import operation_of
from convplan.problem.roles import Role


@stored("Graph variable")
@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that has no layout or memory yet. One node writes it, unless it is an input or a constant."""

    shape: tuple[int, ...]
    element: Element
    data: Array | None = None  # of a constant, in any type

    @property
    def is_constant(self) -> bool:
        return self.data is not None


@stored("Graph concat")
@dataclass(frozen=True)
class Concat:
    """Joins the channels of all that it reads, in order."""


@stored("Graph slice")
@dataclass(frozen=True)
class Slice:
    start: int  # the first channel


@stored("Graph pad")
@dataclass(frozen=True)
class Pad:
    padding: tuple[tuple[int, ...], ...]
    mode: str
    zero_point: int = 0  # what stands for zero, in bytes


@stored("Graph permute")
@dataclass(frozen=True)
class Permute:
    order: tuple[int, ...]


@dataclass(frozen=True)
class Fill:
    """Repeats the one element that it reads."""


@stored("Graph widen")
@dataclass(frozen=True)
class Widen:
    """Copies to float64, which no layer writes from a narrower type."""


@stored("Graph reshape")
@dataclass(frozen=True)
class Reshape:
    """Keeps the elements in their logical order."""


@stored("Graph node")
@dataclass(frozen=True, eq=False)
class Node:
    op: Any  # a descriptor, or one of the classes above
    reads: Mapping[str, Variable]  # by role
    writes: Mapping[str, Variable]
    names: tuple[str, ...] = ()  # of the user's nodes that it stands for
    algorithm: str = "auto"
    pass_name: str = "fwd"  # of its layer
    multiplies: Variable | None = None  # what a convolution's prologue makes of its input, and never writes

    @property
    def input(self) -> Variable:
        return self.reads["input"]

    @property
    def output(self) -> Variable:
        return self.writes["output"]

    @property
    def is_layer(self) -> bool:
        return isinstance(self.op, Descriptor)


def roles_of(desc: Descriptor) -> dict[str, Role]:
    """For their shapes, types and passes, which are the same on every target."""
    return operation_of(desc).roles(host_target())


def count_readers(nodes: Iterable[Node], outputs: Iterable[Variable]) -> Counter[Variable]:
    readers = Counter(outputs)
    for node in nodes:
        readers.update(node.reads.values())
    return readers


def needed(nodes: list[Node], wanted: Iterable[Variable]) -> list[Node]:
    """The nodes that `wanted` are computed from."""
    variables, kept = set(wanted), []
    for node in reversed(nodes):
        if not variables.isdisjoint(node.writes.values()):
            variables.update(node.reads.values())
            kept.append(node)
    return kept[::-1]
