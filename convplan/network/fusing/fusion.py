"""Fuses each node of a graph with the one before it, wherever a rule allows, in one sweep."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable, count_readers, needed
from convplan.network.building.rearrangements import Pad
from convplan.network.fusing import chains, epilogues, formulas, prologues, quantised, rewrites
from convplan.network.scheduling.gradients import can_differentiate
from convplan.problem.descriptor import uses_residual


def fuse(
    nodes: list[Node],
    results: Collection[Variable],
    trained: Collection[Variable],
    has_prologues: bool,
    reproducible: bool,
) -> list[Node]:
    """The fused nodes. `results` are never fused away. `trained` are the variables that need gradients."""
    nodes = needed(nodes, results)
    fuser = _Fuser(nodes, results, trained, has_prologues, reproducible)
    for node in nodes:
        fuser.take(node)
    nodes = [_finished(node) for node in needed(_upsampling_last(fuser.nodes()), results)]
    return formulas.with_formulas(quantised.with_sums(nodes, results), results, trained)


class _Fuser:
    def __init__(
        self,
        nodes: Iterable[Node],
        results: Iterable[Variable],
        trained: Collection[Variable],
        has_prologues: bool,
        reproducible: bool,
    ) -> None:
        self._has_prologues, self._reproducible = has_prologues, reproducible
        self._readers = count_readers(nodes, results)
        self._trained = set(trained)
        self._builder = Builder()
        self._writers: dict[Variable, int] = {}  # the place of each one's node
        self._origins: dict[Variable, Variable] = {}
        self._joined: set[int] = set()  # the places of the nodes that a later one has taken in

    def nodes(self) -> list[Node]:
        return [node for place, node in enumerate(self._builder.nodes) if place not in self._joined]

    def take(self, node: Node) -> None:
        passed = []
        while rearrangement := self._rearrangement_before(node):
            node, rearrangement = self._swapped(rearrangement, node)
            passed.append(rearrangement)
        for each in (node, *reversed(passed)):
            self._append(each)

    def _append(self, node: Node) -> None:
        if node.convolution:
            node = self._with_prologue(self._with_geometry(node))
        elif not node.rearrangement:
            node = self._with_statistics(self._as_epilogue(node))
        self._origins[node.output] = self._origin(next(iter(node.reads.values())) if node.rearrangement else node.input)
        self._writers[node.output] = len(self._builder.nodes)
        self._builder.nodes.append(node)

    def _rearrangement_before(self, node: Node) -> Node | None:
        """The reshape or permute before `node`, if `node` is an activation and its only reader."""
        if not node.elementwise or len(node.reads) > 1 or not self._is_only_reader(node):
            return None
        before = self._builder.nodes[self._writers[node.input]]
        is_one_to_one = before.rearrangement and before.rearrangement.is_one_to_one
        return before if is_one_to_one and len(before.input.shape) > 1 else None

    def _swapped(self, rearrangement: Node, activation: Node) -> tuple[Node, Node]:
        """Move the activation before the rearrangement, where it may fuse into the layer before."""
        source = rearrangement.input
        between = Variable(source.shape, activation.output.element)
        self._readers[between] = 1
        if activation.output in self._trained:
            self._trained.add(between)
        desc = activation.layer.on_pixels(source.shape, None)
        return (
            replace(activation, op=desc, reads={"input": source}, writes={"output": between}),
            replace(rearrangement, reads={"input": between}, writes=activation.writes),
        )

    def _is_only_reader(self, node: Node) -> bool:
        return node.input in self._writers and self._readers[node.input] == 1

    def _with_geometry(self, conv: Node) -> Node:
        """Fuse padding and upsampling into a convolution. Their nodes stay for as long as another node reads them."""
        while conv.input in self._writers:
            before = self._builder.nodes[self._writers[conv.input]]
            joined = rewrites.with_padding(before, conv) or rewrites.with_upsampling(before, conv)
            if not joined:
                break
            # If the convolution was the last reader of that node, it takes the node's place as a reader.
            self._readers[conv.input] -= 1
            if self._readers[conv.input]:
                self._readers[before.input] += 1
            conv = joined
        return conv

    def _with_prologue(self, conv: Node) -> Node:
        if not (self._has_prologues and self._is_only_reader(conv)) or conv.output in self._trained:
            return conv
        return prologues.with_prologue(self._builder.nodes[self._writers[conv.input]], conv, self._builder) or conv

    def _with_statistics(self, node: Node) -> Node:
        place = self._writers.get(node.input)
        if place is not None and (both := epilogues.with_statistics(self._builder.nodes[place], node)):
            self._builder.nodes[place], node = both
        return node

    def _as_epilogue(self, node: Node) -> Node:
        """Fuse a node into the layer before it. The result takes the later position, where all its operands exist."""
        is_trained = node.output in self._trained
        ways = [way for way in _operand_orders(node) if self._is_only_reader(way)]
        for after in sorted(ways, key=lambda way: -self._writers[way.input]):
            place = self._writers[after.input]
            before = self._builder.nodes[place]
            if before.rearrangement or not self._fuses_at_any_batch(before, after):
                continue
            may_fold = not (self._reproducible and after.elementwise) or _has_constant_residual(after)
            joined = epilogues.with_affine(before, after, self._builder) if may_fold else None
            joined = joined or epilogues.with_post_ops(before, after if is_trained else chains.with_number(after))
            joined = joined or quantised.with_rounding(before, after)
            if joined and (not is_trained or _trains_as_well(joined)):
                self._joined.add(place)
                return joined if is_trained else self._as_gate(joined)
        return node if is_trained else self._as_gate(chains.with_number(node))

    def _fuses_at_any_batch(self, before: Node, after: Node) -> bool:
        """Whether a fusion may be made, if it must be the same for every batch.

        At batch 1 an operand that all images share looks like one for each image. Only its origin tells them apart.
        """
        residual = after.reads.get("residual")
        if not self._reproducible or not residual or before.elementwise:
            return True
        is_per_channel = residual.is_constant and math.prod(residual.shape[2:]) == 1
        return is_per_channel or self._origin(residual) is self._origin(after.input)

    def _origin(self, variable: Variable) -> Variable:
        """The input or constant that is reached by following each node's main operand."""
        return self._origins.get(variable, variable)

    def _as_gate(self, node: Node) -> Node:
        """A layer that reads one tensor twice reads it once instead, and may then be an epilogue too."""
        if gate := chains.with_kept_input(node):
            self._readers[node.input] -= 1
            return self._as_epilogue(gate)
        return node


def _has_constant_residual(node: Node) -> bool:
    return "residual" in node.reads and node.reads["residual"].is_constant


def _trains_as_well(joined: Node) -> bool:
    """Whether a fused node has the right gradient. A change of type would round before the post-ops' slopes."""
    return can_differentiate(joined) and joined.input.element == joined.output.element


def _operand_orders(node: Node) -> Iterator[Node]:
    """The node, and the same with its two operands swapped if that changes nothing."""
    yield node
    desc, residual = node.elementwise, node.reads.get("residual")
    if desc and residual and not (desc.tensor_scales or desc.zero_points):
        commutes = desc.post_ops[0][0] in ("add", "mul") and not uses_residual(desc.post_ops[1:])
        if commutes and (residual.shape, residual.element) == (node.input.shape, node.input.element):
            yield replace(node, reads={"input": residual, "residual": node.input})


def _upsampling_last(nodes: list[Node]) -> list[Node]:
    """Move 1x1 convolutions before upsampling. This follows the sweep, so each takes its epilogue along."""
    writers: dict[Variable, Node] = {}
    found = []
    for node in nodes:
        before = writers.get(node.input) if node.convolution else None
        found += (before and rewrites.before_upsampling(before, node)) or [node]
        writers[node.output] = found[-1]
    return found


def _finished(node: Node) -> Node:
    if isinstance(node.op, Pad):
        return rewrites.as_layer(node, node.op)
    return quantised.with_one_scale(epilogues.with_scaled_filter(node)) if node.convolution else node
