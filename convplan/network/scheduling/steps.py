"""Turns nodes into steps: layers whose descriptors have their layouts, and the copies that cannot be avoided."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.layout import Layout
from convplan.memory.forms import Form, form_of
from convplan.memory.sides import Side
from convplan.network.building.nodes import Node, Variable
from convplan.network.scheduling.places import WORDS, Place, Places
from convplan.problem.kinds import operation_of


@dataclass(frozen=True, eq=False)
class NetworkStep:
    """One pass of a layer, a chain of them that runs in bands, or else a copy from "source" to "destination"."""

    node: Node | None
    reads: Mapping[str, Place]
    writes: Mapping[str, Place]
    may_replace: Mapping[str, Collection[str]] = field(default_factory=dict)  # as in `Role`
    source: Side | None = None  # how a copy reads its source, if that is not as it lies
    chain: Sequence[NetworkStep] = ()  # each role of the whole is one of theirs, after the number of its step
    band_count: int = 0  # in each image
    joins: bool = False  # it may run beside the step before it, and beside those that that one joins
    runs_if: int = 1  # a formula of the sizes, which is 0 where a stream skips the step
    columns: str = ""  # in a stream, the name of the size that the node calls COLUMNS

    @property
    def places(self) -> dict[str, Place]:
        return {**self.reads, **self.writes}

    @property
    def result_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(place.form.shape for place in self.writes.values())

    @property
    def nodes(self) -> list[Node]:
        return [step.node for step in self.chain or [self] if step.node]

    @property
    def copy_sides(self) -> dict[str, Side]:
        """How a copy addresses its two roles. Other steps have none."""
        if self.nodes:
            return {}
        source, destination = self.reads["source"], self.writes["destination"]
        return {"source": self.source or source.form.side, "destination": destination.form.side}

    @property
    def is_idle(self) -> bool:
        is_plain_copy = not (self.nodes or self.source)
        return is_plain_copy and self.reads["source"].coincides_with(self.writes["destination"])


class StepWriter:
    def __init__(self, places: Places, target: Target) -> None:
        self.places, self._target = places, target
        self._steps: list[NetworkStep] = []
        self._copies: dict[tuple[Variable, Any], Place] = {}  # by their addressing

    def write(
        self,
        nodes: Iterable[Node],
        outputs: Iterable[tuple[Variable, Place]],
        updates: Mapping[Variable, Variable] | None = None,
    ) -> list[NetworkStep]:
        """The steps of one pass of the network. `updates` has the next value of each state."""
        self._steps = []
        for node in nodes:
            if node.rearrangement:
                node.rearrangement.schedule(node, self)
            else:
                self._layer(node)
        for variable, place in outputs:
            self.copy(self.places[variable], place)
        self._update({self.places[old]: self.places[new] for old, new in (updates or {}).items()})
        return self._steps

    def _update(self, sources: dict[Place, Place]) -> None:
        """Copy each state's next value into it. One that lies in a state is set aside before any is overwritten."""
        states = {state.block for state in sources}
        for state, source in sources.items():
            if source.block in states and not source.coincides_with(state):
                sources[state] = Place.new(self.places.usual_form(source.form.shape, source.form.side.element))
                self.copy(source, sources[state])
        for state, source in sources.items():
            self.copy(source, state)

    def placed(self) -> list[tuple[Variable, Place]]:
        """Every variable so far with its place, and then with each of its copies."""
        return [*self.places.settled(), *((variable, place) for (variable, _), place in self._copies.items())]

    def _layer(self, node: Node) -> None:
        desc = node.layer.changed(**self._layouts(node))
        roles = operation_of(desc).roles(self._target)
        forms = {
            name: form_of(roles[name].shape, roles[name].element, roles[name].layout)
            for name in (*node.reads, *node.writes)
        }
        reads = {name: self._in_form(each, forms[name]) for name, each in node.reads.items() if name not in node.writes}
        writes = {name: self._room_for(each, forms[name]) for name, each in node.writes.items()}
        for name in [role for role in node.reads if role in node.writes]:  # these are updated
            self.copy(self.places[node.reads[name]], writes[name])
            reads[name] = writes[name]
        may_replace = {name: roles[name].may_replace for name in writes}
        self._steps.append(NetworkStep(replace(node, op=desc), reads, writes, may_replace))
        for name, variable in node.writes.items():
            self.copy(writes[name], self.places[variable])

    def _layouts(self, node: Node) -> dict[str, Layout | str]:
        """The layer's layout keywords. Each follows its operand's place, if the layer works well on that layout."""
        operands, layouts = {**node.reads, **node.writes}, dict[str, Layout | str]()
        for name in node.layer.layout_roles:
            # A layout applies to a role and to its gradient. One that is written comes first.
            roles = (name, f"grad_{name}") if name == "output" else (f"grad_{name}", name)
            if variable := next((operands[role] for role in roles if role in operands), None):
                layout = self._filter_layout(variable) if name == "filter" else self._layout(node, variable)
                layouts[f"{name}_layout"] = layout
        return layouts

    def _layout(self, node: Node, variable: Variable) -> Layout:
        place = self.places[variable]
        if node.layer.prefers_planes:
            return form_of(variable.shape, variable.element, "channels_first").layout
        # Only a bare convolution transposes well by itself.
        transposes = node.convolution and not ("residual" in node.reads or node.convolution.accumulate)
        if place.is_dense and (transposes or self.places.reads_planes(node) or not _has_channels_apart(place.form)):
            return place.form.layout
        return self.places.usual_form(variable.shape, variable.element).layout

    def _filter_layout(self, variable: Variable) -> str:
        if not variable.is_constant:
            for word in WORDS:
                if self.places[variable].lies_as(form_of(variable.shape, variable.element, word)):
                    return word
        return "auto"

    def _room_for(self, variable: Variable, form: Form) -> Place:
        """Where a layer writes `variable`: its own place, or else one to copy it from."""
        if variable not in self.places:
            self.places[variable] = Place.new(form)
        return self.places[variable] if self.places[variable].lies_as(form) else Place.new(form)

    def _in_form(self, variable: Variable, form: Form) -> Place:
        """Where a layer reads `variable`: its own place, or else a copy."""
        if not variable.is_constant and self.places[variable].lies_as(form):
            return self.places[variable]
        key = variable, form.arrangement.addressing
        if key not in self._copies:
            self._copies[key] = Place.new(form, constant=variable if variable.is_constant else None)
            if not variable.is_constant:
                self.copy(self.places[variable], self._copies[key])
        return self._copies[key]

    def gather(self, node: Node, side: Side) -> None:
        """Add a copy that reads the node's input as `side` addresses it."""
        reads, writes = {"source": self.places[node.input]}, {"destination": self.places[node.output]}
        self._steps.append(NetworkStep(None, reads, writes, source=side))

    def copy_if(self, runs_if: int, source: Place, destination: Place, side: Side | None = None) -> None:
        """Add a copy that only some runs make. It reads the source as `side` addresses it, or else as it lies."""
        self._steps.append(
            NetworkStep(None, {"source": source}, {"destination": destination}, source=side, runs_if=runs_if)
        )

    def unblocked(self, variable: Variable, word: str) -> Place:
        """The variable in "channels_first" or "channels_last", copied if it does not lie so already."""
        form = form_of(variable.shape, variable.element, word)
        return self._in_form(variable, form)._replace(form=form)  # a blocked layout may lie the same way

    def copy(self, source: Place, destination: Place) -> None:
        if not source.coincides_with(destination):
            self._steps.append(
                NetworkStep(None, {"source": source}, {"destination": destination}, {"destination": ["source"]})
            )


def _has_channels_apart(form: Form) -> bool:
    _, channels, *pixels = form.shape
    return 1 not in (channels, math.prod(pixels), form.side.axes[1].factors[-1][1])
