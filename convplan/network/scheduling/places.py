"""Where each variable lies: in which block of memory, at what offset and in what layout.

Concatenation and slicing are free because their variables are nested in one block.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import is_sure
from convplan.layouts.elements import Element
from convplan.layouts.layout import CHANNEL_BLOCK, Layout, merged
from convplan.memory.forms import Form, form_of
from convplan.memory.sides import Side
from convplan.network.building.nodes import Node, Variable
from convplan.network.building.rearrangements import Concat, members_of
from convplan.problem.roles import blocked_layout

WORDS = ("channels_first", "channels_last")
_MOST_PLANES = 4


class Elsewhere(NamedTuple):
    """Where a block of the arena lies in some runs."""

    applies: int  # a formula that is 1 in those runs, and else 0
    block: Block  # a bound one
    offset: int


@dataclass(frozen=True, eq=False)
class Block:
    """A stretch of memory: in the arena, unless it is bound or holds a constant."""

    size: int
    role: str | None = None
    constant: Variable | None = None
    elsewhere: Elsewhere | None = None

    @property
    def is_temporary(self) -> bool:
        return self.role is None and self.constant is None


class Place(NamedTuple):
    block: Block
    offset: int  # bytes
    form: Form

    @classmethod
    def new(cls, form: Form, role: str | None = None, constant: Variable | None = None) -> Place:
        """A place at the start of a new block. If the layout is a slice's, the block has gaps."""
        return cls(Block(span_of(form), role, constant), 0, form)

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        return self.offset + span_of(self.form)

    @property
    def data_bytes(self) -> int:
        """The bytes of all its elements, without halos or gaps."""
        return math.prod(self.form.shape) * self.form.side.element.size

    @property
    def is_whole_block(self) -> bool:
        return self.data_bytes == self.block.size

    @property
    def is_dense(self) -> bool:
        """Whether the layout has neither halo nor unused lanes. Those must hold zeros, so the arena has none."""
        has_unused_lanes = any(axis.size % axis.block for axis in self.form.side.axes)
        return not (self.form.has_halo or has_unused_lanes or "K" in self.form.layout.tag)

    def lies_as(self, form: Form) -> bool:
        return self.form.arrangement.addressing == form.arrangement.addressing

    def coincides_with(self, other: Place) -> bool:
        return (self.block, self.offset) == (other.block, other.offset) and self.lies_as(other.form)

    def channels(self, start: int, count: int) -> Place | None:
        """The place of some channels, or None if the cuts would go through a block of the layout."""
        (batch, channels, *pixels), layout, axis = self.form.shape, self.form.layout, self.form.side.axes[1]
        if not self.is_dense or start % axis.block or count % axis.block:
            return None
        element = self.form.side.element
        form = form_of((batch, count, *pixels), element, Layout(layout.tag, within=layout.within or channels))
        # With one image a slice has no gaps, and then needs no kernels of its own.
        form = form.alone if form.alone.arrangement.addressing == form.arrangement.addressing else form
        return Place(self.block, self.offset + start // axis.block * axis.stride * element.size, form)

    def reshaped(self, shape: tuple[int, ...]) -> Place | None:
        """The same memory, if a layout describes it in that shape."""
        element = self.form.side.element
        pairs = [("channels_first", "channels_first")]
        if _keeps_channels(self.form.shape, shape):
            pairs.append(("channels_last", "channels_last"))
            if shape[1] % CHANNEL_BLOCK == 0:
                pairs.append((blocked_layout(self.form.shape).tag, blocked_layout(shape).tag))
        within = self.form.layout.within if _keeps_channels(self.form.shape, shape) else None
        for old, new in pairs:
            if self.lies_as(form_of(self.form.shape, element, Layout(old, within=within))):
                return self._replace(form=form_of(shape, element, Layout(new, within=within)))
        return None

    def seen_as(self, side: Side) -> Place | None:
        """The same memory with the axes of `side`, if a layout describes that."""
        for word in WORDS:
            form = form_of(side.shape, side.element, word)
            if form.arrangement.addressing == tuple((axis.halo, merged(axis.factors)) for axis in side.axes):
                return self._replace(form=form)
        return None


def span_of(form: Form) -> int:
    """The bytes from a tensor's first element to past its last."""
    span = math.prod(form.arrangement.physical_shape)
    if within := form.layout.within:  # the whole tensor's, less the channels after the slice in its last run
        channels = form.side.axes[1]
        others = ceil_div(within, channels.block) - ceil_div(channels.size, channels.block)
        span = math.prod(form.whole.arrangement.physical_shape) - others * channels.stride
    return span * form.side.element.size


def _keeps_channels(shape: tuple[int, ...], new_shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[:2] == new_shape[:2]


class Places:
    """Gives each variable its place when it is first asked for."""

    def __init__(self, nodes: list[Node], inputs: Mapping[Variable, Place], has_blocks: bool) -> None:
        """`has_blocks` says whether the device's kernels prefer blocked layouts."""
        self._inputs, self._places = inputs, dict(inputs)
        self._has_blocks = has_blocks
        self._nodes = nodes
        self._homes: dict[Variable, tuple[Variable, int]] = {}  # the concatenation that holds each, and where
        # What a node writes can go anywhere. A slice or a reshape lies where its source does.
        self._movable = {
            variable
            for node in nodes
            if not node.rearrangement or node.rearrangement.writes_anywhere
            for variable in node.writes.values()
            if variable not in inputs
        }
        self._ragged: set[Variable] = set()  # these are cut inside a block of channels
        self._flattened: set[Variable] = set()  # these lie channels-first

    def arrange(self, outputs: Iterable[tuple[Variable, Place]]) -> None:
        """Nest concatenated variables, and have results written straight to bound memory where its layout allows."""
        outputs = list(outputs)
        results = self._movable & {variable for variable, _ in outputs}
        self._movable -= results
        for node in reversed(self._nodes):  # a later concatenation may hold an earlier one whole
            if isinstance(node.op, Concat):
                self._nest(node)
        for node in self._nodes:
            if node.rearrangement:
                node.rearrangement.constrain(node, self)
            elif node.layer.prefers_planes:
                self._flattened.update(node.reads.values(), node.writes.values())
            elif self.reads_planes(node):
                self._flattened.add(node.output)
        filter_gradients = {node.writes.get("grad_filter") for node in self._nodes}
        filter_gradients.difference_update(each for node in self._nodes for each in node.reads.values())
        for variable, place in outputs:
            fits = self._can_be_cut(variable, place) or (variable in filter_gradients and "K" in place.form.layout.tag)
            if variable in results and variable not in self and fits:
                self._places[variable] = place

    def offer(self, variable: Variable, place: Place) -> None:
        """Have a variable written straight to this place, unless it must lie somewhere else."""
        if variable in self._movable:
            self._movable.remove(variable)
            self._places[variable] = place

    def note_cuts(self, variable: Variable, cuts: Iterable[int]) -> None:
        """The variable is cut into runs of this many channels, so it can be blocked only if they are whole blocks."""
        if any(cut % CHANNEL_BLOCK for cut in cuts):
            self._ragged.add(self._root(variable)[0])

    def note_reshape(self, variable: Variable, shape: tuple[int, ...]) -> None:
        if not _keeps_channels(variable.shape, shape):
            self._flattened.add(variable)

    def __contains__(self, variable: Variable) -> bool:
        """Whether the variable's place is settled."""
        return variable in self._places or variable in self._homes

    def __getitem__(self, variable: Variable) -> Place:
        if variable not in self._places:
            root, start = self._root(variable)
            if root is variable:
                self._places[variable] = self._new_place(variable)
            else:
                place = self[root].channels(start, variable.shape[1])
                assert place
                self._places[variable] = place
        return self._places[variable]

    def __setitem__(self, variable: Variable, place: Place) -> None:
        self._places[variable] = place

    def settled(self) -> Iterable[tuple[Variable, Place]]:
        return self._places.items()

    def reads_planes(self, node: Node) -> bool:
        """Whether the node is an elementwise layer on an image of a few planes, which is faster channels-first."""
        if node.rearrangement or not node.layer.is_elementwise or node.pass_name != "fwd":
            return False
        others = [each for role, each in node.reads.items() if role != "input"]
        if not all(each.is_constant and math.prod(each.shape[2:]) == 1 for each in others):
            return False
        source, place = node.input, self._inputs.get(node.input)
        if len(source.shape) <= 2 or not is_sure(source.shape[1] <= _MOST_PLANES) or node.output in self._homes:
            return False
        return bool(place and place.lies_as(form_of(source.shape, source.element, "channels_first")))

    def usual_form(self, shape: tuple[int, ...], element: Element) -> Form:
        """The blocked layout, or channels-last if the channels fill no whole blocks, since that has no unused lanes."""
        is_blocked = self._has_blocks and len(shape) > 1 and shape[1] % CHANNEL_BLOCK == 0
        return form_of(shape, element, blocked_layout(shape) if is_blocked else "channels_last")

    def best_form(self, variable: Variable) -> Form:
        """The form in which the nodes that use a variable need the fewest copies."""
        if variable in self._flattened:
            return form_of(variable.shape, variable.element, "channels_first")
        if variable in self._ragged:
            return form_of(variable.shape, variable.element, "channels_last")
        return self.usual_form(variable.shape, variable.element)

    def _new_place(self, variable: Variable) -> Place:
        return Place.new(self.best_form(variable), constant=variable if variable.is_constant else None)

    def _nest(self, concat: Node) -> None:
        members, result = members_of(concat), concat.output
        if all(member in self._homes for member, _ in members) and result in self._movable:
            origins = {(root, start - offset) for member, offset in members for root, start in [self._root(member)]}
            if len(origins) == 1:  # they already lie in a row, as a dense block's earlier layers do in its last input
                self._move(result, origins.pop())
        for member, offset in members:
            if member in self._movable:
                self._move(member, (result, offset))

    def _move(self, variable: Variable, home: tuple[Variable, int]) -> None:
        root, start = self._root(home[0])
        self._homes[variable] = root, start + home[1]
        self._movable.remove(variable)

    def _root(self, variable: Variable) -> tuple[Variable, int]:
        """The outermost concatenation that holds the variable, and the variable's first channel there."""
        return self._homes.get(variable, (variable, 0))

    def _can_be_cut(self, variable: Variable, place: Place) -> bool:
        blocks = (1,) if variable in self._ragged else (1, 2, 4, 8, CHANNEL_BLOCK)
        return place.is_dense and all(axis.block in blocks for axis in place.form.side.axes)
