"""Turns nodes into steps: layers whose descriptors have their layouts, and the copies that cannot be avoided."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.layout import Layout, Placement
from convplan.memory.forms import Form, form_of
from convplan.memory.sides import Side
from convplan.network.building.builder import members_of
from convplan.network.building.nodes import Concat, Fill, Node, Permute, Slice, Variable, Widen
from convplan.network.scheduling.places import WORDS, Place, Places, permuted_side
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.kinds import operation_of

# The roles that each of a descriptor's layouts is for.
_LAYOUT_ROLES = {
    "input_layout": ("grad_input", "input"),
    "output_layout": ("output", "grad_output"),
    "filter_layout": ("grad_filter", "filter"),
    "residual_layout": ("grad_residual", "residual"),
}


@dataclass(frozen=True, eq=False)
class Step:
    """One pass of a layer, a chain of them that runs in bands, or else a copy from "source" to "destination"."""

    node: Node | None
    reads: Mapping[str, Place]
    writes: Mapping[str, Place]
    may_replace: Mapping[str, Collection[str]] = field(default_factory=dict)  # as in `Role`
    source: Side | None = None  # how a copy reads its source, if that is not as it lies
    chain: Sequence[Step] = ()  # each role of the whole is one of theirs, after the number of its step
    band_count: int = 0  # in each image

    @property
    def places(self) -> dict[str, Place]:
        return {**self.reads, **self.writes}

    @property
    def nodes(self) -> list[Node]:
        return [step.node for step in self.chain or [self] if step.node]

    @property
    def is_idle(self) -> bool:
        return not (self.node or self.source or self.chain) and self.reads["source"].coincides_with(
            self.writes["destination"]
        )


class StepWriter:
    def __init__(self, places: Places, target: Target) -> None:
        self._places, self._target = places, target
        self._steps: list[Step] = []
        self._copies: dict[tuple[Variable, Any], Place] = {}  # by their addressing

    def write(self, nodes: Iterable[Node], outputs: Iterable[tuple[Variable, Place]]) -> list[Step]:
        """The steps of one pass of the network."""
        self._steps = []
        for node in nodes:
            if node.is_layer:
                self._layer(node)
            elif isinstance(node.op, Concat):
                self._concat(node)
            elif isinstance(node.op, Slice):
                self._slice(node)
            elif isinstance(node.op, Permute):
                self._permute(node)
            elif isinstance(node.op, Fill):
                self._fill(node)
            elif isinstance(node.op, Widen):
                self._copy(self._places[node.input], self._places[node.output])
            else:
                self._reshape(node)
        for variable, place in outputs:
            self._copy(self._places[variable], place)
        return self._steps

    def placed(self) -> list[tuple[Variable, Place]]:
        """Every variable so far with its place, and then with each of its copies."""
        return [*self._places.settled(), *((variable, place) for (variable, _), place in self._copies.items())]

    def _layer(self, node: Node) -> None:
        desc = replace(node.op, **self._layouts(node))
        roles = operation_of(desc).roles(self._target)
        forms = {
            name: form_of(roles[name].shape, roles[name].element, roles[name].layout)
            for name in (*node.reads, *node.writes)
        }
        reads = {name: self._in_form(each, forms[name]) for name, each in node.reads.items() if name not in node.writes}
        writes = {name: self._room_for(each, forms[name]) for name, each in node.writes.items()}
        for name in node.reads.keys() & node.writes.keys():  # these are updated
            self._copy(self._places[node.reads[name]], writes[name])
            reads[name] = writes[name]
        may_replace = {name: roles[name].may_replace for name in writes}
        self._steps.append(Step(replace(node, op=desc), reads, writes, may_replace))
        for name, variable in node.writes.items():
            self._copy(writes[name], self._places[variable])

    def _layouts(self, node: Node) -> dict[str, Layout | str]:
        """Each is that of its first role, where the layer works well on that."""
        operands, layouts = {**node.reads, **node.writes}, dict[str, Layout | str]()
        for keyword, roles in _LAYOUT_ROLES.items():
            variable = next((operands[role] for role in roles if role in operands), None)
            if variable and hasattr(node.op, keyword):
                is_filter = keyword == "filter_layout"
                layouts[keyword] = self._filter_layout(variable) if is_filter else self._layout(node, variable)
        return layouts

    def _layout(self, node: Node, variable: Variable) -> Layout:
        place = self._places[variable]
        # Only a bare convolution transposes well by itself.
        transposes = isinstance(node.op, ConvDescriptor) and not ("residual" in node.reads or node.op.accumulate)
        if place.is_dense and (transposes or self._places.reads_planes(node) or not _has_channels_apart(place.form)):
            return place.form.layout
        return self._places.usual_form(variable.shape, variable.element).layout

    def _filter_layout(self, variable: Variable) -> str:
        if not variable.is_constant:
            for word in WORDS:
                if self._places[variable].lies_as(form_of(variable.shape, variable.element, word)):
                    return word
        return "auto"

    def _room_for(self, variable: Variable, form: Form) -> Place:
        """Where a layer writes `variable`: its own place, or else one to copy it from."""
        if variable not in self._places:
            self._places[variable] = Place.new(form)
        return self._places[variable] if self._places[variable].lies_as(form) else Place.new(form)

    def _in_form(self, variable: Variable, form: Form) -> Place:
        """Where a layer reads `variable`: its own place, or else a copy."""
        if not variable.is_constant and self._places[variable].lies_as(form):
            return self._places[variable]
        key = variable, form.arrangement.addressing
        if key not in self._copies:
            self._copies[key] = Place.new(form, constant=variable if variable.is_constant else None)
            if not variable.is_constant:
                self._copy(self._places[variable], self._copies[key])
        return self._copies[key]

    def _concat(self, node: Node) -> None:
        for member, start in members_of(node):
            place = self._places[node.output].channels(start, member.shape[1])
            assert place
            self._copy(self._places[member], place)

    def _slice(self, node: Node) -> None:
        start, count = node.op.start, node.output.shape[1]
        place = self._places[node.input].channels(start, count)
        place = place or self._plain(node.input, "channels_last").channels(start, count)
        assert place
        self._places[node.output] = place

    def _reshape(self, node: Node) -> None:
        shape = node.output.shape
        place = self._places[node.input].reshaped(shape) or self._plain(node.input, "channels_first").reshaped(shape)
        assert place
        self._places[node.output] = place

    def _permute(self, node: Node) -> None:
        source = self._places[node.input]
        if node.output not in self._places and (renamed := source.permuted(node.op.order)):
            self._places[node.output] = renamed
        else:
            writes = {"destination": self._places[node.output]}
            self._steps.append(
                Step(None, {"source": source}, writes, source=permuted_side(source.form.side, node.op.order))
            )

    def _fill(self, node: Node) -> None:
        source, destination = self._places[node.input], self._places[node.output]
        repeated = Side(node.input.element, tuple(Placement.plain(size, 0) for size in node.output.shape))
        self._steps.append(Step(None, {"source": source}, {"destination": destination}, source=repeated))

    def _plain(self, variable: Variable, word: str) -> Place:
        form = form_of(variable.shape, variable.element, word)
        return self._in_form(variable, form)._replace(form=form)  # a blocked layout may lie the same way

    def _copy(self, source: Place, destination: Place) -> None:
        if not source.coincides_with(destination):
            self._steps.append(
                Step(None, {"source": source}, {"destination": destination}, {"destination": ["source"]})
            )


def _has_channels_apart(form: Form) -> bool:
    _, channels, *pixels = form.shape
    return 1 not in (channels, math.prod(pixels), form.side.axes[1].factors[-1][1])
