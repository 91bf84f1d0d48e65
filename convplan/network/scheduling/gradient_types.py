"""The type that each variable's gradient has, so that a wide weight's never passes through a narrower one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from convplan.layouts.elements import ELEMENTS, FLOAT32, FLOAT64, Element
from convplan.network.building.nodes import Node, Variable
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor

_VECTORS = ("scale", "bias")
_CONVOLUTIONS_KEYWORDS = {"input": "grad_input_dtype", "filter": "grad_filter_dtype", "bias": "bias_dtype"}


def gradient_types(nodes: Sequence[Node], trained: Collection[Variable]) -> dict[Variable, Element]:
    """A variable's own type, unless it is a weight or a copy that is made from a wider one."""
    types, weights = {variable: variable.element for variable in trained}, _weights(nodes)
    for node in nodes:
        is_copy = not node.is_layer or (isinstance(node.op, ElementwiseDescriptor) and not node.op.post_ops)
        if node.output in trained and (is_copy or node.output in weights):
            sources = [types[each] for each in _sources(node) if each in trained]
            types[node.output] = widest([node.output.element, *sources])
    return types


def writing(desc: Any, wanted: dict[str, Element], given: Element) -> Any:
    """`desc`, changed to write these roles' gradients without rounding them further. `given` is the output's."""
    working = FLOAT64 if desc.dtype == "float64" else FLOAT32

    def at_most_working(element: Element) -> str:
        return (working if element == FLOAT64 else element).name

    if isinstance(desc, ConvDescriptor):
        keywords: Any = {_CONVOLUTIONS_KEYWORDS[role]: at_most_working(element) for role, element in wanted.items()}
        return replace(desc, **keywords)
    # The other layers read a gradient in their `dtype`, and write those of their activations in their `output_dtype`.
    written = [element for role, element in wanted.items() if role not in _VECTORS]
    return replace(
        desc,
        dtype=at_most_working(widest([ELEMENTS[desc.dtype], given])),
        output_dtype=at_most_working(widest([ELEMENTS[desc.output_dtype], *written])),
    )


def widest(elements: Iterable[Element]) -> Element:
    """A type that holds all their values. Of two narrow floats, neither need hold the other's."""
    found = set(elements)
    if len(found) == 1:
        return found.pop()
    return FLOAT64 if FLOAT64 in found else FLOAT32


def _weights(nodes: Sequence[Node]) -> set[Variable]:
    """The operands whose gradients are long sums, and what they are made from."""
    found = set()
    for node in reversed(nodes):
        if node.is_layer:
            found |= {node.reads[role] for role in ("filter", *_VECTORS) if role in node.reads}
            if "residual" in node.reads and node.reads["residual"].shape != node.output.shape:
                found.add(node.reads["residual"])
        if node.output in found:
            found.update(_sources(node))
    return found


def _sources(node: Node) -> list[Variable]:
    """The operands whose gradients are as large as the output's, and so need as wide a type."""
    if isinstance(node.op, ConvDescriptor):
        return []
    return [variable for role, variable in node.reads.items() if role not in _VECTORS]
